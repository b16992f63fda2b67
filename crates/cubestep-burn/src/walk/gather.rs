//! Gathers the parameters that have a gradient, for each of the three ways to step.

use std::any::Any;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{Device, Gradients, Tensor};
use burn_cubecl::Cube;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::replace::{Replacement, Replacements, Tracking};
use super::{Parameter, Trail, check_pair, follow_trail, primitive};
use crate::error::{Error, Result};
use crate::tensors::{Bridge, Primitive, tensor_of};

/// One step's parameters, with the weights and the gradient of each.
#[derive(Default)]
pub(crate) struct Gathered {
    pub parameters: Vec<Parameter>,
    pub weights: Vec<Primitive>,
    pub grads: Vec<Primitive>,
    /// The ids of the parameters that have no gradient.
    pub idle: Vec<ParamId>,
    /// The places that require a gradient and have none.
    pub unreached: Vec<(ParamId, String)>,
    /// Why the first parameter that is left out could not be gathered.
    pub error: Option<Error>,
}

/// Names the parameters that had no gradient in a run's first step. That is no error, since an
/// expert may be idle.
pub(crate) fn warn_of_unreached(reached: &[Parameter], unreached: &[(ParamId, String)]) {
    const SHOWN: usize = 8;
    // A tied parameter is named once, and not at all if one of its places has a gradient.
    let mut seen: FxHashSet<_> = reached.iter().map(|parameter| parameter.id).collect();
    let unreached = unreached.iter().filter(|(id, _)| seen.insert(*id));
    let paths: Vec<_> = unreached.map(|(_, path)| &**path).collect();
    if paths.is_empty() {
        return;
    }
    let shown = paths[..paths.len().min(SHOWN)].join(", ");
    let more = if paths.len() > SHOWN { ", ..." } else { "" };
    eprintln!(
        "cubestep: warning: the first step has no gradient for {} of the trained parameters: \
         {shown}{more}; if that is not meant, check that the loss depends on them",
        paths.len()
    );
}

impl Gathered {
    /// Notes that the parameter that `trail` leads to has no gradient.
    fn pass_over<const D: usize>(&mut self, trail: &Trail, param: &Param<Tensor<D>>) {
        self.idle.push(param.id);
        if param.is_require_grad() {
            self.unreached.push((param.id, trail.text.clone()));
        }
    }

    /// Whether the parameter that `trail` leads to can be stepped. If not, it keeps the reason.
    fn accepts<const D: usize>(
        &mut self,
        trail: &Trail,
        device: &Device,
        weights: &Tensor<D>,
        grad: &Tensor<D>,
    ) -> bool {
        self.keep_error(check_pair(&trail.text, weights, grad, device)).is_some()
    }

    /// Adds a parameter that has been accepted, and returns its index.
    fn push<const D: usize>(
        &mut self,
        trail: &Trail,
        id: ParamId,
        weights: Tensor<D>,
        grad: Tensor<D>,
    ) -> Option<usize> {
        let (parameter, weights) = self.keep_error(trail.parameter(id, weights))?;
        let (grad, _) = self.keep_error(primitive(grad, &trail.text))?;
        self.parameters.push(parameter);
        self.weights.push(weights);
        self.grads.push(grad);
        Some(self.grads.len() - 1)
    }

    fn keep_error<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| _ = self.error.get_or_insert(error)).ok()
    }
}

struct Take<'a> {
    device: &'a Device,
    trail: Trail,
    grads: GradientsParams,
    trained: FxHashSet<ParamId>,
    /// For each rank, a `Param` that stands in the model meanwhile.
    stand_ins: FxHashMap<usize, Box<dyn Any>>,
    gathered: Gathered,
    /// The index of each parameter that has been taken.
    taken: FxHashMap<ParamId, usize>,
    position: usize,
    places: Replacements,
}

impl Take<'_> {
    fn stand_in<const D: usize>(&mut self, id: ParamId) -> Param<Tensor<D>> {
        let known = self.stand_ins.get(&D).and_then(|known| known.downcast_ref().cloned());
        known.unwrap_or_else(|| {
            let never_used = |device: &Device, _| Tensor::<D>::empty([1; D], device);
            let new =
                Param::uninitialized(id, never_used, self.device.clone(), false, [1; D].into());
            self.stand_ins.insert(D, Box::new(new.clone()));
            new
        })
    }
}

