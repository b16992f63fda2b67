//! The second phase of a step: from the gradients' partial sums to a decision.
//!
//! ```text
//! unscale = grad_scale / loss_scale
//! norm    = |unscale| * sqrt(sum of squares)
//! factor  = unscale * min(1, max_norm / (norm + 1e-6))
//! skip    = some gradient, or some gradient times the factor, is not finite
//! ```
//!
//! The products are [`Scaled`], so only the gradients themselves have to fit an f32.

use cubecl::prelude::*;

use crate::number::format::{INFINITE, is_finite};
use crate::number::order::settled_one;
use crate::number::scaled::Scaled;
use crate::reduce::squares::{self, Squares};
use crate::reduce::sum::sum_of;
use crate::step::layout::{control, decision};
use crate::tile::walk::{Team, member};

/// A dynamic loss scale stays within these bounds.
pub const MAX_LOSS_SCALE: f32 = 16_777_216.0;
pub const MIN_LOSS_SCALE: f32 = 1.0 / MAX_LOSS_SCALE;

const LEAST_NORMAL: u32 = f32::MIN_POSITIVE.to_bits();

/// Brings a huge norm into the range in which Vulkan's division is accurate. A power of two.
const SHRINK: f32 = 0.0625;

/// The factor that brings a gradient of norm `norm` within `max_norm`, which may be infinite.
///
/// An infinite norm gives 0, and a NaN gives NaN.
#[cube]
pub fn clip_factor(norm: f32, max_norm: f32) -> f32 {
    let padded = norm + 1e-6;
    let mut factor = 1.0f32;
    if is_finite(max_norm) && (!is_finite(norm) || padded > max_norm) {
        factor = settled_one(max_norm * SHRINK) / settled_one(padded * SHRINK);
    }
    factor
}

/// How the loss scale moves. With a `growth_interval` of 0, the scale is fixed.
#[derive(CubeType, CubeLaunch)]
pub struct Dynamics {
    pub init_scale: f32,
    pub growth_factor: f32,
    pub backoff_factor: f32,
    pub growth_interval: u32,
}

/// Whether gradients can be divided by `scale`. The caller may have written anything to the loss scale's buffer.
#[cube]
fn is_usable(scale: f32) -> bool {
    u32::reinterpret(scale) >= LEAST_NORMAL && u32::reinterpret(scale) < INFINITE
}

/// Writes the norm and the factors to `out`, and returns whether the step may be taken.
#[cube]
fn judge(out: &mut [u32], sum: Squares, grad_scale: f32, loss_scale: f32, max_norm: f32) -> bool {
    let (value, unit) = squares::resolve(sum);
    let finite = is_finite(value);
    let usable = is_usable(loss_scale);
    let unscale = Scaled::of(grad_scale).over(&Scaled::of(select(usable, loss_scale, 1.0f32)));
    let root = Scaled::of(select(finite, value.sqrt(), 0.0f32));
    let exact_norm = root.times(&unscale.magnitude()).times(&Scaled::of(unit));
    let norm = select(finite, exact_norm.nearest(), value);

    let padded = Scaled::either(is_finite(norm), &Scaled::of(norm + 1e-6), &exact_norm);
    let clips = finite && is_finite(max_norm) && (!is_finite(norm) || norm + 1e-6 > max_norm);
    let clip = Scaled::either(clips, &Scaled::of(max_norm).over(&padded), &Scaled::of(1.0f32));
    let factor = unscale.times(&clip);
    let (first, second) = factor.factors();

    let reported = select(finite, clip.nearest(), clip_factor(norm, max_norm));
    out[decision::NORM] = u32::reinterpret(norm);
    out[decision::CLIP_FACTOR] = u32::reinterpret(reported);
    out[decision::GRAD_SCALE] = u32::reinterpret(grad_scale);
    out[decision::LOSS_SCALE] = u32::reinterpret(loss_scale);
    out[decision::FACTOR] = u32::reinterpret(first);
    out[decision::SECOND_FACTOR] = u32::reinterpret(second);
    finite && usable && !Scaled::of(squares::peak(sum)).times(&factor).overflows()
}

/// The loss scale after a step, which was `clean` or skipped. It also keeps the count of clean steps.
#[cube]
fn moved_scale(out: &mut [u32], scale: f32, clean: bool, dynamics: &Dynamics) -> f32 {
    let mut streak = out[decision::CLEAN_STEPS] + 1;
    let mut factor = 1.0f32;
    if !clean {
        factor = dynamics.backoff_factor;
        streak = 0;
    } else if streak >= dynamics.growth_interval {
        factor = dynamics.growth_factor;
        streak = 0;
    }
    out[decision::CLEAN_STEPS] = streak;
    let moved = clamp(scale * factor, MIN_LOSS_SCALE, MAX_LOSS_SCALE);
    select(is_usable(scale), moved, dynamics.init_scale)
}

/// Decides a step from `partials[..count]`, and moves a dynamic loss scale. One team does all the work. `jobs` is
/// 1, or 0 for a launch that must touch no memory.
#[cube(launch_unchecked)]
pub fn decide(
    out: &mut [u32],
    loss_scale: &mut [f32],
    controls: &[f32],
    partials: &[Squares],
    count: usize,
    dynamics: &Dynamics,
    jobs: usize,
    #[comptime] team: Team,
) {
    let sum = sum_of(partials, 0, count * jobs, team);
    if member(team) < jobs && controls[control::HOLD] == 0.0 {
        let scale = loss_scale[0];
        let clean =
            judge(out, sum, controls[control::GRAD_SCALE], scale, controls[control::MAX_NORM]);
        let skipped = select(clean, 0u32, 1u32);
        out[decision::SKIPPED] = skipped;
        out[decision::SKIPPED_STEPS] =
            min(out[decision::SKIPPED_STEPS], u32::MAX - skipped) + skipped;
        if dynamics.growth_interval != 0 {
            loss_scale[0] = moved_scale(out, scale, clean, dynamics);
        }
    }
}
