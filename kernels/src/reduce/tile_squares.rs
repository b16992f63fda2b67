//! The squares of one tile. An element moves its own size.

use cubecl::prelude::*;

use crate::number::format::Format;
use crate::reduce::squares::Lanes;
use crate::tile::memory::{Origin, load};
use crate::tile::rows::UnitRows;
use crate::tile::walk::{Burst, Span, TILE, Team, member};
use crate::tile::words::Words;

/// The squares of this unit's elements in tile number `tile` of a segment.
#[cube]
pub fn tile_squares<N: Size>(
    words: &Words,
    at: &Origin,
    span: &Span,
    tile: usize,
    #[comptime] format: Format,
    #[comptime] team: Team,
) -> Lanes<N> {
    // One stream of loads needs 64 bytes in flight for each unit to fill the memory bus.
    let burst = comptime!(Burst::new(team, if format == Format::F32 { 4 } else { 8 }));
    let lanes = N::value();
    let single = comptime!(Burst::new(team, 1));
    let width = comptime!(burst.positions(lanes));
    let mut sum = Lanes::<N>::zero();
    for first in range_stepped(tile * TILE, span.tile_end(tile), width) {
        let mut of_rows = Lanes::<N>::zero();
        if span.is_whole(first, width) {
            let rows = UnitRows::new(span, first, member(team), burst, true);
            let loaded = load::<N>(words, at, &rows, format);
            let mut values = Sequence::<Vector<f32, N>>::new();
            #[unroll]
            for row in 0..burst.rows {
                values.push(loaded.row(row));
            }
            of_rows.push_all(&values);
        } else {
            let end = min(first + width, span.end);
            for start in range_stepped(first, end, comptime!(single.positions(lanes))) {
                let row = UnitRows::new(span, start, member(team), single, false);
                of_rows.push(load::<N>(words, at, &row, format).row(0usize));
            }
        }
        sum.merge(&of_rows);
    }
    sum
}
