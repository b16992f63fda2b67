//! `w += grad`, which gathers the gradients of micro-batches. An f32 element moves 12 bytes.

use cubecl::prelude::*;

use crate::rules::Update;

/// A rule with no state and no coefficients, whose weights are a sum of gradients.
pub struct Accumulate;

#[cube]
impl Update for Accumulate {
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        _state: &mut Sequence<Vector<f32, N>>,
        _lr: f32,
        _k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        weights + grad
    }

    fn prepare(_k: &mut Sequence<f32>, _step: u32) {}
}
