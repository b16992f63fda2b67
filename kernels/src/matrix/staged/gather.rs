//! From the stage to the stack: `X = u / max(norm(u), eps)` for each block, padded with zeros.

use cubecl::prelude::*;

use crate::matrix::staged::blocks::Blocks;
use crate::reduce::squares::{self, Lanes, Squares};
use crate::reduce::sum::{sum_of, team_sum};
use crate::rules::surveyed::muon::{into_work, k};
use crate::tile::walk::{TILE, Team, member, team_jobs};

/// The loads that a unit has in flight.
pub(super) const BURST: usize = 4;

/// Writes the sum of squares of each tile of each block to `partials`.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn measure_blocks(
    partials: &mut [Squares],
    stage: &[f32],
    blocks: &Blocks,
    #[comptime] team: Team,
) {
    let len = blocks.rows * blocks.columns;
    let tiles = len.div_ceil(TILE);
    let (first_job, end_job) = team_jobs(blocks.count * tiles, team);
    for job in first_job..end_job {
        let origin = blocks.in_stage(job / tiles);
        let start = job % tiles * TILE;
        let end = min(start + TILE, len);
        let mut sum = Lanes::<Const<BURST>>::zero();
        for first in range_stepped(start + member(team), end, comptime!(BURST * team.units)) {
            let mut values = Vector::<f32, Const<BURST>>::zeroed();
            #[unroll]
            for lane in 0..BURST {
                let wanted = first + comptime!(lane * team.units);
                let index = min(wanted, end - 1);
                let row = index / blocks.columns;
                let value = stage[origin + row * blocks.matrix_columns + index % blocks.columns];
                values.insert(lane, select(wanted < end, value, 0.0f32));
            }
            sum.push(values);
        }
        let total = team_sum(sum.fold(), team);
        if member(team) == 0 {
            partials[job] = total;
        }
    }
}

/// Writes what each block is multiplied by to `scales`.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn scale_blocks(
    scales: &mut [f32],
    partials: &[Squares],
    factors: &[u32],
    words: &[u32],
    blocks: &Blocks,
    #[comptime] team: Team,
) {
    let tiles = (blocks.rows * blocks.columns).div_ceil(TILE);
    let (first, end) = team_jobs(blocks.count, team);
    for block in first..end {
        let total = sum_of(partials, block * tiles, (block + 1) * tiles, team);
        if member(team) == 0 {
            let eps = blocks.owners.coefficient(factors, words, block, k::EPS);
            scales[block] = into_work(squares::norm(total), eps);
        }
    }
}

/// Copies each block to the stack. A job is a tile of a padded block.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn gather_blocks<F: Float>(
    stack: &mut [F],
    stage: &[f32],
    scales: &[f32],
    blocks: &Blocks,
    #[comptime] team: Team,
) {
    let len = blocks.padded_rows * blocks.padded_columns;
    let tiles = len.div_ceil(TILE);
    let (first_job, end_job) = team_jobs(blocks.count * tiles, team);
    for job in first_job..end_job {
        let block = job / tiles;
        let from = blocks.in_stage(block);
        let to = blocks.in_stack(block);
        let scale = scales[block];
        let start = job % tiles * TILE;
        let end = min(start + TILE, len);
        for first in range_stepped(start + member(team), end, comptime!(BURST * team.units)) {
            let mut values = Sequence::<f32>::new();
            #[unroll]
            for lane in 0..BURST {
                let index = first + comptime!(lane * team.units);
                let row = index / blocks.padded_columns;
                let column = index % blocks.padded_columns;
                let is_inside = row < blocks.rows && column < blocks.columns;
                let value =
                    stage[from + select(is_inside, row * blocks.matrix_columns + column, 0)];
                values.push(select(is_inside, scale * value, 0.0f32));
            }
            #[unroll]
            for lane in 0..BURST {
                let index = first + comptime!(lane * team.units);
                if index < end {
                    stack[to + index] = F::cast_from(values[lane]);
                }
            }
        }
    }
}
