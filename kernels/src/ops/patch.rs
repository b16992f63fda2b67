//! Replaces some numbers of an 8-bit array, and codes each block with its nearest numbers.
//!
//! The result is what the host gives when it codes a whole array. Speed does not matter here, so a unit takes one number
//! at a time.

use cubecl::prelude::*;

use crate::number::blocks::{
    Code, LAST_BINADE, bottom, coarse, coarse_header, fine_header, grid_of, least_that_counts,
    needs_coarse_grid, top_code,
};
use crate::number::format::{MAGNITUDE, SIGN};
use crate::tile::state::{codes_index, headers_index};
use crate::tile::walk::{
    NARROW_BURST, NARROW_LANES, NARROW_ROWS, NARROW_UNITS, TILE, Team, member, team_jobs,
};

/// The numbers in a block.
const BLOCK: usize = NARROW_ROWS * NARROW_LANES;

#[derive(CubeType, CubeLaunch)]
pub struct Place {
    /// The array's first word in its allocation.
    pub origin: usize,
    /// The numbers in the array.
    pub len: usize,
    /// The numbers that are replaced.
    pub start: usize,
    pub end: usize,
}

/// Where number `index` of a block lies in the array, if the block's first number lies at `first`.
#[cube]
fn position(first: usize, index: usize) -> usize {
    first + index / NARROW_LANES * (NARROW_UNITS * NARROW_LANES) + index % NARROW_LANES
}

#[cube]
fn holds(header: u32, smallest: u32, #[comptime] code: Code) -> bool {
    smallest >= bottom(header) + (1u32 << grid_of(header, comptime!(coarse(code))))
}

/// The header under which a block keeps its numbers best.
#[cube]
fn header_of(
    block: &Array<u32>,
    largest: u32,
    first: usize,
    len: usize,
    #[comptime] code: Code,
) -> u32 {
    let (mut smallest, mut smallest_that_counts, mut any) =
        (u32::MAX.runtime(), u32::MAX.runtime(), 0u32);
    for index in 0..BLOCK {
        let magnitude = block[index] & MAGNITUDE;
        any |= magnitude;
        if position(first, index) < len {
            // A signed code can hold a zero beside other numbers.
            if magnitude >= comptime!(u32::from(code == Code::Signed)) {
                smallest = min(smallest, magnitude);
            }
            if magnitude >= least_that_counts(largest) {
                smallest_that_counts = min(smallest_that_counts, magnitude);
            }
        }
    }
    let fine = fine_header(largest, comptime!(top_code(code)));
    let wide = coarse_header(largest, comptime!(top_code(code)), comptime!(coarse(code)));
    let mut is_wide =
        holds(wide, smallest, code) && any & comptime!((1u32 << coarse(code)) - 1) == 0;
    if comptime!(code == Code::Square) {
        is_wide = is_wide || needs_coarse_grid(smallest_that_counts, largest);
    }
    select(is_wide && !holds(fine, smallest, code), wide, fine)
}

/// Codes the block of `unit` in the burst that begins at position `burst`.
#[cube]
fn patch_block(
    array: &mut [u32],
    values: &[f32],
    at: &Place,
    burst: usize,
    unit: usize,
    #[comptime] code: Code,
) {
    let (signed, first) = (comptime!(code == Code::Signed), burst + unit * NARROW_LANES);
    let codes = at.origin + codes_index(burst) + unit * NARROW_LANES;
    let headers = at.origin + headers_index(burst / TILE, unit);
    let shift = (burst % TILE / NARROW_BURST) as u32 * 8;

    let old = array[headers] >> shift & 0xff;
    let (mut block, mut largest) = (Array::<u32>::new(BLOCK), 0u32);
    for index in 0..BLOCK {
        let byte = array[codes + index % NARROW_LANES] >> (index / NARROW_LANES * 8) as u32 & 0xff;
        let height = byte & comptime!(top_code(code));
        let mut bits = bottom(old) + (height << grid_of(old, comptime!(coarse(code))));
        if comptime!(signed) {
            bits = select(height == 0, 0u32, bits) | (byte - height) << 24;
        }
        let place = position(first, index);
        if place >= at.start && place < at.end {
            bits = u32::reinterpret(values[place - at.start]);
        }
        block[index] = select(place < at.len, bits, 0u32);
        largest = max(largest, block[index] & MAGNITUDE);
    }

    let header = header_of(&block, largest, first, at.len, code);
    let grid = grid_of(header, comptime!(coarse(code)));
    // A square is 0 only if its whole block is.
    let least = select(largest == 0, 0u32, comptime!(u32::from(!signed)));
    for lane in 0..NARROW_LANES {
        let mut word = 0u32;
        for row in 0..NARROW_ROWS {
            let bits = block[row * NARROW_LANES + lane];
            let magnitude = bits & MAGNITUDE;
            let nudged = magnitude + select(magnitude < LAST_BINADE, 1u32 << (grid - 1), 0u32);
            let height = (max(nudged, bottom(header)) - bottom(header)) >> grid;
            let sign = bits & comptime!(if signed { SIGN } else { 0 });
            word |= (max(height, least) | sign >> 24) << (row * 8) as u32;
        }
        array[codes + lane] = word;
    }
    array[headers] ^= (old ^ header) << shift;
}

#[cube(launch_unchecked, address_type = "dynamic")]
pub fn patch(
    array: &mut [u32],
    values: &[f32],
    at: &Place,
    tiles: usize,
    #[comptime] code: Code,
    #[comptime] team: Team,
) {
    let (first, end) = team_jobs(tiles, team);
    for burst in range_stepped(first * TILE, min(end * TILE, at.len), NARROW_BURST) {
        for unit in range_stepped(member(team), NARROW_UNITS, team.units) {
            patch_block(array, values, at, burst, unit, code);
        }
    }
}
