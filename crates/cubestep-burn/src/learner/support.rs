//! What the adapter's optimizers within Burn have in common.

use burn::module::{Param, ParamId};
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::Tensor;

use crate::error::Result;

/// A hook of `Learner` cannot return an error, and a run that went on would be wrong.
pub(super) fn or_stop<T>(outcome: Result<T>) -> T {
    outcome.unwrap_or_else(|error| panic!("cubestep stops the run: {error}"))
}

/// Gives `burns` a state for the parameter `id`, by a step on `number` in place of that parameter.
pub(super) fn introduce(burns: &mut ModuleOptimizer, id: ParamId, number: &Tensor<1>) {
    let mut grads = GradientsParams::new();
    grads.register(id, number.clone());
    drop(burns.step(0.0, Param::initialized(id, Tensor::from_inner(number.clone())), grads));
}
