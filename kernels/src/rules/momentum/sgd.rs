//! SGD with momentum, as `torch.optim.SGD` has it.
//!
//! ```text
//! g = sign * grad + decay * w
//! b = momentum * b + (1 - dampening) * g      (b = g at the first step)
//! w -= lr * b,   or with Nesterov,   w -= lr * (g + momentum * b)
//! ```
//!
//! An element moves 20 bytes, or 12 with no momentum, when `b` is `g` and is not stored.

use cubecl::prelude::*;

use crate::rules::{Update, with_decay};

/// The place of each coefficient.
pub mod k {
    pub const MOMENTUM: usize = 0;
    /// `1 - dampening`.
    pub const FEED: usize = 1;
    /// Not 0 for Nesterov's momentum.
    pub const NESTEROV: usize = 2;
    pub const DECAY: usize = 3;
    /// -1 when maximizing, else 1.
    pub const SIGN: usize = 4;
    pub const COUNT: usize = 5;
}

/// The place of the one state array, which is there only with momentum.
const MOMENTUM_BUFFER: usize = 0;

/// SGD. The state is `momentum_buffer`, if there is momentum.
pub struct SgdUpdate;

#[cube]
impl Update for SgdUpdate {
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        let mut g = with_decay(grad * Vector::new(k[k::SIGN]), weights, k[k::DECAY]);
        if comptime!(MOMENTUM_BUFFER < state.len()) {
            let momentum = Vector::new(k[k::MOMENTUM]);
            let buffer = momentum * state[MOMENTUM_BUFFER] + Vector::new(k[k::FEED]) * g;
            state[MOMENTUM_BUFFER] = buffer;
            g = select(k[k::NESTEROV] != 0.0, g + momentum * buffer, buffer);
        }
        weights - Vector::new(lr) * g
    }

    fn prepare(k: &mut Sequence<f32>, step: u32) {
        if step == 1 {
            k[k::FEED] = 1.0;
        }
    }
}
