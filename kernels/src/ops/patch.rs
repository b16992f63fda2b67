//! Replaces some numbers of an 8-bit array, and codes each block with its nearest numbers.
//!
//! [`patch()`] gives what the host gives when it codes a whole array. [`patch_beside()`] is for first
//! moments, which a step keeps on the coarse grid beside a spike in their second moments. Speed
//! matters little here, so a unit takes one number at a time.

use cubecl::prelude::*;

use crate::number::blocks::{
    Code, LAST_BINADE, bottom, coarse, coarse_header, fine_header, grid_of, is_fine,
    least_that_counts, needs_coarse_grid, top_code,
};
use crate::number::format::{INFINITE, MAGNITUDE, SIGN};
use crate::tile::state::{codes_index, headers_index};
use crate::tile::walk::{
    NARROW_BURST, NARROW_LANES, NARROW_ROWS, NARROW_UNITS, TILE, Team, member, team_jobs,
};

/// The numbers in a block.
const BLOCK: usize = NARROW_ROWS * NARROW_LANES;
/// The bits of 2^64, from which on a number's square overflows.
const SQUARE_OVERFLOWS: u32 = (127 + 64) << 23;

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
    let mut smallest = u32::MAX.runtime();
    let mut smallest_that_counts = u32::MAX.runtime();
    let mut any = 0u32;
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

/// Where one block lies in an 8-bit array.
#[derive(CubeType)]
struct BlockPlace {
    /// The position of the block's first number.
    first: usize,
    /// The block's first word of codes.
    codes: usize,
    /// The word with the block's header, and the header's first bit in that word.
    headers: usize,
    shift: u32,
}

/// The block of `unit` in the burst at position `burst`, of the array that begins at word `origin`.
#[cube]
fn block_place(origin: usize, burst: usize, unit: usize) -> BlockPlace {
    BlockPlace {
        first: burst + unit * NARROW_LANES,
        codes: origin + codes_index(burst) + unit * NARROW_LANES,
        headers: origin + headers_index(burst / TILE, unit),
        shift: (burst % TILE / NARROW_BURST) as u32 * 8,
    }
}

/// The bits of number `index` of a block, from the block's header and the number's word of codes.
#[cube]
fn decoded(word: u32, header: u32, index: usize, #[comptime] code: Code) -> u32 {
    let byte = word >> (index / NARROW_LANES * 8) as u32 & 0xff;
    let height = byte & comptime!(top_code(code));
    let mut bits = bottom(header) + (height << grid_of(header, comptime!(coarse(code))));
    if comptime!(code == Code::Signed) {
        bits = select(height == 0, 0u32, bits) | (byte - height) << 24;
    }
    bits
}

/// Fills `block` with the bits of a block's numbers, with the new `values` in their places.
#[cube]
fn read_patched(
    array: &mut [u32],
    values: &[f32],
    at: &Place,
    own: &BlockPlace,
    block: &mut Array<u32>,
    #[comptime] code: Code,
) {
    let header = array[own.headers] >> own.shift & 0xff;
    for index in 0..BLOCK {
        let mut bits = decoded(array[own.codes + index % NARROW_LANES], header, index, code);
        let place = position(own.first, index);
        if place >= at.start && place < at.end {
            bits = u32::reinterpret(values[place - at.start]);
        }
        block[index] = select(place < at.len, bits, 0u32);
    }
}

/// The bits of the largest magnitude in a block.
#[cube]
fn largest_in(block: &Array<u32>) -> u32 {
    let mut largest = 0u32;
    for index in 0..BLOCK {
        largest = max(largest, block[index] & MAGNITUDE);
    }
    largest
}

/// Stores the numbers under `header` that are nearest to those of `block`.
#[cube]
fn write_block(
    array: &mut [u32],
    own: &BlockPlace,
    block: &Array<u32>,
    header: u32,
    #[comptime] code: Code,
) {
    let signed = comptime!(code == Code::Signed);
    let grid = grid_of(header, comptime!(coarse(code)));
    // A square is 0 only if its whole block is.
    let least = select(largest_in(block) == 0, 0u32, comptime!(u32::from(!signed)));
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
        array[own.codes + lane] = word;
    }
    let old = array[own.headers] >> own.shift & 0xff;
    array[own.headers] ^= (old ^ header) << own.shift;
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
            let own = block_place(at.origin, burst, unit);
            let mut block = Array::<u32>::new(BLOCK);
            read_patched(array, values, at, &own, &mut block, code);
            let header = header_of(&block, largest_in(&block), own.first, at.len, code);
            write_block(array, &own, &block, header, code);
        }
    }
}

/// How many first moments of a block are not zero, and lie below the window of `header`.
#[cube]
fn lost_under(header: u32, block: &Array<u32>) -> u32 {
    let mut lost = 0u32;
    for index in 0..BLOCK {
        let magnitude = block[index] & MAGNITUDE;
        lost += select(magnitude != 0 && !holds(header, magnitude, Code::Signed), 1u32, 0u32);
    }
    lost
}

/// Whether a block of first moments shows a spike by itself: a quarter of those that are not zero
/// lie below the window of `header`. A single moment that happens to be near zero does not count.
#[cube]
fn shows_spike(header: u32, block: &Array<u32>) -> bool {
    let mut nonzero = 0u32;
    for index in 0..BLOCK {
        nonzero += select(block[index] & MAGNITUDE != 0, 1u32, 0u32);
    }
    4 * lost_under(header, block) >= nonzero
}

#[cube]
fn coarse_signed_header(block: &Array<u32>) -> u32 {
    coarse_header(
        largest_in(block),
        comptime!(top_code(Code::Signed)),
        comptime!(coarse(Code::Signed)),
    )
}

/// [`patch()`] for first moments, whose second moments begin at word `squares_origin` of `squares`.
///
/// A block that the fine grid cannot hold takes the coarse grid if its second moments have. If
/// `has_others` is not 0, the rule has more second moments, so the first moments can ask for that grid too.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn patch_beside(
    array: &mut [u32],
    squares: &[u32],
    values: &[f32],
    at: &Place,
    squares_origin: usize,
    has_others: u32,
    tiles: usize,
    #[comptime] team: Team,
) {
    let (first, end) = team_jobs(tiles, team);
    for burst in range_stepped(first * TILE, min(end * TILE, at.len), NARROW_BURST) {
        for unit in range_stepped(member(team), NARROW_UNITS, team.units) {
            let own = block_place(at.origin, burst, unit);
            let mut block = Array::<u32>::new(BLOCK);
            read_patched(array, values, at, &own, &mut block, Code::Signed);
            let mut header = header_of(&block, largest_in(&block), own.first, at.len, Code::Signed);

            let beside = block_place(squares_origin, burst, unit);
            let second_header = squares[beside.headers] >> beside.shift & 0xff;
            let has_spike =
                !is_fine(second_header) || (has_others != 0 && shows_spike(header, &block));
            if has_spike && lost_under(header, &block) > 0 {
                if lost_under(coarse_signed_header(&block), &block) > 0 {
                    // As in a step, a first moment beside an infinite second moment, which can never
                    // move its weight again, gives up the window to its neighbours.
                    for index in 0..BLOCK {
                        let word = squares[beside.codes + index % NARROW_LANES];
                        let second = decoded(word, second_header, index, Code::Square);
                        let overflows =
                            has_others != 0 && block[index] & MAGNITUDE >= SQUARE_OVERFLOWS;
                        block[index] = select(second == INFINITE || overflows, 0u32, block[index]);
                    }
                }
                header = coarse_signed_header(&block);
            }
            write_block(array, &own, &block, header, Code::Signed);
        }
    }
}