impl ModuleMapper for Take<'_> {
    follow_trail!();

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        let tracking = Tracking::of(&param);
        let position = self.position;
        self.position += 1;
        // A frozen clone of a trained parameter, as in a target network, is not tied to it.
        if !tracking.require_grad && self.trained.contains(&id) {
            return param;
        }
        let (index, mapper) = if let Some(&index) = self.taken.get(&id) {
            self.places.tied.insert(id);
            (Some(index), param.consume().2)
        } else {
            let Some(grad) = self.grads.remove(id) else {
                self.gathered.pass_over(&self.trail, &param);
                return param;
            };
            if !self.gathered.accepts(&self.trail, self.device, &param, &grad) {
                return param;
            }
            let (_, weights, mapper) = param.consume();
            (self.gathered.push(&self.trail, id, weights, grad), mapper)
        };
        let index = index.expect("a parameter that was accepted has a primitive");
        self.taken.insert(id, index);
        self.places.places.push(Replacement {
            position,
            id,
            index,
            tracking,
            mapper: Some(Box::new(mapper)),
        });
        self.stand_in(id)
    }
}

/// The ids of the parameters that require a gradient.
struct Trained(FxHashSet<ParamId>);

impl ModuleVisitor for Trained {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0.extend(param.is_require_grad().then_some(param.id));
    }
}

/// Takes the weights out of `model`, so that nothing there holds them. The model is unusable until the
/// replacements have been applied.
pub(crate) fn take<M: Module>(
    model: M,
    grads: GradientsParams,
    device: &Device,
) -> (M, Gathered, Replacements) {
    let mut trained = Trained(FxHashSet::with_capacity_and_hasher(grads.len(), FxBuildHasher));
    model.visit(&mut trained);
    let taken = FxHashMap::with_capacity_and_hasher(grads.len(), FxBuildHasher);
    let (trail, stand_ins, gathered, position, places) = Default::default();
    let mut take = Take {
        device,
        trail,
        grads,
        trained: trained.0,
        stand_ins,
        gathered,
        taken,
        position,
        places,
    };
    (model.map(&mut take), take.gathered, take.places)
}

struct Visit<'a> {
    device: &'a Device,
    trail: Trail,
    grads: Source,
    gathered: Gathered,
    indices: FxHashMap<ParamId, usize>,
    parted: FxHashSet<ParamId>,
}

/// Where a visit finds its gradients.
enum Source {
    Backward(Gradients),
    Listed(GradientsParams),
}

impl Visit<'_> {
    /// Meets a tied parameter again. If this place has a leaf of its own, it has a gradient of its own too.
    fn revisit<const D: usize>(
        &mut self,
        index: usize,
        param: &Param<Tensor<D>>,
        grad: Option<Tensor<D>>,
    ) -> Result {
        let (Gathered { weights, grads, .. }, path) = (&mut self.gathered, &self.trail.text);
        let (own, _) = primitive(param.base(), path)?;
        if grad.is_some() || Cube::identity(&own) != Cube::identity(&weights[index]) {
            self.parted.insert(param.id);
        }
        let Some(grad) = grad else { return Ok(()) };
        check_pair(path, param, &grad, self.device)?;
        grads[index] =
            primitive(Tensor::from_dispatch(tensor_of(grads[index].clone())) + grad, path)?.0;
        Ok(())
    }
}

impl ModuleVisitor for Visit<'_> {
    follow_trail!();

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let id = param.id;
        let grad = match &mut self.grads {
            Source::Backward(grads) => param.grad_remove(grads),
            Source::Listed(grads) if param.is_require_grad() => grads.remove(id),
            Source::Listed(_) => None,
        };
        if let Some(&index) = self.indices.get(&id).filter(|_| param.is_require_grad()) {
            let outcome = self.revisit(index, param, grad);
            self.gathered.keep_error(outcome);
        } else if let Some(grad) = grad {
            if self.gathered.accepts(&self.trail, self.device, param, &grad) {
                let index = self.gathered.push(&self.trail, id, param.base(), grad);
                self.indices.extend(index.map(|index| (id, index)));
            }
        } else {
            self.gathered.pass_over(&self.trail, param);
        }
    }
}

/// Gathers from a backward pass, and leaves the model as it is. It also returns the tied parameters whose places
/// no longer share one leaf.
pub(crate) fn visit_with_gradients(
    model: &impl Module,
    grads: Gradients,
    device: &Device,
) -> (Gathered, FxHashSet<ParamId>) {
    visit(model, Source::Backward(grads), device)
}

/// [`visit_with_gradients`], with the [`stand_ins`] for `ids`.
pub(crate) fn visit_stand_ins(
    model: &impl Module,
    ids: &FxHashSet<ParamId>,
    device: &Device,
) -> (Gathered, FxHashSet<ParamId>) {
    visit(model, Source::Listed(stand_ins(model, ids)), device)
}

