//! The exponential average of the weights.
//!
//! ```text
//! average += missed * (old weights - average)
//! average += rate * (new weights - average)
//! ```
//!
//! An average moves at every step, also at a step that has no gradient for its tensor. A [clock] counts the step, and
//! notes what the average *owes* for it. The update pays that debt, or else the pass over [idle](super::idle) parts.
//! Only if a step is not given a tensor's lent weights does the debt last. The first line then makes up for all such
//! steps at once.

use cubecl::prelude::*;

use crate::number::format::{SIGN, bits_of, float_of};
use crate::number::noise::Noise;
use crate::number::order::settled;
use crate::number::power::correction;
use crate::step::layout::{clock, control, decision, factor, group};
use crate::tile::rows::UnitRows;
use crate::tile::walk::{TILE, Team, member, team_jobs};

/// 2^32 over the golden ratio. Its multiples spread evenly over the 32-bit numbers.
const GOLDEN: u32 = 0x9e37_79b9;

/// The share that an average takes in the step after it has seen `steps` steps.
#[cube]
fn rate_at(controls: &[f32], settings: usize, steps: u32) -> f32 {
    let start = controls[settings + group::AVERAGE_START];
    let since_start = steps as f32 - start;
    let mut rate = controls[settings + group::AVERAGE_RATE];
    if controls[settings + group::AVERAGE_WARM_UP] != 0.0 {
        rate = max(rate, 9.0 / (10.0 + max(since_start, 0.0f32)));
    }
    select(start > 0.0 && since_start <= 0.0, 1.0f32, rate)
}

/// The share that is owed for the steps before the run, and for `run_len` steps of the run. The
/// clock begins at index `first` of `words`.
#[cube]
pub fn owed(words: &[u32], first: usize, run_len: u32) -> f32 {
    let before = f32::reinterpret(words[first + clock::BEFORE_RUN]);
    let of_run = correction(f32::reinterpret(words[first + clock::RATE]), run_len);
    before + of_run * (1.0 - before)
}

/// Adds the present step to the clocks of a slab's first `count` parts, unless the step is skipped.
///
/// Each part has `stride` words of `factors`. `decided` is read only with `is_decided`.
#[cube(launch_unchecked)]
pub fn tick(
    factors: &mut [u32],
    controls: &[f32],
    decided: &[u32],
    count: usize,
    stride: usize,
    #[comptime] is_decided: bool,
    #[comptime] team: Team,
) {
    let (first_job, end) = team_jobs(count.div_ceil(team.units), team);
    for job in first_job..end {
        let part = job * team.units + member(team);
        if part < count {
            let mut active = controls[control::HOLD] == 0.0;
            if is_decided {
                active = active && decided[decision::SKIPPED] == 0;
            }
            if active {
                let own = part * stride + factor::CLOCK;
                let settings = factors[part * stride + factor::CONTROLS] as usize;
                let steps = factors[own + clock::STEPS];
                let rate = u32::reinterpret(rate_at(controls, settings, steps));
                let mut run_len = factors[own + clock::RUN_LEN];
                if rate != factors[own + clock::RATE] {
                    let before = owed(&*factors, own, run_len);
                    factors[own + clock::BEFORE_RUN] = u32::reinterpret(before);
                    factors[own + clock::RATE] = rate;
                    run_len = 0;
                }
                factors[own + clock::RUN_LEN] = min(run_len, u32::MAX - 1) + 1;
                factors[own + clock::STEPS] = min(steps, u32::MAX - 1) + 1;
            }
        }
    }
}

/// Hands what a part's average owes for earlier steps to the update that follows, and clears the
/// debt. The part's factors begin at index `first`.
#[cube]
pub(super) fn take_missed(factors: &mut [u32], first: usize) {
    let earlier_steps = max(factors[first + factor::CLOCK + clock::RUN_LEN], 1u32) - 1;
    let missed = take_owed(factors, first, earlier_steps);
    factors[first + factor::AVERAGE_MISSED] = u32::reinterpret(missed);
}

/// Clears a part's debt, and returns the share that was owed. The part's factors begin at index `first`.
#[cube]
pub(super) fn take_debt(factors: &mut [u32], first: usize) -> f32 {
    let run_len = factors[first + factor::CLOCK + clock::RUN_LEN];
    take_owed(factors, first, run_len)
}

