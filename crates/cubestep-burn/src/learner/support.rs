//! What the adapter's optimizers within Burn have in common.

use std::ops::Range;

use burn::module::{Param, ParamId};
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::Tensor;

/// The most bytes in a piece of the state. Burn reads no tensor above 10 GiB, and no record with
/// more than 100,000 tensors.
const PIECE_BYTES: u64 = 16 << 20;

/// `bytes`, cut into the pieces of a record.
pub(super) fn pieces(bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = bytes.end;
    bytes.step_by(PIECE_BYTES as usize).map(move |start| start..end.min(start + PIECE_BYTES))
}

/// Gives `burns` a state for the parameter `id`, by a step on `number` in place of that parameter.
pub(super) fn introduce(burns: &mut ModuleOptimizer, id: ParamId, number: &Tensor<1>) {
    let mut grads = GradientsParams::new();
    grads.register(id, number.clone());
    drop(burns.step(0.0, Param::initialized(id, Tensor::from_inner(number.clone())), grads));
}