/// A gradient that takes no memory, for each parameter of `ids`. With these, a walk gathers the
/// parameters whose true gradients lie in the optimizer's sums.
pub(crate) fn stand_ins(model: &impl Module, ids: &FxHashSet<ParamId>) -> GradientsParams {
    struct StandIns<'a> {
        ids: &'a FxHashSet<ParamId>,
        zero: Option<Tensor<1>>,
        grads: GradientsParams,
    }
    impl ModuleVisitor for StandIns<'_> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if self.ids.contains(&param.id) {
                let weights = param.base();
                let new_zero = || Tensor::zeros([1], &weights.device().without_autodiff());
                let zero = self.zero.get_or_insert_with(new_zero).clone();
                let grad: Tensor<D> = zero.reshape([1; D]).expand(weights.shape());
                self.grads.register(param.id, grad);
            }
        }
    }
    let mut visitor = StandIns { ids, zero: None, grads: GradientsParams::new() };
    model.visit(&mut visitor);
    visitor.grads
}

fn visit(model: &impl Module, grads: Source, device: &Device) -> (Gathered, FxHashSet<ParamId>) {
    let (trail, gathered, indices, parted) = Default::default();
    let mut visit = Visit { device, trail, grads, gathered, indices, parted };
    model.visit(&mut visit);
    (visit.gathered, visit.parted)
}

/// The parameters on `device` whose ids are chosen, with their weights. Those that require a gradient come first.
///
/// An id has no frozen place in the list if those places differ: any of them may be a stale clone, as in a target network.
pub(crate) fn chosen_weights(
    model: &impl Module,
    device: &Device,
    is_chosen: impl Fn(ParamId) -> bool,
) -> Vec<(Parameter, Primitive)> {
    struct Choose<'a, F> {
        device: &'a Device,
        trail: Trail,
        is_chosen: F,
        trained: Vec<(Parameter, Primitive)>,
        frozen: Vec<(Parameter, Primitive)>,
    }

    impl<F: Fn(ParamId) -> bool> ModuleVisitor for Choose<'_, F> {
        follow_trail!();

        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if (self.is_chosen)(param.id) && param.device() == *self.device {
                let list =
                    if param.is_require_grad() { &mut self.trained } else { &mut self.frozen };
                list.extend(self.trail.parameter(param.id, param.base()));
            }
        }
    }

    let (trail, trained, frozen) = Default::default();
    let mut choose = Choose { device, trail, is_chosen, trained, frozen };
    model.visit(&mut choose);
    let mut first_places = FxHashMap::default();
    let mut in_doubt = FxHashSet::default();
    for (parameter, weights) in &choose.frozen {
        let identity = Cube::identity(weights);
        if *first_places.entry(parameter.id).or_insert(identity) != identity {
            in_doubt.insert(parameter.id);
        }
    }
    choose.frozen.retain(|(parameter, _)| !in_doubt.contains(&parameter.id));
    choose.trained.extend(choose.frozen);
    choose.trained
}

/// Gathers clones, and leaves the tensors in `model` and `grads`. It also lists the parameters with no gradient.
///
/// A tensor from another thread gets a new identity with each clone. So both are given tensors of this thread.
#[cfg(feature = "train")]
pub(crate) fn offer<M: Module>(
    model: M,
    grads: &mut GradientsParams,
    device: &Device,
) -> (M, Gathered, Vec<Parameter>) {
    struct Offer<'a> {
        device: &'a Device,
        trail: Trail,
        grads: &'a mut GradientsParams,
        gathered: Gathered,
        others: Vec<Parameter>,
        seen: FxHashSet<ParamId>,
    }

    impl ModuleMapper for Offer<'_> {
        follow_trail!();

        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            let id = param.id;
            if !self.seen.insert(id) {
                return param;
            }
            let Some(grad) = self.grads.get::<D>(id) else {
                self.gathered.pass_over(&self.trail, &param);
                self.others
                    .extend(self.trail.parameter(id, param.base()).map(|(parameter, _)| parameter));
                return param;
            };
            if !self.gathered.accepts(&self.trail, self.device, &param, &grad) {
                return param;
            }
            self.grads.register(id, grad.clone());
            param.map(|tensor| {
                self.gathered.push(&self.trail, id, tensor.clone(), grad);
                tensor
            })
        }
    }

    let (trail, gathered, others, seen) = Default::default();
    let mut offer = Offer { device, trail, grads, gathered, others, seen };
    (model.map(&mut offer), offer.gathered, offer.others)
}
