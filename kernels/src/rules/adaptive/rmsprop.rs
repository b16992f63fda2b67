//! RMSprop, as `torch.optim.RMSprop` has it.
//!
//! ```text
//! g  = sign * grad + decay * w
//! v  = alpha * v + (1 - alpha) * g * g
//! a  = alpha * a + (1 - alpha) * g         (0 unless centered)
//! b  = momentum * b + g / (sqrt(v - a * a) + eps)
//! w -= lr * b
//! ```
//!
//! An element moves 20 bytes, and 8 more for each of `a` and `b`. With no momentum, `b` is not stored.

use cubecl::prelude::*;

use crate::rules::{Update, mean_square, over_root, with_decay};

/// The place of each coefficient.
pub mod k {
    pub const ALPHA: usize = 0;
    /// `1 - alpha`.
    pub const REST: usize = 1;
    pub const EPS: usize = 2;
    pub const MOMENTUM: usize = 3;
    /// Not 0 if the rule is centered.
    pub const CENTERED: usize = 4;
    /// Not 0 if the rule stores `b`.
    pub const HAS_MOMENTUM: usize = 5;
    pub const DECAY: usize = 6;
    /// -1 when maximizing, else 1.
    pub const SIGN: usize = 7;
    pub const COUNT: usize = 8;
}

/// RMSprop. The state is `square_avg`, then `grad_avg` if it is centered, then `momentum_buffer` if it has momentum.
pub struct RmsPropUpdate;

#[cube]
impl Update for RmsPropUpdate {
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        let g = with_decay(grad * Vector::new(k[k::SIGN]), weights, k[k::DECAY]);
        let v = mean_square(state[0], g, k[k::ALPHA], k[k::REST]);
        state[0] = v;
        let last = comptime!(state.len() - 1);
        let step = if comptime!(last == 0) {
            over_root(g, v, 1.0f32, k[k::EPS])
        } else {
            // With two arrays, only the coefficients say which the second is.
            let (is_centered, zero) = (k[k::CENTERED] != 0.0, Vector::<f32, N>::zeroed());
            let mean = Vector::new(k[k::ALPHA]) * state[1] + Vector::new(k[k::REST]) * g;
            let variance = select(is_centered, v - mean * mean, v);
            // Only rounding makes a variance negative.
            let variance = select_many(variance.less_than(&zero), zero, variance);
            let ratio = over_root(g, variance, 1.0f32, k[k::EPS]);
            let buffer = Vector::new(k[k::MOMENTUM]) * state[last] + ratio;
            state[last] = buffer;
            state[1] = select(is_centered, mean, buffer);
            select(k[k::HAS_MOMENTUM] != 0.0, buffer, ratio)
        };
        weights - Vector::new(lr) * step
    }

    fn prepare(_k: &mut Sequence<f32>, _step: u32) {}
}
