//! The decisions of a whole model's step, made on the device so that the host never waits.
//!
//! [`decide()`] turns the gradients' partial sums into a verdict. [`advance()`] then counts each
//! tensor's step and writes its *plan*, which is all that the update kernel needs to know.
//! Whatever changes between steps lives in device memory, so that a recorded graph stays right.

use cubecl::prelude::*;

use crate::clip::clip_factor;
use crate::reduce::sum_of;
use crate::rule::Update;
use crate::squares::{self, Squares, is_finite};
use crate::table::word;
use crate::tile::Factors;
use crate::walk::{Team, member, share};

/// The place of each value that the host sets. Each group's `lr` and coefficients follow them.
pub mod input {
    pub const GRAD_SCALE: usize = 0;
    /// Infinite for no clipping.
    pub const MAX_NORM: usize = 1;
    /// Not 0 for a step that must change nothing: the warm-up of a recording.
    pub const HOLD: usize = 2;
    pub const COUNT: usize = 3;
}

/// The place of each value that [`decide()`] writes.
pub mod verdict {
    pub const NORM: usize = 0;
    pub const CLIP_FACTOR: usize = 1;
    /// The step's `grad_scale` over its loss scale.
    pub const UNSCALE: usize = 2;
    /// Not 0 if the step is skipped.
    pub const SKIPPED: usize = 3;
    /// Clean steps since the loss scale last changed. Exact, since it stays within 2^24.
    pub const CLEAN_STEPS: usize = 4;
    pub const COUNT: usize = 5;
}

pub const MAX_LOSS_SCALE: f32 = 16_777_216.0;
pub const MIN_LOSS_SCALE: f32 = 1.0 / MAX_LOSS_SCALE;

/// Words in a plan before the rule's coefficients: the step's number, or 0 for no update, and the bits
/// of `grad_scale` and `lr`.
pub const PLAN_HEAD: usize = 3;

/// Judges a step from `partials[..count]`, and moves the loss scale unless `growth_interval` is 0.
/// One team runs it, for `jobs` of 0 or 1.
#[cube(launch_unchecked)]
pub fn decide(
    outcome: &mut [f32],
    loss_scale: &mut [f32],
    inputs: &[f32],
    partials: &[Squares],
    count: usize,
    growth_interval: f32,
    jobs: usize,
    #[comptime] team: Team,
) {
    let sum = sum_of(partials, 0, count * jobs, team);
    if member(team) < jobs && inputs[input::HOLD] == 0.0 {
        let scale = loss_scale[0];
        let unscale = inputs[input::GRAD_SCALE] / scale;
        let norm = squares::norm(sum, unscale.abs());
        let clean = is_finite(sum.extract(squares::LARGE));
        outcome[verdict::NORM] = norm;
        outcome[verdict::CLIP_FACTOR] = clip_factor(norm, inputs[input::MAX_NORM]);
        outcome[verdict::UNSCALE] = unscale;
        outcome[verdict::SKIPPED] = select(clean, 0.0f32, 1.0f32);

        if growth_interval != 0.0 {
            let mut streak = outcome[verdict::CLEAN_STEPS] + 1.0;
            if !clean {
                loss_scale[0] = max(scale * 0.5, MIN_LOSS_SCALE);
                streak = 0.0;
            } else if streak >= growth_interval {
                loss_scale[0] = min(scale * 2.0, MAX_LOSS_SCALE);
                streak = 0.0;
            }
            outcome[verdict::CLEAN_STEPS] = streak;
        }
    }
}

/// Counts a step for each of `count` parts, and writes their plans.
///
/// From `first` on, `words` has two for each part: its index, and where its group's settings begin.
/// `outcome` is read only if the step was `judged` by [`decide()`].
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn advance<U: Update>(
    steps: &mut [u32],
    plans: &mut [u32],
    inputs: &[f32],
    outcome: &[f32],
    words: &[u32],
    first: usize,
    count: usize,
    #[comptime] coefficients: usize,
    #[comptime] judged: bool,
    #[comptime] team: Team,
) {
    let (first_job, end) = share(count.div_ceil(team.units), team);
    for job in first_job..end {
        let entry = job * team.units + member(team);
        if entry < count {
            let part = word(words, first + 2 * entry);
            let group = word(words, first + 2 * entry + 1);
            let mut active = inputs[input::HOLD] == 0.0;
            let mut grad_scale = inputs[input::GRAD_SCALE];
            if judged {
                active = active && outcome[verdict::SKIPPED] == 0.0;
                grad_scale = outcome[verdict::UNSCALE] * outcome[verdict::CLIP_FACTOR];
            }

            let plan = part * (PLAN_HEAD + coefficients);
            plans[plan] = 0;
            if active {
                // The count stops at its maximum, long after every correction has reached 1.
                let step = min(steps[part], u32::MAX - 1) + 1;
                steps[part] = step;
                let mut k = Sequence::<f32>::new();
                #[unroll]
                for i in 0..coefficients {
                    #[allow(unused_mut, reason = "CubeCL makes a variable only of a `mut` binding")]
                    let mut value = inputs[group + 1 + i];
                    k.push(value);
                }
                U::prepare(&mut k, step);
                plans[plan] = step;
                plans[plan + 1] = u32::reinterpret(grad_scale);
                plans[plan + 2] = u32::reinterpret(inputs[group]);
                #[unroll]
                for i in 0..coefficients {
                    plans[plan + PLAN_HEAD + i] = u32::reinterpret(k[i]);
                }
            }
        }
    }
}

/// What [`advance()`] wrote for `part`: its step's number or 0, and the step's factors.
#[cube]
pub fn plan_of_part(plans: &[u32], part: usize, #[comptime] coefficients: usize) -> (u32, Factors) {
    let plan = part * (PLAN_HEAD + coefficients);
    let mut k = Sequence::<f32>::new();
    #[unroll]
    for i in 0..coefficients {
        k.push(f32::reinterpret(plans[plan + PLAN_HEAD + i]));
    }
    let (grad_scale, lr) = (f32::reinterpret(plans[plan + 1]), f32::reinterpret(plans[plan + 2]));
    (plans[plan], Factors { grad_scale, lr, k })
}
