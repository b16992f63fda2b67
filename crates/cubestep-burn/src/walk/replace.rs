//! Puts new tensors in a module.

use std::any::Any;
use std::iter::Peekable;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{GradientCheckpointingStrategy, Tensor};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::tensors::{Primitive, tensor_of};

/// What autodiff knew of a tensor, which a new tensor in its place must get.
#[derive(Clone, Copy)]
pub(crate) struct Tracking {
    pub require_grad: bool,
    distributed: bool,
    /// `None` without autodiff.
    checkpointing: Option<GradientCheckpointingStrategy>,
}

impl Tracking {
    pub fn of<const D: usize>(tensor: &Tensor<D>) -> Self {
        let require_grad = tensor.is_require_grad();
        let checkpointing = tensor.gradient_checkpointing_strategy();
        // Without autodiff, `is_distributed` panics.
        Self { require_grad, distributed: require_grad && tensor.is_distributed(), checkpointing }
    }

    /// `tensor`, which has autodiff off, as a leaf that is tracked in this way.
    pub fn leaf<const D: usize>(self, tensor: Tensor<D>) -> Tensor<D> {
        let Some(strategy) = self.checkpointing else { return tensor };
        let tensor = Tensor::from_inner(tensor).with_gradient_checkpointing_strategy(strategy);
        if self.require_grad { tensor.require_grad() } else { tensor }
    }

    fn restore<const D: usize>(self, tensor: Tensor<D>, id: ParamId) -> Tensor<D> {
        let tensor = self.leaf(tensor);
        if self.distributed { tensor.set_distributed(id) } else { tensor }
    }
}

/// The places in a model that get new tensors. Clones of a parameter share its id whether or not they are tied, so a
/// place is known by its position among the model's float tensors.
#[derive(Default)]
pub(crate) struct Replacements {
    /// In the order of their positions.
    pub(super) places: Vec<Replacement>,
    /// The ids whose new tensor goes to several places.
    pub(super) tied: FxHashSet<ParamId>,
}

pub(super) struct Replacement {
    pub position: usize,
    pub id: ParamId,
    /// In the list of new tensors.
    pub index: usize,
    pub tracking: Tracking,
    /// The parameter's `ParamMapper`, if a stand-in has its place.
    pub mapper: Option<Box<dyn Any>>,
}

impl Replacements {
    /// Puts `tensors` in their places.
    pub fn apply<M: Module>(self, model: M, tensors: Vec<Primitive>) -> M {
        model.map(&mut Replacer {
            places: self.places.into_iter().peekable(),
            position: 0,
            tensors: tensors.into_iter().map(Some).collect(),
            tied: self.tied,
            placed: GradientsParams::new(),
        })
    }
}

/// Gives the tensors of these ids new values: those that require a gradient if `is_trained`, and else the others.
pub(crate) fn replace<M: Module>(
    model: M,
    is_trained: bool,
    new: impl Iterator<Item = (ParamId, Primitive)>,
) -> M {
    struct Finder {
        indices: FxHashMap<ParamId, usize>,
        is_trained: bool,
        position: usize,
        found: Replacements,
    }

    impl ModuleVisitor for Finder {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let position = self.position;
            let tracking = Tracking::of(param);
            self.position += 1;
            if let Some(&index) =
                self.indices.get(&param.id).filter(|_| tracking.require_grad == self.is_trained)
            {
                self.found.places.push(Replacement {
                    position,
                    id: param.id,
                    index,
                    tracking,
                    mapper: None,
                });
                self.found.tied.insert(param.id);
            }
        }
    }

    let (indices, tensors) =
        new.enumerate().map(|(index, (id, tensor))| ((id, index), tensor)).unzip();
    let mut finder = Finder { indices, is_trained, position: 0, found: Replacements::default() };
    model.visit(&mut finder);
    finder.found.apply(model, tensors)
}

struct Replacer {
    places: Peekable<std::vec::IntoIter<Replacement>>,
    position: usize,
    tensors: Vec<Option<Primitive>>,
    tied: FxHashSet<ParamId>,
    /// The tied parameters that are in the model again, since each must be one node of the autodiff graph.
    placed: GradientsParams,
}

impl ModuleMapper for Replacer {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let position = self.position;
        self.position += 1;
        let Some(Replacement { id, index, tracking, mapper, .. }) =
            self.places.next_if(|place| place.position == position)
        else {
            return param;
        };
        let new = self.tensors[index]
            .take()
            .map(|new| tracking.restore(Tensor::from_dispatch(tensor_of(new)), id));
        if let Some(new) = new.as_ref().filter(|_| self.tied.contains(&id)) {
            self.placed.register(id, new.clone());
        }
        let Some(tensor) = new.or_else(|| self.placed.get(id)) else { return param };
        match mapper.and_then(|mapper| mapper.downcast().ok()) {
            Some(mapper) => Param::from_mapped_value(id, tensor, *mapper),
            None => param.map(|_| tensor),
        }
    }
}

/// Gives each later place of a tied parameter the tensor of its first place. Burn's `fork`, `load_record` and
/// optimizers make a leaf for each place, and the gradient of all but one place would then be lost.
#[cfg(feature = "train")]
pub(crate) fn retie<M: Module>(model: M) -> M {
    struct Firsts(GradientsParams);
    impl ModuleMapper for Firsts {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            if !param.is_require_grad() {
                return param;
            }
            match self.0.get(param.id) {
                Some(first) => param.map(|_| first),
                None => {
                    self.0.register(param.id, param.val());
                    param
                }
            }
        }
    }
    model.map(&mut Firsts(GradientsParams::new()))
}
