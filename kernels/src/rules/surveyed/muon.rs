//! Muon (Jordan et al., 2024), as `torch.optim.Muon` has it.
//!
//! ```text
//! b  = momentum * b + (1 - momentum) * g
//! u  = momentum * b + (1 - momentum) * g with Nesterov, else b
//! X  = u / max(norm(u), eps)
//! X  = a * X + (b * A + c * A * A) * X,   with A = X * X^T,   for each triple (a, b, c)
//! w -= lr * decay * w + lr * ratio * X
//! ```
//!
//! The survey finds the norm. [`MuonUpdate`] then writes `X` to scratch memory in place of the weights, the kernels of
//! [`matrix`](crate::matrix) iterate on it, and [`MuonDescent`] takes the result as its gradient. Apart from the
//! iteration, an element moves 32 bytes when `X` is f16.
//!
//! A [staged](crate::matrix::staged) tensor has no survey. Each of its matrices gets its own norm and ratio there.

use cubecl::prelude::*;

use crate::number::order::{settled, settled_one};
use crate::rules::{Survey, Surveyed, Update, descend, descend_cautiously};

/// The place of each coefficient. The triples follow them.
pub mod k {
    pub const MOMENTUM: usize = 0;
    /// `1 - momentum`, negated when maximizing.
    pub const TAKE: usize = 1;
    /// Not 0 for Nesterov's momentum.
    pub const NESTEROV: usize = 2;
    pub const EPS: usize = 3;
    pub const DECAY: usize = 4;
    /// Which ratio scales the update: 0 for the original one, 1 for the one that gives the size of
    /// AdamW's update, and 2 for the original one with no lower bound.
    pub const RATIO: usize = 5;
    /// Not 0 if the matrix has a column, and not a row, for each output.
    pub const OUTPUTS_LAST: usize = 6;
    /// What turns `u` into `X` as it is stored.
    pub const INTO_WORK: usize = 7;
    /// The ratio, over [`WORK_SCALE`](super::WORK_SCALE).
    pub const FROM_WORK: usize = 8;
    /// Not 0 for cautious decay.
    pub const CAUTIOUS: usize = 9;
    /// `beta2` and `1 - beta2` of [NorMuon](crate::matrix::staged::normuon).
    pub const VARIANCE_KEEP: usize = 10;
    pub const VARIANCE_TAKE: usize = 11;
    pub const COUNT: usize = 12;
}

/// What `X` and `A` are stored times. The elements of a large matrix of norm 1 would be subnormal in f16.
pub const WORK_SCALE: f32 = 1024.0;

/// A norm counts as at least this, so that a zero gradient gives no NaN even if `eps` is 0.
const LEAST_NORM: f32 = 1e-30;

/// What turns `u`, which has this `norm`, into `X` as it is stored.
#[cube]
pub fn into_work(norm: f32, eps: f32) -> f32 {
    let norm = max(norm, max(eps, LEAST_NORM));
    // A shader may multiply by the reciprocal, which is 0 above 2^126.
    let shrink = select(norm > 1e30, 1.0f32 / 1024.0, 1.0f32);
    settled_one(WORK_SCALE * shrink) / settled_one(norm * shrink)
}

/// What turns the stored `X` into `ratio * X`. `choice` is the coefficient [`k::RATIO`].
#[cube]
pub fn from_work(choice: f32, outputs: f32, inputs: f32) -> f32 {
    let least_aspect = select(choice == 2.0, 0.0f32, 1.0f32);
    let of_aspect = max(outputs / inputs, least_aspect).sqrt();
    select(choice == 1.0, 0.2 * max(outputs, inputs).sqrt(), of_aspect) / WORK_SCALE
}

/// The new `b`, and `u`.
#[cube]
fn momentum<N: Size>(
    buffer: Vector<f32, N>,
    grad: Vector<f32, N>,
    k: &Sequence<f32>,
) -> (Vector<f32, N>, Vector<f32, N>) {
    let keep = Vector::new(k[k::MOMENTUM]);
    let taken = Vector::new(k[k::TAKE]) * grad;
    let buffer = keep * buffer + taken;
    (buffer, settled(select(k[k::NESTEROV] != 0.0, keep * buffer + taken, buffer)))
}

/// Muon up to the iteration. The state is `momentum_buffer`.
pub struct MuonUpdate;

#[cube]
impl Update for MuonUpdate {
    fn apply<N: Size>(
        _work: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        _lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        let (buffer, u) = momentum(state[0], grad, k);
        state[0] = buffer;
        u * Vector::new(k[k::INTO_WORK])
    }

    fn prepare(_k: &mut Sequence<f32>, _step: u32) {}
}

#[cube]
impl Survey for MuonUpdate {
    fn terms<N: Size>(
        _weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &Sequence<Vector<f32, N>>,
        k: &Sequence<f32>,
    ) -> (Vector<f32, N>, Vector<f32, N>) {
        let (_buffer, u) = momentum(state[0], grad, k);
        (u, Vector::zeroed())
    }

    fn conclude(k: &mut Sequence<f32>, _lr: f32, tensor: &Surveyed) {
        let outputs = select(k[k::OUTPUTS_LAST] != 0.0, tensor.columns, tensor.rows);
        let inputs = select(k[k::OUTPUTS_LAST] != 0.0, tensor.rows, tensor.columns);
        // The table gives a staged tensor no rows.
        let is_staged = tensor.rows == 0.0;
        k[k::INTO_WORK] = select(is_staged, 1.0f32, into_work(tensor.first_norm, k[k::EPS]));
        k[k::FROM_WORK] = select(is_staged, 1.0f32, from_work(k[k::RATIO], outputs, inputs));
    }
}

/// Muon after the iteration. It has no state.
pub struct MuonDescent;

#[cube]
impl Update for MuonDescent {
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        work: Vector<f32, N>,
        _state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        let step = Vector::new(lr * k[k::FROM_WORK]) * work;
        let shrink = lr * k[k::DECAY];
        select(
            k[k::CAUTIOUS] != 0.0,
            descend_cautiously(weights, step, shrink),
            descend(weights, step, shrink),
        )
    }

    fn prepare(_k: &mut Sequence<f32>, _step: u32) {}
}
