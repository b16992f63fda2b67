//! Adam and AdamW, as `torch.optim` has them.
//!
//! ```text
//! g  = sign * grad + l2 * w
//! m  = b1 * m + (1 - b1) * g
//! v  = b2 * v + (1 - b2) * g * g
//! w -= lr * decay * w + lr / (1 - b1^t) * m / (sqrt(v) / sqrt(1 - b2^t) + eps)
//! ```
//!
//! The decay is subtracted together with the descent. Formed alone, `1 - lr * decay` is 1 in f32 when the
//! product is below 3e-8, and nothing would decay.
//!
//! An element moves 28 bytes, or 36 with amsgrad, which divides by the running maximum of `v`.

use cubecl::prelude::*;

use crate::number::order::settled;
use crate::number::{mode, newton};
use crate::rules::{Update, with_decay};

/// The place of each coefficient.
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
const EXP_AVG: usize = 0;
const EXP_AVG_SQ: usize = 1;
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
        // The small factor goes first, so that the square overflows no sooner than the result.
        Vector::new(k[k::BETA2]) * exp_avg_sq + settled(Vector::new(k[k::REST2]) * grad) * grad,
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
    let quick = mode::is_approximate();
    let root = if comptime!(quick) { newton::scaled_sqrt(exp_avg_sq) } else { exp_avg_sq.sqrt() };
    let boost = if comptime!(quick) { newton::ROOT_SCALE * k[k::BOOST2] } else { k[k::BOOST2] };
    let denominator = root * Vector::new(boost) + Vector::new(k[k::EPS]);
    let ratio =
        if comptime!(quick) { newton::divide(exp_avg, denominator) } else { exp_avg / denominator };
    lr * Vector::new(k[k::BOOST1]) * settled(ratio)
}

/// The bias correction `1 - beta^step`, given `rest = 1 - beta`.
///
/// It raises to the power by squaring, and holds each power `p` as `1 - p`. So it needs neither f64 nor `pow`, and
/// it keeps its precision for a beta that f32 would round to 1.
#[cube]
pub fn correction(rest: f32, step: u32) -> f32 {
    let mut result = 0.0f32;
    let mut power = rest;
    let mut left = step;
    while left != 0 {
        if left & 1 != 0 {
            result += power - result * power;
        }
        power += power - power * power;
        left >>= 1;
    }
    result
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
        // The sign goes into the scalars, which saves a product for each element.
        let g = with_decay(grad, weights, k[k::SIGN] * k[k::L2]);
        let (m, v) = moments(state[EXP_AVG], state[EXP_AVG_SQ], g, k[k::SIGN], k);
        state[EXP_AVG] = m;
        state[EXP_AVG_SQ] = v;
        let mut divisor = v;
        if comptime!(MAX_EXP_AVG_SQ < state.len()) {
            divisor = select_many(state[MAX_EXP_AVG_SQ].greater_than(&v), state[MAX_EXP_AVG_SQ], v);
            state[MAX_EXP_AVG_SQ] = divisor;
        }
        let is_draft = mode::is_draft();
        let mut finite = weights;
        if comptime!(!is_draft) {
            // An infinite weight stays infinite, as in PyTorch, and does not become `inf - inf`.
            // Fast-math would drop a limit that it knew to be the largest f32.
            let largest = settled(Vector::<f32, N>::new(f32::MAX));
            finite = max(min(weights, largest), -largest);
        }
        let decay = Vector::new(lr * k[k::DECAY]) * finite;
        weights - settled(descent(m, divisor, Vector::new(lr), k) + decay)
    }

    fn prepare(k: &mut Sequence<f32>, step: u32) {
        k[k::BOOST1] = 1.0 / correction(k[k::REST1], step);
        k[k::BOOST2] = 1.0 / correction(k[k::REST2], step).sqrt();
    }
}
