//! The sum of squares, `x[0]^2 + x[1]^2 + ...`. An element moves its own size.
//!
//! A first launch writes one partial sum for each team. A second adds them up.

use cubecl::prelude::*;

use crate::format::Format;
use crate::memory::{Place, load};
use crate::reduce::{sum_of, team_sum};
use crate::rows::Rows;
use crate::words::Words;

use crate::squares::{self, Lanes, Squares};
use crate::table::{Segment, Tiles};
use crate::walk::{Burst, Span, TILE, Team, member, share};

/// This unit's share of the squares in tile number `tile` of a segment.
#[cube]
fn tile_squares<N: Size>(
    words: &Words,
    at: &Place,
    span: &Span,
    tile: usize,
    #[comptime] format: Format,
    #[comptime] team: Team,
) -> Lanes<N> {
    // One stream of loads needs 64 bytes in flight for each unit to fill the memory bus.
    let burst = comptime!(Burst::new(team, if format == Format::F32 { 4 } else { 8 }));
    let (lanes, single) = (N::value(), comptime!(Burst::new(team, 1)));
    let width = comptime!(burst.positions(lanes));
    let mut sum = Lanes::<N>::zero();
    for first in range_stepped(tile * TILE, span.tile_end(tile), width) {
        let mut of_rows = Lanes::<N>::zero();
        if span.is_whole(first, width) {
            let rows = Rows::new(span, first, member(team), burst, true);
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
                let row = Rows::new(span, start, member(team), single, false);
                of_rows.push(load::<N>(words, at, &row, format).row(0usize));
            }
        }
        sum.merge(&of_rows);
    }
    sum
}

/// How one array is cut into blocks, and each block into the chunks that teams take.
#[derive(CubeType, CubeLaunch)]
pub struct Blocks {
    /// The index of the array's first element.
    pub offset: usize,
    pub len: usize,
    pub block_len: usize,
    pub chunks_in_block: usize,
    pub tiles_in_chunk: usize,
}

/// Writes the partial sum of each chunk of one array.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn measure_one<N: Size>(
    partials: &mut [Squares],
    x: &Words,
    blocks: &Blocks,
    chunks: usize,
    #[comptime] format: Format,
    #[comptime] team: Team,
) {
    let (first, end) = share(chunks, team);
    for chunk in first..end {
        let skipped = min(chunk / blocks.chunks_in_block * blocks.block_len, blocks.len);
        let start = (blocks.offset + skipped) % N::value();
        let span =
            Span { start, end: start + min(blocks.block_len, blocks.len - skipped), aligned: 1 };
        let at = Place { slot: 0, origin: blocks.offset + skipped - start };
        let first_tile = chunk % blocks.chunks_in_block * blocks.tiles_in_chunk;
        let mut own = Lanes::<N>::zero();
        for tile in first_tile..first_tile + blocks.tiles_in_chunk {
            own.merge(&tile_squares::<N>(x, &at, &span, tile, format, team));
        }
        let sum = team_sum(own.fold(), team);
        if member(team) == 0 {
            partials[chunk] = sum;
        }
    }
}

/// Writes the partial sum of each tile of a table's gradients, at the index of the tile's word.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn measure_many<N: Size>(
    partials: &mut [Squares],
    grads: &Words,
    words: &[u32],
    tiles: &Tiles,
    #[comptime] format: Format,
    #[comptime] team: Team,
) {
    let (first, end) = share(tiles.count, team);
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

/// What [`finish()`] writes for a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Output {
    /// The plain sum of squares.
    Total,
    /// Its square root.
    Norm,
    /// The four lanes of its [`Squares`].
    Lanes,
}

/// Adds up each block's `chunks_in_block` partial sums, and writes the results from `offset` on.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn finish(
    out: &mut [f32],
    partials: &[Squares],
    offset: usize,
    chunks_in_block: usize,
    blocks: usize,
    #[comptime] output: Output,
    #[comptime] team: Team,
) {
    let (first, end) = share(blocks, team);
    for block in first..end {
        let start = block * chunks_in_block;
        let sum = sum_of(partials, start, start + chunks_in_block, team);
        if member(team) == 0 {
            if comptime!(output == Output::Total) {
                out[offset + block] = squares::total(sum);
            } else if comptime!(output == Output::Norm) {
                out[offset + block] = squares::norm(sum, 1.0);
            } else {
                #[unroll]
                for lane in 0..4usize {
                    out[offset + block * 4 + lane] = sum.extract(lane);
                }
            }
        }
    }
}
