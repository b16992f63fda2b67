//! Adagrad, as `torch.optim.Adagrad` has it.
//!
//! ```text
//! g  = sign * grad + decay * w
//! s += g * g
//! w -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)
//! ```
//!
//! An element moves 20 bytes.

use cubecl::prelude::*;

use crate::rules::{Update, over_root, with_decay};

/// The place of each coefficient.
pub mod k {
    pub const LR_DECAY: usize = 0;
    /// `1 / (1 + (t - 1) * lr_decay)`.
    pub const FADE: usize = 1;
    pub const EPS: usize = 2;
    pub const DECAY: usize = 3;
    /// -1 when maximizing, else 1.
    pub const SIGN: usize = 4;
    pub const COUNT: usize = 5;
}

/// Adagrad. The state is `sum`.
pub struct AdagradUpdate;

#[cube]
impl Update for AdagradUpdate {
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        let g = with_decay(grad * Vector::new(k[k::SIGN]), weights, k[k::DECAY]);
        let sum = state[0] + g * g;
        state[0] = sum;
        weights - Vector::new(lr * k[k::FADE]) * over_root(g, sum, 1.0f32, k[k::EPS])
    }

    fn prepare(k: &mut Sequence<f32>, step: u32) {
        k[k::FADE] = 1.0 / (1.0 + (step - 1) as f32 * k[k::LR_DECAY]);
    }
}
