//! Adan (Xie et al., 2022), as Burn has it.
//!
//! ```text
//! d = g - the last g                       (0 at the first step)
//! m = b1 * m + (1 - b1) * g
//! e = b2 * e + (1 - b2) * d
//! v = b3 * v + (1 - b3) * (g + b2 * d)^2
//! u = (m / (1 - b1^t) + b2 * e / (1 - b2^t)) / (sqrt(v / (1 - b3^t)) + eps)
//! w = (w - lr * u) / (1 + lr * decay),   or with no_prox,   w * (1 - lr * decay) - lr * u
//! ```
//!
//! An element moves 44 bytes.

use cubecl::prelude::*;

use crate::number::power::correction;
use crate::rules::{Update, descend, mean_square, over_root};

/// The place of each coefficient.
pub mod k {
    /// Each beta is followed by `1 - beta`, and by its factor of bias correction.
    pub const BETA1: usize = 0;
    pub const REST1: usize = 1;
    pub const BOOST1: usize = 2;
    pub const BETA2: usize = 3;
    pub const REST2: usize = 4;
    pub const BOOST2: usize = 5;
    pub const BETA3: usize = 6;
    pub const REST3: usize = 7;
    pub const BOOST3: usize = 8;
    pub const EPS: usize = 9;
    pub const DECAY: usize = 10;
    /// The decay, or 0 with `no_prox`.
    pub const PROXIMAL_DECAY: usize = 11;
    /// Not 0 after the first step.
    pub const HAS_LAST: usize = 12;
    /// -1 when maximizing, else 1.
    pub const SIGN: usize = 13;
    pub const COUNT: usize = 14;
}

/// Adan. The state is `exp_avg`, `exp_avg_diff`, `exp_avg_sq` and `neg_pre_grad`, which is the last gradient negated.
pub struct AdanUpdate;

#[cube]
impl Update for AdanUpdate {
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        let g = grad * Vector::new(k[k::SIGN]);
        let beta2 = Vector::new(k[k::BETA2]);
        let change = select(k[k::HAS_LAST] != 0.0, g + state[3], Vector::zeroed());
        let m = Vector::new(k[k::BETA1]) * state[0] + Vector::new(k[k::REST1]) * g;
        let e = beta2 * state[1] + Vector::new(k[k::REST2]) * change;
        let v = mean_square(state[2], g + beta2 * change, k[k::BETA3], k[k::REST3]);
        state[0] = m;
        state[1] = e;
        state[2] = v;
        state[3] = -g;
        let blend = Vector::new(k[k::BOOST1]) * m + Vector::new(k[k::BOOST2]) * e;
        let ratio = over_root(blend, v, k[k::BOOST3], k[k::EPS]);
        let rate = lr / (1.0 + lr * k[k::PROXIMAL_DECAY]);
        descend(weights, Vector::new(rate) * ratio, rate * k[k::DECAY])
    }

    fn prepare(k: &mut Sequence<f32>, step: u32) {
        k[k::BOOST1] = 1.0 / correction(k[k::REST1], step);
        k[k::BOOST2] = k[k::BETA2] / correction(k[k::REST2], step);
        k[k::BOOST3] = 1.0 / correction(k[k::REST3], step).sqrt();
        k[k::HAS_LAST] = select(step > 1, 1.0f32, 0.0f32);
    }
}
