//! NorMuon (arXiv 2510.05491), which evens out the outputs of each block after the iteration.
//!
//! ```text
//! v  = beta2 * v + (1 - beta2) * mean(X * X),   for each output, over its inputs
//! Y  = X / (sqrt(v) + 1e-8)
//! X  = Y * norm(X) / max(norm(Y), 1e-8)
//! ```

use cubecl::prelude::*;

use crate::matrix::staged::blocks::Blocks;
use crate::reduce::squares::Squares;
use crate::reduce::sum::team_sum;
use crate::rules::surveyed::muon::{WORK_SCALE, k};
use crate::step::layout::factor;
use crate::tile::walk::{Team, member, team_jobs};

const EPS: f32 = 1e-8;

/// The terms that a unit adds up before it begins a new sum.
const RUN: usize = 1024;

/// The outputs that a team takes at a time, and the units that share each of them.
pub fn outputs_in_a_job(team: Team) -> usize {
    team.units.isqrt()
}

/// What an output with this `variance` is multiplied by.
#[cube]
pub(super) fn weight_of(variance: f32) -> f32 {
    1.0 / (variance.sqrt() + EPS)
}

/// The sum of squares of the elements `start`, `start + apart` and so on, of the `count` that lie
/// `pitch` apart from `origin` on.
#[cube]
fn sum_of_line<F: Float>(
    stack: &[F],
    origin: usize,
    pitch: usize,
    start: usize,
    count: usize,
    #[comptime] apart: usize,
) -> f32 {
    let mut total = 0.0f32;
    for first in range_stepped(start, count, comptime!(RUN * apart)) {
        let mut sum = 0.0f32;
        for input in range_stepped(first, min(first + comptime!(RUN * apart), count), apart) {
            let value = f32::cast_from(stack[origin + input * pitch]);
            sum += value * value;
        }
        total += sum;
    }
    total / (WORK_SCALE * WORK_SCALE)
}

/// Writes the sum of squares of each output to `sums`, and moves its variance on. The team's units
/// form a square, so that they read neighbouring elements whichever axis the outputs lie on.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn track_outputs<F: Float>(
    variances: &mut [f32],
    sums: &mut [f32],
    stack: &[F],
    factors: &[u32],
    words: &[u32],
    blocks: &Blocks,
    #[comptime] team: Team,
) {
    let side = comptime!(outputs_in_a_job(team));
    let is_last = blocks.outputs_last != 0;
    let own_output = select(is_last, member(team) % side, member(team) / side);
    let own_input = select(is_last, member(team) / side, member(team) % side);
    let jobs_each = blocks.outputs().div_ceil(side);
    let (first_job, end_job) = team_jobs(blocks.count * jobs_each, team);
    for job in first_job..end_job {
        let block = job / jobs_each;
        let output = job % jobs_each * side + own_output;
        let line = min(output, blocks.outputs() - 1) * select(is_last, 1, blocks.padded_columns);
        let pitch = select(is_last, blocks.padded_columns, 1);
        let origin = blocks.in_stack(block) + line;
        let mut sum = sum_of_line::<F>(stack, origin, pitch, own_input, blocks.inputs(), side);
        if comptime!(!team.solo()) {
            let mut shared = Shared::<[f32]>::new_slice(team.units);
            shared[own_input * side + own_output] = sum;
            sync_cube();
            sum = 0.0;
            #[unroll]
            for input in 0..side {
                sum += shared[comptime!(input * side) + own_output];
            }
        }
        if own_input == 0 && output < blocks.outputs() {
            sums[block * blocks.outputs() + output] = sum;
            if factors[blocks.owners.factors(words, block) + factor::STEP] != 0 {
                let keep = blocks.owners.coefficient(factors, words, block, k::VARIANCE_KEEP);
                let take = blocks.owners.coefficient(factors, words, block, k::VARIANCE_TAKE);
                let index = blocks.in_state(words, block) + output;
                variances[index] = keep * variances[index] + take * (sum / blocks.inputs() as f32);
            }
        }
    }
}

/// Writes `norm(X) / norm(Y)` of each block to `scales`.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn rescale_blocks(
    scales: &mut [f32],
    variances: &[f32],
    sums: &[f32],
    words: &[u32],
    blocks: &Blocks,
    #[comptime] team: Team,
) {
    let outputs = blocks.outputs();
    let (first_block, end_block) = team_jobs(blocks.count, team);
    for block in first_block..end_block {
        let first_variance = blocks.in_state(words, block);
        let mut total = Squares::zeroed();
        for first in range_stepped(member(team), outputs, comptime!(RUN * team.units)) {
            let mut before = 0.0f32;
            let mut after = 0.0f32;
            let end = min(first + comptime!(RUN * team.units), outputs);
            for output in range_stepped(first, end, comptime!(team.units)) {
                let sum = sums[block * outputs + output];
                let weight = weight_of(variances[first_variance + output]);
                before += sum;
                after += sum * weight * weight;
            }
            // Neither sum can leave the range of f32, so one team sum adds up both, in two lanes.
            total.insert(0usize, total.extract(0usize) + before);
            total.insert(1usize, total.extract(1usize) + after);
        }
        let total = team_sum(total, team);
        if member(team) == 0 {
            scales[block] = total.extract(0usize).sqrt() / max(total.extract(1usize).sqrt(), EPS);
        }
    }
}
