//! Adafactor, as `torch.optim.Adafactor` has it. `rms` is the root mean square over the tensor.
//!
//! ```text
//! r  = t^beta2_decay
//! R  = (1 - r) * R + r * mean(g * g over each row),   and C likewise over each column
//! v  = R * C / max(mean(R), eps1),   or with fewer than two axes,   (1 - r) * v + r * g * g
//! u  = sign * g / sqrt(max(v, eps1^2))
//! w -= lr * decay * w + min(lr, 1 / sqrt(t)) * max(eps2, rms(w)) / max(1, rms(u) / d) * u
//! ```
//!
//! An element of a matrix moves 24 bytes: 4 for the lines, 8 in the survey and 12 in the update.
//! A filter moves its state as well, which makes 56 bytes at 1 by 1.

use cubecl::prelude::*;

use crate::number::order::settled;
use crate::number::power::power;
use crate::number::roots::quotient;
use crate::rules::{Factored, Survey, Surveyed, Update, descend, mean_square};

/// The place of each coefficient.
pub mod k {
    /// `-beta2_decay`.
    pub const FADE: usize = 0;
    /// `r`.
    pub const TAKE: usize = 1;
    pub const EPS1: usize = 2;
    pub const EPS2: usize = 3;
    pub const D: usize = 4;
    /// `1 / sqrt(t)`, and after the survey the whole factor of `u`.
    pub const RATE: usize = 5;
    pub const DECAY: usize = 6;
    /// -1 when maximizing, else 1.
    pub const SIGN: usize = 7;
    pub const COUNT: usize = 8;
}

/// `v`, for a tensor with fewer than two axes.
#[cube]
fn variance<N: Size>(
    old: Vector<f32, N>,
    grad: Vector<f32, N>,
    k: &Sequence<f32>,
) -> Vector<f32, N> {
    mean_square(old, grad, 1.0 - k[k::TAKE], k[k::TAKE])
}

/// `u`, without its sign. For a matrix, `state` has the terms of the element's row and column, whose product is `sqrt(v)`.
#[cube]
fn direction<N: Size>(
    grad: Vector<f32, N>,
    state: &Sequence<Vector<f32, N>>,
    k: &Sequence<f32>,
) -> Vector<f32, N> {
    let root = if comptime!(state.len() == 1) {
        variance(state[0], grad, k).sqrt()
    } else {
        state[0] * state[1]
    };
    // The limit follows the root, since the square of a small `eps1` is 0 in f32.
    let least = Vector::new(k[k::EPS1]);
    settled(quotient(grad, select_many(root.less_than(&least), least, root)))
}

/// Adafactor. The state is `variance`, or with two or more axes `row_var` and `col_var`.
pub struct AdafactorUpdate;

#[cube]
impl Update for AdafactorUpdate {
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        let descent = Vector::new(k[k::SIGN] * k[k::RATE]) * direction(grad, &*state, k);
        if comptime!(state.len() == 1) {
            state[0] = variance(state[0], grad, k);
        }
        descend(weights, descent, lr * k[k::DECAY])
    }

    fn prepare(k: &mut Sequence<f32>, step: u32) {
        let inverse = 1.0 / step as f32;
        k[k::TAKE] = power(inverse, k[k::FADE]);
        k[k::RATE] = inverse.sqrt();
    }
}

#[cube]
impl Survey for AdafactorUpdate {
    fn terms<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &Sequence<Vector<f32, N>>,
        k: &Sequence<f32>,
    ) -> (Vector<f32, N>, Vector<f32, N>) {
        (weights, direction(grad, state, k))
    }

    fn conclude(k: &mut Sequence<f32>, lr: f32, tensor: &Surveyed) {
        let root = tensor.len.sqrt();
        let rate = min(lr, k[k::RATE]) * max(k[k::EPS2], tensor.first_norm / root);
        k[k::RATE] = rate / max(tensor.second_norm / (root * k[k::D]), 1.0f32);
    }
}

#[cube]
impl Factored for AdafactorUpdate {
    fn line(old: f32, mean_square: f32, k: &Sequence<f32>) -> f32 {
        (1.0 - k[k::TAKE]) * old + k[k::TAKE] * mean_square
    }

    fn row_term(state: f32, mean: f32, k: &Sequence<f32>) -> f32 {
        (state / max(mean, k[k::EPS1])).sqrt()
    }

    fn column_term(state: f32, _k: &Sequence<f32>) -> f32 {
        state.sqrt()
    }
}
