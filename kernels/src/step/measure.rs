//! The first phase of a step: the sum of squares of each tile of the gradients. An element moves its own size.

use cubecl::prelude::*;

use crate::number::format::Format;
use crate::reduce::squares::Squares;
use crate::reduce::sum::{sum_of, team_sum};
use crate::reduce::tile_squares::tile_squares;
use crate::tile::table::{Records, Segment, Tiles};
use crate::tile::walk::{Team, WIDE_LANES, member, team_jobs};
use crate::tile::words::Words;

/// Writes the partial sum of each tile of a table's gradients, at the index that the tile has in the table.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn measure_many<N: Size>(
    partials: &mut [Squares],
    grads: &Words,
    words: &[u32],
    tiles: &Tiles,
    #[comptime] format: Format,
    #[comptime] team: Team,
) {
    let (first, end) = team_jobs(tiles.count, team);
    for job in first..end {
        let segment = Segment::of_tile(words, tiles, job);
        let grads = grads.for_slot(segment.grad.slot, words);
        let at = &segment.grad;
        let span = &segment.span;
        let own = if comptime!(team.goes_wide()) {
            tile_squares::<Const<WIDE_LANES>>(&grads, at, span, segment.tile, format, team).fold()
        } else {
            tile_squares::<N>(&grads, at, span, segment.tile, format, team).fold()
        };
        let sum = team_sum(own, team);
        if member(team) == 0 {
            partials[tiles.first + job] = sum;
        }
    }
}

/// Adds up the partial sums of each segment, for a report.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn sum_segments(
    sums: &mut [Squares],
    partials: &[Squares],
    words: &[u32],
    records: &Records,
    #[comptime] team: Team,
) {
    let (first, end) = team_jobs(records.count, team);
    for segment in first..end {
        let (first_tile, end_tile) = records.tiles(words, segment);
        let sum = sum_of(partials, first_tile, end_tile, team);
        if member(team) == 0 {
            sums[segment] = sum;
        }
    }
}
