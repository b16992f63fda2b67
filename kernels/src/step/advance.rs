//! The third phase of a step: each part that has a gradient counts the step, and gets its factors.
//!
//! A part's [factors](factor) are its step number, gradient scale, learning rate and coefficients. They are all
//! that the update needs to know of the settings and the decision.

use cubecl::prelude::*;

use crate::rules::Update;
use crate::step::average::take_missed;
use crate::step::layout::{control, decision, factor, group};
use crate::tile::table::{entry, word};
use crate::tile::walk::{Team, member, team_jobs};
use crate::tile::words::Words;

/// Counts a step for each of `count` parts, and writes their factors.
///
/// From `first` on, `table` has an [entry] for each part. If `carried` binds an array, that keeps each part's last
/// coefficient from step to step. `decided` is read only with `is_decided`, which is set for a step that measures its
/// gradients.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn advance<U: Update>(
    steps: &mut [u32],
    factors: &mut [u32],
    carried: &mut Words,
    controls: &[f32],
    decided: &[u32],
    table: &[u32],
    first: usize,
    count: usize,
    #[comptime] coefficients: usize,
    #[comptime] is_decided: bool,
    #[comptime] team: Team,
) {
    let (first_job, end) = team_jobs(count.div_ceil(team.units), team);
    for job in first_job..end {
        let segment = job * team.units + member(team);
        if segment < count {
            let entry = first + entry::COUNT * segment;
            let part = word(table, entry + entry::PART);
            let group = word(table, entry + entry::GROUP);
            let mut active = controls[control::HOLD] == 0.0;
            let mut grad_scale = u32::reinterpret(controls[control::GRAD_SCALE]);
            let mut second_scale = comptime!(1f32.to_bits()).runtime();
            if is_decided {
                active = active && decided[decision::SKIPPED] == 0;
                grad_scale = decided[decision::FACTOR];
                second_scale = decided[decision::SECOND_FACTOR];
            }

            let own = part * (factor::COUNT + coefficients);
            factors[own + factor::STEP] = 0;
            if active {
                // The count stops at its maximum, long after every correction has reached 1.
                let step = min(steps[part], u32::MAX - 1) + 1;
                steps[part] = step;
                let mut k = Sequence::<f32>::new();
                #[unroll]
                for i in 0..coefficients {
                    #[allow(unused_mut, reason = "CubeCL makes a variable only of a `mut` binding")]
                    let mut value = controls[group + group::COUNT + i];
                    k.push(value);
                }
                let carries = carried.count();
                if comptime!(carries == 0) {
                    U::prepare(&mut k, step);
                } else {
                    let index = word(table, entry + entry::CARRIED);
                    let last = comptime!(coefficients - 1);
                    k[last] = f32::reinterpret(carried.word(0, index));
                    U::prepare(&mut k, step);
                    carried.set_word(0, index, u32::reinterpret(k[last]));
                }
                factors[own + factor::STEP] = step;
                factors[own + factor::GRAD_SCALE] = grad_scale;
                factors[own + factor::SECOND_SCALE] = second_scale;
                factors[own + factor::LR] = u32::reinterpret(controls[group + group::LR]);
                take_missed(factors, own);
                #[unroll]
                for i in 0..coefficients {
                    factors[own + factor::COUNT + i] = u32::reinterpret(k[i]);
                }
            }
        }
    }
}
