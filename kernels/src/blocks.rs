//! State in 8 bits an element: tiny floats that share a window of exponents with their block.
//!
//! A code is the exponent and the first three fraction bits of an f32, counted up from the bottom of the
//! window, which is the block's header byte. The codes lie on one grid whatever the window, so coding twice
//! changes nothing. [`Code`] says what becomes of a number below the window.
//!
//! A block is the 16 elements that one unit holds of a burst, so no unit waits for another. Each tile of
//! an array has a word of headers for each unit, and then four words of codes for each unit and burst.
//! Byte `r` of a block's word `l` is the code of lane `l` in row `r`.

use cubecl::prelude::*;

use crate::format::{MAGNITUDE, SIGN, bits_of, float_of};
use crate::rows::Rows;
use crate::walk::{NARROW_BURST, NARROW_ROWS, NARROW_UNITS, TILE};
use crate::words::{Words, load_vector, store_vector};

/// How a state array is held in 8 bits. Either code has eight numbers in each binade.
///
/// A square has twice the binades, and they err in opposite ways at their ends, so that an update which
/// divides the one by the root of the other can only shrink there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Code {
    /// For a first moment. A number some 2^16 times smaller than the largest in its block becomes 0.
    Signed,
    /// For a second moment, which is never negative. It is never less than some 2^-32 of the largest in its
    /// block, so it is 0 only if they all are.
    Square,
}

/// The largest code, without its sign.
pub fn top_code(code: Code) -> u32 {
    if code == Code::Signed { 127 } else { 255 }
}

/// The bits of an f32 that lie below those of a code.
pub const DROPPED: u32 = 20;
/// The difference between the bits of neighbouring codes.
pub const STEP: u32 = 1 << DROPPED;
/// Words in a whole tile.
pub const TILE_WORDS: usize = NARROW_UNITS + TILE / 4;

/// The header of a block with this largest magnitude, as bits: the exponent of code 0.
///
/// The host calls this too, as it does the other functions here that take only scalars.
#[cube]
pub fn header(largest: u32, top_code: u32) -> u32 {
    let ceiling = ((largest + (STEP - 1)) >> DROPPED) + 7;
    (select(ceiling > top_code, ceiling, top_code) - top_code) >> 3
}

/// The bits of the f32 at code 0. A signed code has zero there instead.
#[cube]
pub fn bottom(header: u32) -> u32 {
    header << 23
}

/// Row number `row` of a block.
#[cube]
pub fn decode<N: Size>(
    codes: Vector<u32, N>,
    header: u32,
    #[comptime] row: usize,
    #[comptime] code: Code,
) -> Vector<f32, N> {
    let height = (codes >> Vector::new(comptime!(8 * row as u32))
        & Vector::new(comptime!(top_code(code))))
        << Vector::new(DROPPED);
    let mut bits = height + Vector::new(bottom(header));
    if comptime!(code == Code::Signed) {
        // A height of 0 is its own negative, and that of any other is above every magnitude.
        bits = min(bits, Vector::zeroed() - height);
        bits |= codes << Vector::new(comptime!(24 - 8 * row as u32)) & Vector::new(SIGN);
    }
    float_of(bits)
}

/// The codes and the header of a block, rounded stochastically with a vector of `noise` for each row.
#[cube]
pub fn encode<N: Size>(
    rows: &Sequence<Vector<f32, N>>,
    noise: &Sequence<Vector<u32, N>>,
    #[comptime] code: Code,
) -> (Vector<u32, N>, u32) {
    let signed = comptime!(code == Code::Signed);
    let keep = Vector::<u32, N>::new(comptime!(if signed { MAGNITUDE } else { u32::MAX }));
    let mut magnitudes = Vector::<u32, N>::zeroed();
    #[unroll]
    for row in 0..NARROW_ROWS {
        magnitudes = max(magnitudes, bits_of(rows[row]) & keep);
    }
    let mut largest = 0u32;
    #[unroll]
    for lane in 0..N::value() {
        largest = max(largest, magnitudes.extract(lane));
    }
    let header = header(min(largest, MAGNITUDE), comptime!(top_code(code)));
    let least =
        if comptime!(signed) { 0i32.runtime() } else { select(largest == 0, 0i32, STEP as i32) };

    let mut codes = Vector::<u32, N>::zeroed();
    #[unroll]
    for turn in 0..NARROW_ROWS {
        let row = comptime!(NARROW_ROWS - 1 - turn);
        let nudged = (bits_of(rows[row]) & keep) + (noise[row] >> Vector::new(32 - DROPPED));
        let height = Vector::<i32, N>::reinterpret(nudged - Vector::new(bottom(header)));
        let mut byte =
            Vector::<u32, N>::reinterpret(max(height, Vector::new(least))) << Vector::new(4);
        if comptime!(signed) {
            byte |= bits_of(rows[row]) & Vector::new(SIGN);
        }
        codes = codes << Vector::new(8) | byte >> Vector::new(24);
    }
    (codes, header)
}

/// The index of the word with a unit's headers in tile number `tile`. Byte `b` is that of burst `b`.
#[cube]
pub fn headers_index(tile: usize, unit: usize) -> usize {
    tile * TILE_WORDS + unit
}

/// The index of the first word of codes of the burst that begins at position `first`.
#[cube]
pub fn codes_index(first: usize) -> usize {
    first / TILE * TILE_WORDS + NARROW_UNITS + first % TILE / NARROW_BURST * (NARROW_BURST / 4)
}

#[cube]
pub fn load_codes<N: Size>(
    words: &Words,
    slot: usize,
    origin: usize,
    rows: &Rows,
) -> Vector<u32, N> {
    let index = (origin + codes_index(rows.first)) / 4 + rows.unit;
    load_vector::<N>(words, slot, index, comptime!(rows.burst.team))
}

#[cube]
pub fn store_codes<N: Size>(
    words: &mut Words,
    slot: usize,
    origin: usize,
    rows: &Rows,
    codes: Vector<u32, N>,
) {
    let index = (origin + codes_index(rows.first)) / 4 + rows.unit;
    store_vector::<N>(words, slot, index, codes, comptime!(rows.burst.team));
}
