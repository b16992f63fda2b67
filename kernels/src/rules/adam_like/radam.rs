//! RAdam, as `torch.optim.RAdam` has it. `g`, `m`, `v` and the decay are Adam's or AdamW's.
//!
//! ```text
//! R    = 2 / (1 - b2) - 1
//! r    = R - 2 * t * b2^t / (1 - b2^t)
//! rect = sqrt((r - 4) * (r - 2) * R / ((R - 4) * (R - 2) * r))
//! s    = rect * sqrt(1 - b2^t) / (sqrt(v) + eps) if r > 5, else 1
//! w   -= lr * decay * w + lr * s * m / (1 - b1^t)
//! ```
//!
//! An element moves 28 bytes.

use cubecl::prelude::*;

use crate::number::power::correction;
use crate::rules::adam::{self, EXP_AVG, EXP_AVG_SQ, advance_moments};
use crate::rules::{Update, descend, over_root};

/// The place of each coefficient that follows Adam's.
pub mod k {
    use crate::rules::adam;

    /// `R / ((R - 4) * (R - 2))`, or 0 if `r` never passes 5.
    pub const OF_LIMIT: usize = adam::k::COUNT;
    /// `rect * sqrt(1 - b2^t)`, or 0 while `r` has not passed 5.
    pub const RECTIFIER: usize = adam::k::COUNT + 1;
    pub const COUNT: usize = adam::k::COUNT + 2;
}

/// The mean of `i` in `0..step`, with the weights `(1 - rest)^i`. It equals `(r - 1) / 2`.
///
/// The formula for `r` subtracts two numbers near 2,000 to get one near 5, which f32 cannot do. These sums have only
/// positive terms. A run of `len` terms doubles at each turn, and joins the total where `step` has a bit set.
#[cube]
fn mean_age(rest: f32, step: u32) -> f32 {
    let mut len = 1.0f32;
    let mut weight = 1.0f32;
    let mut age = 0.0f32;
    let mut all_weight = 0.0f32;
    let mut all_age = 0.0f32;
    let mut power = 1.0 - rest;
    let mut left = step;
    while left != 0 {
        if left & 1 != 0 {
            all_age = age + power * (all_age + len * all_weight);
            all_weight = weight + power * all_weight;
        }
        age += power * (age + len * weight);
        weight += power * weight;
        len *= 2.0;
        // While the power is near 1, squaring would double its error.
        power = select(rest * weight < 0.5, 1.0 - rest * weight, power * power);
        left >>= 1;
    }
    all_age / all_weight
}

/// RAdam. The state is `exp_avg` and `exp_avg_sq`.
pub struct RAdamUpdate;

#[cube]
impl Update for RAdamUpdate {
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        advance_moments(weights, grad, state, k);
        let m = state[EXP_AVG];
        let rectifier = k[k::RECTIFIER];
        let scaled =
            Vector::new(rectifier) * over_root(m, state[EXP_AVG_SQ], 1.0f32, k[adam::k::EPS]);
        let descent = Vector::new(lr * k[adam::k::BOOST1]) * select(rectifier != 0.0, scaled, m);
        descend(weights, descent, lr * k[adam::k::DECAY])
    }

    fn prepare(k: &mut Sequence<f32>, step: u32) {
        k[adam::k::BOOST1] = 1.0 / correction(k[adam::k::REST1], step);
        let r = 1.0 + 2.0 * mean_age(k[adam::k::REST2], step);
        let rect = ((r - 4.0) * k[k::OF_LIMIT] * ((r - 2.0) / r)).sqrt();
        let rectifier = rect * correction(k[adam::k::REST2], step).sqrt();
        // `r` is below `t`, but may round to it.
        k[k::RECTIFIER] = select(r > 5.0 && step > 5, rectifier, 0.0f32);
    }
}
