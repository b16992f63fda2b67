//! Adam and AdamW, as `torch.optim` has them.
//!
//! ```text
//! g  = sign * grad + l2 * w
//! m  = b1 * m + (1 - b1) * g
//! v  = b2 * v + (1 - b2) * g * g
//! w -= lr * decay * w + lr / (1 - b1^t) * m / (sqrt(v) / sqrt(1 - b2^t) + eps)
//! ```
//!
//! An element moves 28 bytes, or 36 with amsgrad, which divides by the running maximum of `v`.

use cubecl::prelude::*;

use crate::number::power::correction;
use crate::rules::{Update, descend, descend_cautiously, mean_square, over_root, with_decay};

/// The place of each coefficient. One further coefficient makes the decay cautious, so that the usual
/// kernel has no test for that.
pub mod k {
    pub const BETA1: usize = 0;
    pub const BETA2: usize = 1;
    /// `1 - beta1`, formed before rounding to f32.
    pub const REST1: usize = 2;
    /// `1 - beta2`, formed before rounding to f32.
    pub const REST2: usize = 3;
    /// `1 / (1 - beta1^t)`.
    pub const BOOST1: usize = 4;
    /// `1 / sqrt(1 - beta2^t)`.
    pub const BOOST2: usize = 5;
    pub const EPS: usize = 6;
    /// AdamW's weight decay.
    pub const DECAY: usize = 7;
    /// Adam's weight decay.
    pub const L2: usize = 8;
    /// -1 when maximizing, else 1.
    pub const SIGN: usize = 9;
    pub const COUNT: usize = 10;
}

/// The place of each state array. The last array exists only with amsgrad.
pub(super) const EXP_AVG: usize = 0;
pub(super) const EXP_AVG_SQ: usize = 1;
const MAX_EXP_AVG_SQ: usize = 2;

/// Adam's running averages after the gradient `sign * grad`: `(exp_avg, exp_avg_sq)`.
#[cube]
pub fn moments<N: Size>(
    exp_avg: Vector<f32, N>,
    exp_avg_sq: Vector<f32, N>,
    grad: Vector<f32, N>,
    sign: f32,
    k: &Sequence<f32>,
) -> (Vector<f32, N>, Vector<f32, N>) {
    (
        Vector::new(k[k::BETA1]) * exp_avg + Vector::new(sign * k[k::REST1]) * grad,
        mean_square(exp_avg_sq, grad, k[k::BETA2], k[k::REST2]),
    )
}

/// What Adam subtracts from the weights.
#[cube]
pub fn descent<N: Size>(
    exp_avg: Vector<f32, N>,
    exp_avg_sq: Vector<f32, N>,
    lr: Vector<f32, N>,
    k: &Sequence<f32>,
) -> Vector<f32, N> {
    lr * Vector::new(k[k::BOOST1]) * over_root(exp_avg, exp_avg_sq, k[k::BOOST2], k[k::EPS])
}

/// Moves the two moments in `state` on by `grad`, and returns the gradient that they took in, without its sign.
#[cube]
pub(super) fn advance_moments<N: Size>(
    weights: Vector<f32, N>,
    grad: Vector<f32, N>,
    state: &mut Sequence<Vector<f32, N>>,
    k: &Sequence<f32>,
) -> Vector<f32, N> {
    // The sign goes into the scalars, which saves a product for each element.
    let g = with_decay(grad, weights, k[k::SIGN] * k[k::L2]);
    let (m, v) = moments(state[EXP_AVG], state[EXP_AVG_SQ], g, k[k::SIGN], k);
    state[EXP_AVG] = m;
    state[EXP_AVG_SQ] = v;
    g
}

/// Adam and AdamW. The state is `exp_avg`, `exp_avg_sq` and, for amsgrad, `max_exp_avg_sq`.
pub struct AdamUpdate;

#[cube]
impl Update for AdamUpdate {
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        advance_moments(weights, grad, state, k);
        let (m, v) = (state[EXP_AVG], state[EXP_AVG_SQ]);
        let mut divisor = v;
        if comptime!(MAX_EXP_AVG_SQ < state.len()) {
            divisor = select_many(state[MAX_EXP_AVG_SQ].greater_than(&v), state[MAX_EXP_AVG_SQ], v);
            state[MAX_EXP_AVG_SQ] = divisor;
        }
        let step = descent(m, divisor, Vector::new(lr), k);
        if comptime!(k.len() > k::COUNT) {
            descend_cautiously(weights, step, lr * k[k::DECAY])
        } else {
            descend(weights, step, lr * k[k::DECAY])
        }
    }

    fn prepare(k: &mut Sequence<f32>, step: u32) {
        k[k::BOOST1] = 1.0 / correction(k[k::REST1], step);
        k[k::BOOST2] = 1.0 / correction(k[k::REST2], step).sqrt();
    }
}