/// Clears a part's debt, and returns the share that was owed up to the first `run_len` steps of the run.
#[cube]
fn take_owed(factors: &mut [u32], first: usize, run_len: u32) -> f32 {
    let own = first + factor::CLOCK;
    let share = owed(&*factors, own, run_len);
    factors[own + clock::BEFORE_RUN] = 0;
    factors[own + clock::RUN_LEN] = 0;
    share
}

/// The [seed](Averaging::seed) of a segment that begins `tiles_before` tiles into its tensor.
#[cube]
pub(super) fn seed_of(noise: &Noise, tiles_before: usize) -> u32 {
    noise.of_block(u32::MAX) + (tiles_before * TILE) as u32 * GOLDEN
}

/// How a segment's average moves in one step.
#[derive(CubeType, CubeLaunch)]
pub struct Averaging {
    pub missed: f32,
    pub rate: f32,
    /// The noise of the segment's first element.
    pub seed: u32,
}

#[cube]
impl Averaging {
    /// For a launch that has no average.
    pub fn none() -> Averaging {
        Averaging { missed: 0.0f32, rate: 0.0f32, seed: 0u32 }
    }

    /// From a part's factors, which begin at index `first`.
    pub fn of(factors: &[u32], first: usize) -> Averaging {
        Averaging {
            missed: f32::reinterpret(factors[first + factor::AVERAGE_MISSED]),
            rate: f32::reinterpret(factors[first + factor::CLOCK + clock::RATE]),
            seed: 0u32,
        }
    }

    pub fn seeded(&self, seed: u32) -> Averaging {
        Averaging { missed: self.missed, rate: self.rate, seed }
    }

    /// A number in [0, 1) for each lane of row number `row`. It depends on the element's index in
    /// its tensor, and not on the launch's shape.
    pub fn noise<N: Size>(&self, rows: &UnitRows, #[comptime] row: usize) -> Vector<f32, N> {
        let lanes = N::value();
        let mut elements = Vector::<u32, N>::zeroed();
        #[unroll]
        for lane in 0..lanes {
            elements.insert(lane, rows.element(lanes, row * lanes + lane) as u32);
        }
        let bits = elements * Vector::new(GOLDEN) + Vector::new(self.seed);
        let from_one_to_two = (bits >> Vector::new(9u32)) | Vector::new(0x3f80_0000u32);
        float_of(from_one_to_two) - Vector::new(1.0f32)
    }

    /// The bits of the average after a step that took the weights from `before` to `after`.
    ///
    /// An average whose bits are all 0 has not started. So a result of 0 is stored as -0.
    pub fn moved<N: Size>(
        &self,
        old: Vector<u32, N>,
        before: Vector<f32, N>,
        after: Vector<f32, N>,
        noise: Vector<f32, N>,
    ) -> Vector<u32, N> {
        let zero = Vector::<u32, N>::zeroed();
        let mut first = after;
        if self.missed > 0.0 {
            first = before;
        }
        let average = select_many(old.equal(&zero), first, float_of(old));
        let caught_up = settled(Vector::new(self.missed) * (before - average));
        let distance = settled(after - average) - caught_up;
        let change = settled(caught_up + settled(Vector::new(self.rate) * distance));
        let mut new = stochastic_sum::<N>(average, change, noise);
        if self.rate == 1.0 {
            new = bits_of(after);
        }
        select_many(new.equal(&zero), Vector::new(SIGN), new)
    }
}

/// The bits of either neighbour of `x + change`, so that the sum is right on average. With a decay
/// near 1, the change is often less than half the spacing of f32, and the nearest number is `x`.
#[cube]
fn stochastic_sum<N: Size>(
    x: Vector<f32, N>,
    change: Vector<f32, N>,
    noise: Vector<f32, N>,
) -> Vector<u32, N> {
    let sum = settled(x + change);
    let lost = settled(change - settled(sum - x));
    let nearest = bits_of(sum);
    let signs_differ = (nearest ^ bits_of(lost)) >> Vector::new(31u32);
    let other = nearest + Vector::new(1u32) - (signs_differ << Vector::new(1u32));
    let spacing = settled(float_of(other) - sum).abs();
    select_many(lost.abs().greater_than(&(noise * spacing)), other, nearest)
}
