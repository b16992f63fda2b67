//! The device's half of the update rules: the trait, and a file for each rule.

pub mod accumulate;
pub mod adam;
pub mod sgd;

use cubecl::prelude::*;

use crate::number::order::settled_one;

/// The mathematics of an element-wise update rule: f32 in, f32 out.
#[cube]
pub trait Update: Send + Sync + 'static {
    /// Returns the new weights, and leaves the new state in `state`.
    ///
    /// `grad` is already unscaled and clipped. `state` has one vector for each of the rule's named arrays, and `k`
    /// holds the rule's coefficients.
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N>;

    /// Fills in the coefficients that depend on a tensor's step number, which counts from 1.
    /// It runs once for each tensor and step, before [`Update::apply`], and may be empty.
    fn prepare(k: &mut Sequence<f32>, step: u32);
}

/// `term + decay * weights`. With no decay, an infinite weight does not reach the sum as `0 * inf`.
#[cube]
pub fn with_decay<N: Size>(
    term: Vector<f32, N>,
    weights: Vector<f32, N>,
    decay: f32,
) -> Vector<f32, N> {
    let mut sum = term;
    if decay != 0.0 {
        // Fast-math takes `0 * weights` for 0, and could drop the test.
        sum += Vector::new(settled_one(decay)) * weights;
    }
    sum
}
