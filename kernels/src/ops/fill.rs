//! `x = value`. An element moves its own size.

use cubecl::prelude::*;

use crate::number::format::Format;
use crate::tile::memory::{Origin, store};
use crate::tile::rows::UnitRows;
use crate::tile::walk::{Burst, Span, TILE, Team, member, team_jobs};
use crate::tile::words::Words;

/// `bits` is the value as [`store()`] takes it.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn fill<N: Size>(
    out: &mut Words,
    at: &Origin,
    span: &Span,
    bits: u32,
    tiles: usize,
    #[comptime] format: Format,
    #[comptime] team: Team,
) {
    let lanes = N::value();
    let burst = comptime!(Burst::new(team, 1));
    let width = comptime!(burst.positions(lanes));
    let mut row = Sequence::<Vector<u32, N>>::new();
    row.push(Vector::new(bits));
    let (first_tile, end) = team_jobs(tiles, team);
    for tile in first_tile..end {
        for first in range_stepped(tile * TILE, span.tile_end(tile), width) {
            if span.is_whole(first, width) {
                store(
                    out,
                    at,
                    &UnitRows::new(span, first, member(team), burst, true),
                    &row,
                    format,
                );
            } else {
                store(
                    out,
                    at,
                    &UnitRows::new(span, first, member(team), burst, false),
                    &row,
                    format,
                );
            }
        }
    }
}

/// Zeroes the first `count` words of `out`, without reading it.
#[cube(launch_unchecked)]
pub fn touch(out: &mut [u32], count: usize) {
    for word in 0..count {
        out[word] = 0;
    }
}

/// Does nothing, so a launch only tells CubeCL of the allocations that it binds.
#[cube(launch_unchecked)]
pub fn mention(_allocations: &Words) {}

/// Copies `count` words, on a grid of any size.
#[cube(launch_unchecked)]
pub fn copy_words(to: &mut [u32], from: &[u32], count: usize) {
    for word in range_stepped(ABSOLUTE_POS, count, (CUBE_COUNT_X * CUBE_DIM_X) as usize) {
        to[word] = from[word];
    }
}

/// Replaces the bits of word number `index` that `mask` has. It does nothing with a `count` of 0.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn replace_bits(words: &mut [u32], index: usize, mask: u32, bits: u32, count: usize) {
    if count > 0 {
        words[index] = words[index] & !mask | bits & mask;
    }
}
