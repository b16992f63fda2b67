//! LAMB (You et al., 2019), as Burn has it. `m` and `v` are Adam's.
//!
//! ```text
//! u  = m / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps) + decay * w
//! w -= lr * trust * u,   where trust = norm(w) / norm(u), or 1 if either norm is 0
//! ```
//!
//! In f32, an element moves 40 bytes: 24 in the survey, which stores the moments, and 16 in the update.

use cubecl::prelude::*;

use crate::rules::adam::{
    self, AdamUpdate, EXP_AVG, EXP_AVG_SQ, advance_moments, descent, moments,
};
use crate::rules::{Survey, Surveyed, Update, with_decay};

/// The place of each coefficient that follows Adam's.
pub mod k {
    use crate::rules::adam;

    /// 0 for a trust that is always 1.
    pub const USES_TRUST: usize = adam::k::COUNT;
    pub const TRUST: usize = adam::k::COUNT + 1;
    pub const COUNT: usize = adam::k::COUNT + 2;
}

#[cube]
fn direction<N: Size>(
    weights: Vector<f32, N>,
    exp_avg: Vector<f32, N>,
    exp_avg_sq: Vector<f32, N>,
    k: &Sequence<f32>,
) -> Vector<f32, N> {
    with_decay(descent(exp_avg, exp_avg_sq, Vector::new(1.0), k), weights, k[adam::k::DECAY])
}

/// The rest of LAMB's update, once the survey has stored the new moments.
pub struct AfterSurvey;

#[cube]
impl Update for AfterSurvey {
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        _grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        let u = direction(weights, state[EXP_AVG], state[EXP_AVG_SQ], k);
        weights - Vector::new(lr * k[k::TRUST]) * u
    }

    fn prepare(_k: &mut Sequence<f32>, _step: u32) {}
}

/// LAMB. The state is `exp_avg` and `exp_avg_sq`.
pub struct LambUpdate;

#[cube]
impl Update for LambUpdate {
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        advance_moments(weights, grad, state, k);
        AfterSurvey::apply::<N>(weights, grad, state, lr, k)
    }

    fn prepare(k: &mut Sequence<f32>, step: u32) {
        AdamUpdate::prepare(k, step);
    }
}

#[cube]
impl Survey for LambUpdate {
    fn terms<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &Sequence<Vector<f32, N>>,
        k: &Sequence<f32>,
    ) -> (Vector<f32, N>, Vector<f32, N>) {
        let (m, v) = moments(state[EXP_AVG], state[EXP_AVG_SQ], grad, k[adam::k::SIGN], k);
        (weights, direction(weights, m, v, k))
    }

    fn conclude(k: &mut Sequence<f32>, _lr: f32, tensor: &Surveyed) {
        let are_positive = tensor.first_norm > 0.0 && tensor.second_norm > 0.0;
        let ratio = tensor.first_norm / max(tensor.second_norm, f32::MIN_POSITIVE);
        k[k::TRUST] = select(are_positive && k[k::USES_TRUST] != 0.0, ratio, 1.0f32);
    }
}
