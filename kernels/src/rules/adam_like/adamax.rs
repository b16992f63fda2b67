//! Adamax, as `torch.optim.Adamax` has it.
//!
//! ```text
//! g  = sign * grad + l2 * w
//! m  = b1 * m + (1 - b1) * g
//! u  = max(b2 * u, |g| + eps)
//! w -= lr / (1 - b1^t) * m / u
//! ```
//!
//! An element moves 28 bytes. The coefficients are Adam's.

use cubecl::prelude::*;

use crate::number::order::settled;
use crate::number::power::correction;
use crate::rules::adam::k;
use crate::rules::{Update, with_decay};

/// Adamax. The state is `exp_avg` and `exp_inf`.
pub struct AdamaxUpdate;

#[cube]
impl Update for AdamaxUpdate {
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        let g = with_decay(grad * Vector::new(k[k::SIGN]), weights, k[k::L2]);
        let m = Vector::new(k[k::BETA1]) * state[0] + Vector::new(k[k::REST1]) * g;
        let u = max(Vector::new(k[k::BETA2]) * state[1], g.abs() + Vector::new(k[k::EPS]));
        state[0] = m;
        state[1] = u;
        weights - Vector::new(lr * k[k::BOOST1]) * settled(m / u)
    }

    fn prepare(k: &mut Sequence<f32>, step: u32) {
        k[k::BOOST1] = 1.0 / correction(k[k::REST1], step);
    }
}
