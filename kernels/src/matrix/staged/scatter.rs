//! From the stack back to the stage: each block times the ratio that its shape gives the rate.

use cubecl::prelude::*;

use crate::matrix::staged::blocks::Blocks;
use crate::matrix::staged::gather::BURST;
use crate::matrix::staged::normuon::weight_of;
use crate::rules::surveyed::muon::{from_work, k};
use crate::tile::walk::{TILE, Team, member, team_jobs};
use crate::tile::words::Words;

/// Copies each block to the stage. A job is a tile of a block.
///
/// For NorMuon, `normuon` binds the outputs' variances, and then what
/// [`rescale_blocks()`](crate::matrix::staged::normuon::rescale_blocks()) wrote. Otherwise it binds nothing.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn scatter_blocks<F: Float>(
    stage: &mut [f32],
    stack: &[F],
    normuon: &Words,
    factors: &[u32],
    words: &[u32],
    blocks: &Blocks,
    #[comptime] team: Team,
) {
    let arrays = normuon.count();
    let len = blocks.rows * blocks.columns;
    let tiles = len.div_ceil(TILE);
    let (first_job, end_job) = team_jobs(blocks.count * tiles, team);
    for job in first_job..end_job {
        let block = job / tiles;
        let from = blocks.in_stack(block);
        let to = blocks.in_stage(block);
        let first_variance = blocks.in_state(words, block);
        let choice = blocks.owners.coefficient(factors, words, block, k::RATIO);
        let mut scale = from_work(choice, blocks.outputs() as f32, blocks.inputs() as f32);
        if comptime!(arrays != 0) {
            scale *= f32::reinterpret(normuon.word(1, block));
        }
        let start = job % tiles * TILE;
        let end = min(start + TILE, len);
        for first in range_stepped(start + member(team), end, comptime!(BURST * team.units)) {
            let mut values = Sequence::<f32>::new();
            let mut places = Sequence::<usize>::new();
            #[unroll]
            for lane in 0..BURST {
                let index = min(first + comptime!(lane * team.units), end - 1);
                let row = index / blocks.columns;
                let column = index % blocks.columns;
                let mut value = f32::cast_from(stack[from + row * blocks.padded_columns + column]);
                if comptime!(arrays != 0) {
                    let output = select(blocks.outputs_last != 0, column, row);
                    value *= weight_of(f32::reinterpret(normuon.word(0, first_variance + output)));
                }
                values.push(scale * value);
                places.push(to + row * blocks.matrix_columns + column);
            }
            #[unroll]
            for lane in 0..BURST {
                if first + comptime!(lane * team.units) < end {
                    stage[places[lane]] = values[lane];
                }
            }
        }
    }
}
