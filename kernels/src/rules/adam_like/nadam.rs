//! NAdam, as `torch.optim.NAdam` has it. `g`, `m`, `v` and the decay are Adam's or AdamW's.
//!
//! ```text
//! mu(t) = b1 * (1 - 0.96^(t * momentum_decay) / 2)
//! p    *= mu(t)                                        (one number for each tensor)
//! d     = (1 - mu(t)) / (1 - p) * g + mu(t + 1) / (1 - p * mu(t + 1)) * m
//! w    -= lr * decay * w + lr * d / (sqrt(v / (1 - b2^t)) + eps)
//! ```
//!
//! An element moves 28 bytes.

use cubecl::prelude::*;

use crate::number::power::correction;
use crate::rules::adam::{self, AdamUpdate, EXP_AVG, EXP_AVG_SQ, advance_moments};
use crate::rules::{Update, descend, over_root};

/// The place of each coefficient that follows Adam's.
pub mod k {
    use crate::rules::adam;

    /// `1 - 0.96^momentum_decay`.
    pub const FADE: usize = adam::k::COUNT;
    /// The factors of `g` and of `m` in `d`.
    pub const OF_GRAD: usize = adam::k::COUNT + 1;
    pub const OF_MOMENT: usize = adam::k::COUNT + 2;
    /// `p`. As the last coefficient, it is kept from step to step.
    pub const MU_PRODUCT: usize = adam::k::COUNT + 3;
    pub const COUNT: usize = adam::k::COUNT + 4;
}

/// NAdam. The state is `exp_avg` and `exp_avg_sq`, and `mu_product` for the whole tensor.
pub struct NAdamUpdate;

#[cube]
impl Update for NAdamUpdate {
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        let g = advance_moments(weights, grad, state, k);
        let blend = Vector::new(k[adam::k::SIGN] * k[k::OF_GRAD]) * g
            + Vector::new(k[k::OF_MOMENT]) * state[EXP_AVG];
        let ratio = over_root(blend, state[EXP_AVG_SQ], k[adam::k::BOOST2], k[adam::k::EPS]);
        descend(weights, Vector::new(lr) * ratio, lr * k[adam::k::DECAY])
    }

    fn prepare(k: &mut Sequence<f32>, step: u32) {
        AdamUpdate::prepare(k, step);
        let beta1 = k[adam::k::BETA1];
        let faded = correction(k[k::FADE], step);
        let mu = beta1 * (0.5 + 0.5 * faded);
        let next = beta1 * (0.5 + 0.5 * (faded + k[k::FADE] * (1.0 - faded)));
        let product = k[k::MU_PRODUCT] * mu;
        k[k::MU_PRODUCT] = product;
        // `1 - mu` is formed from its small parts, so that it keeps its precision.
        let rest = k[adam::k::REST1] + beta1 * 0.5 * (1.0 - faded);
        k[k::OF_GRAD] = rest / (1.0 - product);
        k[k::OF_MOMENT] = next / (1.0 - product * next);
    }
}
