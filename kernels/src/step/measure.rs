//! The first phase of a step: the sum of squares of each tile of the gradients. An element moves its own size.

use cubecl::prelude::*;

use crate::number::format::Format;
use crate::reduce::squares::Squares;
use crate::reduce::sum::team_sum;
use crate::reduce::tile_squares::tile_squares;
use crate::tile::table::{Segment, Tiles};
use crate::tile::walk::{Team, member, team_jobs};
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
        let own =
            tile_squares::<N>(grads, &segment.grad, &segment.span, segment.tile, format, team);
        let sum = team_sum(own.fold(), team);
        if member(team) == 0 {
            partials[tiles.first + job] = sum;
        }
    }
}
