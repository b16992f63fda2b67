//! Lion (Chen et al., 2023), as Burn has it.
//!
//! ```text
//! w -= lr * decay * w + lr * sign(b1 * m + (1 - b1) * g)
//! m  = b2 * m + (1 - b2) * g
//! ```
//!
//! An element moves 20 bytes.

use cubecl::prelude::*;

use crate::number::format::{INFINITE, SIGN, bits_of, float_of, magnitude_bits};
use crate::number::order::settled;
use crate::rules::{Update, descend, descend_cautiously};

/// The place of each coefficient. One further coefficient makes the decay cautious.
pub mod k {
    pub const BETA1: usize = 0;
    pub const BETA2: usize = 1;
    /// `1 - beta1`, negated when maximizing.
    pub const TAKE1: usize = 2;
    /// The same for `beta2`.
    pub const TAKE2: usize = 3;
    pub const DECAY: usize = 4;
    pub const COUNT: usize = 5;
}

const ONE: u32 = 1f32.to_bits();

/// -1, 0 or 1. A number that is not finite stays as it is, so that it shows in the weight and does not just freeze it.
#[cube]
fn sign<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let unit = float_of(bits_of(x) & Vector::new(SIGN) | Vector::new(ONE));
    // Subtracting 1 wraps a zero round to the top.
    let is_ordinary = (magnitude_bits(x) - Vector::new(1)).less_than(&Vector::new(INFINITE - 1));
    select_many(is_ordinary, unit, x)
}

/// Lion. The state is `exp_avg`.
pub struct LionUpdate;

#[cube]
impl Update for LionUpdate {
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        let blend = Vector::new(k[k::BETA1]) * state[0] + Vector::new(k[k::TAKE1]) * grad;
        state[0] = Vector::new(k[k::BETA2]) * state[0] + Vector::new(k[k::TAKE2]) * grad;
        let step = Vector::new(lr) * sign(settled(blend));
        if comptime!(k.len() > k::COUNT) {
            descend_cautiously(weights, step, lr * k[k::DECAY])
        } else {
            descend(weights, step, lr * k[k::DECAY])
        }
    }

    fn prepare(_k: &mut Sequence<f32>, _step: u32) {}
}
