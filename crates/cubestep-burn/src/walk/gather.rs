//! Gathers the parameters that have a gradient, for each of the three ways to step.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{Gradients, Tensor};
use burn_cubecl::{Cube, CubeDevice};
use rustc_hash::{FxHashMap, FxHashSet};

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
    /// Why the first parameter that is left out could not be gathered.
    pub error: Option<Error>,
}

impl Gathered {
    /// Adds the parameter that `trail` leads to, and returns its index.
    fn push<const D: usize>(
        &mut self,
        (trail, device): (&Trail, &CubeDevice),
        id: ParamId,
        tensor: Tensor<D>,
        grad: Tensor<D>,
    ) -> Option<usize> {
        let push = || -> Result<usize> {
            let ((parameter, weights), (grad, _)) =
                (trail.parameter(id, tensor)?, primitive(grad, &trail.text)?);
            check_pair(&parameter, &weights, &grad, device)?;
            self.parameters.push(parameter);
            self.weights.push(weights);
            self.grads.push(grad);
            Ok(self.grads.len() - 1)
        };
        push().map_err(|error| _ = self.error.get_or_insert(error)).ok()
    }
}

struct Take<'a> {
    device: &'a CubeDevice,
    trail: Trail,
    grads: GradientsParams,
    /// For each rank, a tensor that stands in the model meanwhile.
    stand_ins: GradientsParams,
    gathered: Gathered,
    places: Replacements,
}

impl ModuleMapper for Take<'_> {
    follow_trail!();

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        // A tied parameter comes again, with its gradient gone.
        if let Some(place) = self.places.0.get_mut(&id) {
            place.is_tied = true;
        } else {
            let Some(grad) = self.grads.remove(id) else { return param };
            let Some(index) =
                self.gathered.push((&self.trail, self.device), id, param.base(), grad)
            else {
                return param;
            };
            self.places.0.insert(
                id,
                Replacement { index, tracking: Some(Tracking::of(&param)), is_tied: false },
            );
        }
        let rank = ParamId::from(D as u64);
        param.map(|tensor| {
            self.stand_ins.get(rank).unwrap_or_else(|| {
                let stand_in = Tensor::<D>::empty([1; D], &tensor.device().without_autodiff());
                self.stand_ins.register(rank, stand_in.clone());
                stand_in
            })
        })
    }
}

/// Takes the weights out of `model`, so that nothing there holds them. The model is unusable until the
/// replacements have been applied.
pub(crate) fn take<M: Module>(
    model: M,
    grads: GradientsParams,
    device: &CubeDevice,
) -> (M, Gathered, Replacements) {
    let mut take = Take {
        device,
        trail: Trail::default(),
        grads,
        stand_ins: GradientsParams::new(),
        gathered: Gathered::default(),
        places: Replacements::default(),
    };
    (model.map(&mut take), take.gathered, take.places)
}

struct Visit<'a> {
    device: &'a CubeDevice,
    trail: Trail,
    grads: Gradients,
    gathered: Gathered,
    indices: FxHashMap<ParamId, usize>,
    parted: FxHashSet<ParamId>,
}

impl Visit<'_> {
    /// Meets a tied parameter again. If this place has a leaf of its own, it has a gradient of its own too.
    fn revisit<const D: usize>(
        &mut self,
        index: usize,
        param: &Param<Tensor<D>>,
        grad: Option<Tensor<D>>,
    ) -> Result {
        let (Gathered { parameters, weights, grads, .. }, path) =
            (&mut self.gathered, &self.trail.text);
        let (own, _) = primitive(param.base(), path)?;
        if grad.is_some() || Cube::identity(&own) != Cube::identity(&weights[index]) {
            self.parted.insert(param.id);
        }
        let Some(grad) = grad else { return Ok(()) };
        check_pair(&parameters[index], &own, &primitive(grad.clone(), path)?.0, self.device)?;
        grads[index] =
            primitive(Tensor::from_dispatch(tensor_of(grads[index].clone())) + grad, path)?.0;
        Ok(())
    }
}

impl ModuleVisitor for Visit<'_> {
    follow_trail!();

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (id, grad) = (param.id, param.grad_remove(&mut self.grads));
        if let Some(&index) = self.indices.get(&id) {
            let error = self.revisit(index, param, grad).err();
            self.gathered.error = self.gathered.error.take().or(error);
        } else if let Some(grad) = grad {
            let index = self.gathered.push((&self.trail, self.device), id, param.base(), grad);
            self.indices.extend(index.map(|index| (id, index)));
        }
    }
}

/// Gathers from a backward pass, and leaves the model as it is. It also returns the tied parameters whose places
/// no longer share one leaf.
pub(crate) fn visit_with_gradients(
    model: &impl Module,
    grads: Gradients,
    device: &CubeDevice,
) -> (Gathered, FxHashSet<ParamId>) {
    let (trail, gathered, indices, parted) = Default::default();
    let mut visit = Visit { device, trail, grads, gathered, indices, parted };
    model.visit(&mut visit);
    (visit.gathered, visit.parted)
}

/// Gathers clones, and leaves the tensors in `model` and `grads`. It also lists the parameters with no gradient.
///
/// A tensor from another thread gets a new identity with each clone. So both are given tensors of this thread.
#[cfg(feature = "train")]
pub(crate) fn offer<M: Module>(
    model: M,
    grads: &mut GradientsParams,
    device: &CubeDevice,
) -> (M, Gathered, Vec<Parameter>) {
    struct Offer<'a> {
        device: &'a CubeDevice,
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
                self.others
                    .extend(self.trail.parameter(id, param.base()).map(|(parameter, _)| parameter));
                return param;
            };
            self.grads.register(id, grad.clone());
            param.map(|tensor| {
                self.gathered.push((&self.trail, self.device), id, tensor.clone(), grad);
                tensor
            })
        }
    }

    let (trail, gathered, others, seen) = Default::default();
    let mut offer = Offer { device, trail, grads, gathered, others, seen };
    (model.map(&mut offer), offer.gathered, offer.others)
}
