//! The device's half of the update rules: the traits, and a file for each rule.

#![allow(clippy::type_complexity, reason = "`#[cube]` spells out the type that `terms` returns")]

pub mod accumulate;
pub mod adam;
pub mod adam_like;
pub mod adaptive;
pub mod momentum;
pub mod surveyed;

use cubecl::prelude::*;

use crate::number::format::{SIGN, bits_of, float_of};
use crate::number::order::{settled, settled_one};
use crate::number::{mode, roots};

/// The mathematics of an update rule for each element: f32 in, f32 out.
#[cube]
pub trait Update: Send + Sync + 'static {
    /// Returns the new weights, and leaves the new state in `state`.
    ///
    /// `grad` is already unscaled and clipped. `state` has one vector for each of the rule's named arrays, and `k`
    /// holds the rule's coefficients.
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N>;

    /// Fills in the coefficients that depend on a tensor's step number, which counts from 1.
    /// It runs once for each tensor and step, before [`Update::apply`], and may be empty.
    fn prepare(k: &mut Sequence<f32>, step: u32);
}

/// What a [`Survey`] has found of one tensor.
#[derive(CubeType)]
#[non_exhaustive]
pub struct Surveyed {
    /// The 2-norm, over the whole tensor, of the first of the [terms](Survey::terms).
    pub first_norm: f32,
    /// The same for the second term.
    pub second_norm: f32,
    /// The number of elements.
    pub len: f32,
    /// The length of the last axis but one, or 1 for a tensor with fewer axes or no shape.
    pub rows: f32,
    /// The length of the last axis, or `len` for a tensor with no shape.
    pub columns: f32,
}

/// A rule that needs each tensor's shape, or norms over each tensor. A pass that changes nothing finds the norms,
/// after [`Update::prepare`] and before [`Update::apply`].
#[cube]
pub trait Survey: Update {
    /// The two numbers of each element whose norms are wanted. The arguments are those that [`Update::apply`] will get.
    fn terms<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &Sequence<Vector<f32, N>>,
        k: &Sequence<f32>,
    ) -> (Vector<f32, N>, Vector<f32, N>);

    /// Fills in the coefficients that depend on the norms or on the shape. It runs once for each tensor and step.
    fn conclude(k: &mut Sequence<f32>, lr: f32, tensor: &Surveyed);
}

/// A rule with state for each *line*, which is a row or a column of a tensor's last two axes.
#[cube]
pub trait Factored: Survey {
    /// A line's new state, from its `old` state and the mean square of its gradient. It runs before the survey.
    fn line(old: f32, mean_square: f32, k: &Sequence<f32>) -> f32;

    /// What each element of a row gets of the row's new `state`. `mean` is that of all rows in the matrix.
    fn row_term(state: f32, mean: f32, k: &Sequence<f32>) -> f32;

    /// What each element of a column gets of the column's new `state`.
    fn column_term(state: f32, k: &Sequence<f32>) -> f32;
}

/// `term + decay * weights`. With no decay, an infinite weight does not reach the sum as `0 * inf`.
#[cube]
pub fn with_decay<N: Size>(
    term: Vector<f32, N>,
    weights: Vector<f32, N>,
    decay: f32,
) -> Vector<f32, N> {
    let mut sum = term;
    if decay != 0.0 {
        // Fast-math takes `0 * weights` for 0, and could drop the test.
        sum += Vector::new(settled_one(decay)) * weights;
    }
    sum
}

/// `weights * (1 - shrink) - descent`.
///
/// The decay is subtracted together with the descent. Formed alone, `1 - shrink` is 1 in f32 when `shrink` is below
/// 3e-8, and nothing would decay.
#[cube]
pub fn descend<N: Size>(
    weights: Vector<f32, N>,
    descent: Vector<f32, N>,
    shrink: f32,
) -> Vector<f32, N> {
    let is_draft = mode::is_draft();
    let mut finite = weights;
    if comptime!(!is_draft) {
        // An infinite weight stays infinite, as in PyTorch, and does not become `inf - inf`.
        // Fast-math would drop a limit that it knew to be the largest f32.
        let largest = settled(Vector::<f32, N>::new(f32::MAX));
        finite = max(min(weights, largest), -largest);
    }
    weights - settled(descent + Vector::new(shrink) * finite)
}

/// [`descend()`] with cautious decay (arXiv 2510.12402): a weight decays only if the descent does not
/// move it away from zero.
#[cube]
pub fn descend_cautiously<N: Size>(
    weights: Vector<f32, N>,
    descent: Vector<f32, N>,
    shrink: f32,
) -> Vector<f32, N> {
    // A product of the two could underflow to zero.
    let towards_zero = float_of(bits_of(descent) ^ (bits_of(weights) & Vector::new(SIGN)));
    let moves_away = towards_zero.less_than(&Vector::zeroed());
    select_many(moves_away, weights - settled(descent), descend(weights, descent, shrink))
}

/// The running average `keep * average + take * x * x`.
#[cube]
pub fn mean_square<N: Size>(
    average: Vector<f32, N>,
    x: Vector<f32, N>,
    keep: f32,
    take: f32,
) -> Vector<f32, N> {
    // The small factor goes first, so that the square overflows no sooner than the result.
    Vector::new(keep) * average + settled(Vector::new(take) * x) * x
}

/// `x / (boost * sqrt(square) + eps)`.
#[cube]
pub fn over_root<N: Size>(
    x: Vector<f32, N>,
    square: Vector<f32, N>,
    boost: f32,
    eps: f32,
) -> Vector<f32, N> {
    let is_approximate = mode::is_approximate();
    settled(if comptime!(is_approximate) {
        roots::over_root(x, square, boost, eps)
    } else {
        x / (square.sqrt() * Vector::new(boost) + Vector::new(eps))
    })
}
