//! Adadelta, as `torch.optim.Adadelta` has it.
//!
//! ```text
//! g  = sign * grad + decay * w
//! v  = rho * v + (1 - rho) * g * g
//! d  = sqrt(u + eps) * g / sqrt(v + eps)
//! u  = rho * u + (1 - rho) * d * d
//! w -= lr * d
//! ```
//!
//! An element moves 28 bytes.

use cubecl::prelude::*;

use crate::number::order::settled;
use crate::rules::{Update, mean_square, over_root, with_decay};

/// The place of each coefficient.
pub mod k {
    pub const RHO: usize = 0;
    /// `1 - rho`.
    pub const REST: usize = 1;
    pub const EPS: usize = 2;
    pub const DECAY: usize = 3;
    /// -1 when maximizing, else 1.
    pub const SIGN: usize = 4;
    pub const COUNT: usize = 5;
}

/// Adadelta. The state is `square_avg` and `acc_delta`.
pub struct AdadeltaUpdate;

#[cube]
impl Update for AdadeltaUpdate {
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        let g = with_decay(grad * Vector::new(k[k::SIGN]), weights, k[k::DECAY]);
        let v = mean_square(state[0], g, k[k::RHO], k[k::REST]);
        let eps = Vector::new(k[k::EPS]);
        let delta = settled((state[1] + eps).sqrt() * over_root(g, v + eps, 1.0f32, 0.0f32));
        state[0] = v;
        state[1] = mean_square(state[1], delta, k[k::RHO], k[k::REST]);
        weights - Vector::new(lr) * delta
    }

    fn prepare(_k: &mut Sequence<f32>, _step: u32) {}
}
