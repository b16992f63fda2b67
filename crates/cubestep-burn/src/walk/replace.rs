//! Puts new tensors in a module.

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{GradientCheckpointingStrategy, Tensor};
use rustc_hash::FxHashMap;

use crate::tensors::{Primitive, tensor_of};

/// What autodiff knew of a tensor, which a new tensor in its place must get.
#[derive(Clone, Copy)]
pub(super) struct Tracking {
    require_grad: bool,
    distributed: bool,
    /// `None` without autodiff.
    checkpointing: Option<GradientCheckpointingStrategy>,
}

impl Tracking {
    pub fn of<const D: usize>(tensor: &Tensor<D>) -> Self {
        let checkpointing = tensor.gradient_checkpointing_strategy();
        // Without autodiff, `is_distributed` panics.
        Self {
            require_grad: tensor.is_require_grad(),
            distributed: checkpointing.is_some() && tensor.is_distributed(),
            checkpointing,
        }
    }

    fn restore<const D: usize>(self, tensor: Tensor<D>, id: ParamId) -> Tensor<D> {
        let Some(strategy) = self.checkpointing else { return tensor };
        let tensor = Tensor::from_inner(tensor).with_gradient_checkpointing_strategy(strategy);
        let tensor = if self.require_grad { tensor.require_grad() } else { tensor };
        if self.distributed { tensor.set_distributed(id) } else { tensor }
    }
}

/// The places in a model that get new tensors.
#[derive(Default)]
pub(crate) struct Replacements(pub(super) FxHashMap<ParamId, Replacement>);

pub(super) struct Replacement {
    /// In the list of new tensors.
    pub index: usize,
    /// `None` for that of the tensor which is in the place now.
    pub tracking: Option<Tracking>,
    /// Whether the model may have the parameter more than once.
    pub is_tied: bool,
}

impl Replacements {
    /// Puts `tensors` in their places.
    pub fn apply<M: Module>(self, model: M, tensors: Vec<Primitive>) -> M {
        let tensors = tensors.into_iter().map(Some).collect();
        model.map(&mut Replacer { places: self, tensors, tied: GradientsParams::new() })
    }
}

/// Gives each parameter or running statistic of these ids its new tensor.
pub(crate) fn replace<M: Module>(model: M, new: impl Iterator<Item = (ParamId, Primitive)>) -> M {
    let place = |(index, (id, tensor))| {
        ((id, Replacement { index, tracking: None, is_tied: true }), tensor)
    };
    let (places, tensors) = new.enumerate().map(place).unzip();
    Replacements(places).apply(model, tensors)
}

struct Replacer {
    places: Replacements,
    tensors: Vec<Option<Primitive>>,
    /// The tied parameters that are in the model again, since each must be one node of the autodiff graph.
    tied: GradientsParams,
}

impl ModuleMapper for Replacer {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        let Some(place) = self.places.0.get(&id) else { return param };
        let Some(new) = self.tensors[place.index].take() else {
            return param.map(|old| self.tied.get(id).unwrap_or(old));
        };
        let tracking = place.tracking.unwrap_or_else(|| Tracking::of(&param));
        let tensor = tracking.restore(Tensor::<D>::from_dispatch(tensor_of(new)), id);
        if place.is_tied {
            self.tied.register(id, tensor.clone());
        }
        param.map(|_| tensor)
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
