//! The sum of squares, `x[0]^2 + x[1]^2 + ...`. An element moves 4 bytes.
//!
//! A first launch writes one partial sum for each team. A second adds them up.

use cubecl::prelude::*;

use crate::codec::Codec;
use crate::memory::{Place, Row};
use crate::reduce::{sum_of, team_sum};
use crate::slots::Slots;
use crate::squares::{self, Lanes, Squares};
use crate::table::{Segment, Tiles};
use crate::walk::{Span, TILE, Team, member, share};

/// Rows that a unit has in flight. One stream of loads needs several to fill the memory bus.
pub const ROWS: usize = 4;

/// This unit's share of the squares in tile number `tile` of a segment.
#[cube]
fn tile_squares<C: Codec, N: Size>(
    slots: &Slots<C::Word>,
    at: &Place,
    span: &Span,
    tile: usize,
    #[comptime] team: Team,
) -> Lanes<N> {
    let lanes = N::value();
    let width = comptime!(team.units * lanes);
    let mut sum = Lanes::<N>::zero();
    for first in range_stepped(tile * TILE, span.tile_end(tile), width * ROWS) {
        let mut of_rows = Lanes::<N>::zero();
        if span.is_whole(first, width * ROWS) {
            let mut rows = Sequence::<Vector<f32, N>>::new();
            #[unroll]
            for row in 0..ROWS {
                let row = Row::new(span, first + row * width, team, true);
                rows.push(C::load::<N>(slots, at, &row));
            }
            of_rows.push_all(&rows);
        } else {
            for start in range_stepped(first, min(first + width * ROWS, span.end), width) {
                of_rows.push(C::load::<N>(slots, at, &Row::new(span, start, team, false)));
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
pub fn measure_one<C: Codec, N: Size>(
    partials: &mut [Squares],
    x: &Slots<C::Word>,
    blocks: &Blocks,
    chunks: usize,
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
            own.merge(&tile_squares::<C, N>(x, &at, &span, tile, team));
        }
        let sum = team_sum(own.fold(), team);
        if member(team) == 0 {
            partials[chunk] = sum;
        }
    }
}

/// Writes the partial sum of each tile of a table's gradients, at the index of the tile's word.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn measure_many<C: Codec, N: Size>(
    partials: &mut [Squares],
    grads: &Slots<C::Word>,
    words: &[u32],
    tiles: &Tiles,
    #[comptime] team: Team,
) {
    let (first, end) = share(tiles.count, team);
    for job in first..end {
        let segment = Segment::of_tile(words, tiles, job);
        let own = tile_squares::<C, N>(grads, &segment.grad, &segment.span, segment.tile, team);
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
