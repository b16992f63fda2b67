//! State in 8 bits an element: tiny floats that share a window of exponents with their block of 16.
//!
//! A block has a header byte, which places the window and chooses one of two grids:
//!
//! - On the *fine* grid, a code is the exponent and the first three fraction bits of an f32, counted up from
//!   the bottom of the window. [`Code`] says what becomes of a number below the window.
//! - On the *coarse* grid, a first moment keeps one fraction bit and a second moment none, so their windows
//!   span 63 powers of two and all of f32, respectively. A block takes this grid while one second moment dwarfs
//!   another. On the fine grid the smaller moment would be raised to the window, and its weight would stand still
//!   until the larger moment had decayed. On the coarse grid an element's moments share their noise, and so tend
//!   to round the same way. That keeps a rounding from raising `m / sqrt(v)` more than 1.5 times. A second moment's
//!   logarithm is right on average there: see `as_logarithm`.
//!
//! Neither grid moves with the window, so coding a block twice changes nothing. The functions that take only
//! scalars are called on the host too.

use cubecl::prelude::*;

use crate::number::format::{MAGNITUDE, SIGN, bits_of, float_of};
use crate::number::lanes::{LaneOrder, per_block, per_lane};
use crate::number::noise::draw;

/// How a state array is held in 8 bits. Elements share a range in blocks of 16. Either code has eight numbers in
/// each *binade*, which is the span between two neighbouring powers of two.
///
/// `Square` covers twice as many binades as `Signed`. Below its block's range, `Signed` rounds a number down and
/// `Square` rounds it up, so an update that divides a first moment by the root of a second can only shrink there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Code {
    /// For a first moment. A number some 2^15 times smaller than the largest in its block becomes 0.
    Signed,
    /// For a second moment, which is never negative. A number becomes 0 only if its whole block is 0. If a number
    /// is some 2^35 times smaller than the largest in its block, or is 0 beside a number of 2^10 or more, then that
    /// block trades precision for range in all the state arrays.
    Square,
}

/// The largest code, without its sign.
pub fn top_code(code: Code) -> u32 {
    if code == Code::Signed { 127 } else { 255 }
}

/// The bits of an f32 that lie below those of a code on the fine grid.
pub const FINE: u32 = 20;

/// The bits of an f32 that lie below those of a code on the coarse grid.
pub fn coarse(code: Code) -> u32 {
    if code == Code::Signed { 22 } else { 23 }
}

/// Headers from this value on select the coarse grid. No fine window reaches that high.
const FIRST_COARSE: u32 = 242;
/// The binades between the windows of two neighbouring coarse headers.
const COARSE_SPACING: u32 = 16;
/// A second moment this far below the fine window asks for the coarse grid: 4 binades, as bits. A zero that
/// was raised to the window falls a little below it at each step, and must not ask.
const SLACK: u32 = 4 << 23;
/// What a zero becomes on the coarse grid. Second moments up to this value count as zero.
const AS_ZERO: u32 = 1 << 23;
/// A *spike* is a second moment of 2^10 or more. Beside a spike, the bottom of the fine window would hold ordinary
/// gradients back.
const SPIKE: u32 = 1024f32.to_bits();
/// From this magnitude on, rounding up could reach infinity, so a number rounds down.
pub const LAST_BINADE: u32 = 0x7f00_0000;

/// The header of a block on the fine grid whose largest magnitude has the bits `largest`.
#[cube]
pub fn fine_header(largest: u32, top_code: u32) -> u32 {
    let ceiling = ((largest + ((1u32 << FINE) - 1)) >> FINE) + 7;
    (select(ceiling > top_code, ceiling, top_code) - top_code) >> 3
}

/// The header of a block on the coarse grid whose largest magnitude has the bits `largest`.
#[cube]
pub fn coarse_header(largest: u32, top_code: u32, coarse: u32) -> u32 {
    let ceiling =
        select(largest < LAST_BINADE, largest + ((1u32 << coarse) - 1), largest) >> coarse;
    let excess = (select(ceiling > top_code, ceiling, top_code) - top_code) << coarse;
    FIRST_COARSE + ((excess + ((COARSE_SPACING << 23) - 1)) >> 27)
}

#[cube]
pub fn is_fine(header: u32) -> bool {
    header < FIRST_COARSE
}

/// The grid that `header` selects, as the number of f32 bits below a code: [`FINE`] or `coarse`.
#[cube]
pub fn grid_of(header: u32, coarse: u32) -> u32 {
    select(header < FIRST_COARSE, FINE, coarse)
}

/// The bits of the f32 at code 0. A signed code has zero there instead.
#[cube]
pub fn bottom(header: u32) -> u32 {
    let coarse =
        (select(header < FIRST_COARSE, FIRST_COARSE, header) - FIRST_COARSE) * COARSE_SPACING;
    select(header < FIRST_COARSE, header, coarse) << 23
}

/// The bits of the least second moment that can ask for the coarse grid. A zero asks only beside a spike, so
/// that sparse gradients of ordinary size keep the fine grid.
#[cube]
pub fn least_that_counts(largest: u32) -> u32 {
    select(largest < SPIKE, AS_ZERO + 1, 0u32)
}

/// Whether second moments from `smallest` to `largest`, as bits, need the coarse grid.
#[cube]
pub fn needs_coarse_grid(smallest: u32, largest: u32) -> bool {
    let bottom = fine_header(largest, 255u32) << 23;
    bottom > SLACK && smallest < bottom - SLACK
}

/// Row number `row` of a vector's blocks. Byte `r` of a lane of `codes` belongs to row `r`. With `as_fine`, the result is
/// right only for headers of the fine grid.
#[cube]
pub fn decode<N: Size>(
    codes: Vector<u32, N>,
    headers: &Sequence<u32>,
    #[comptime] row: usize,
    #[comptime] code: Code,
    #[comptime] as_fine: bool,
) -> Vector<f32, N> {
    let mut spacings = Sequence::<u32>::new();
    let mut bottoms = Sequence::<u32>::new();
    #[unroll]
    for block in 0..headers.len() {
        let header = headers[block];
        if comptime!(as_fine) {
            spacings.push(1u32 << FINE);
            bottoms.push(header << 23);
        } else {
            spacings.push(select(is_fine(header), 1u32 << FINE, comptime!(1u32 << coarse(code))));
            bottoms.push(bottom(header));
        }
    }
    let height = (codes >> Vector::new(comptime!(8 * row as u32))
        & Vector::new(comptime!(top_code(code))))
        * per_lane::<N>(&spacings);
    let mut bits = height + per_lane::<N>(&bottoms);
    if comptime!(code == Code::Signed) {
        // min(bits, -height) turns code 0 into 0.0 without a branch.
        bits = min(bits, Vector::zeroed() - height);
        bits |= codes << Vector::new(comptime!(24 - 8 * row as u32)) & Vector::new(SIGN);
    }
    float_of(bits)
}

/// The bits of `x`, without the sign if the code is signed.
#[cube]
fn magnitudes<N: Size>(x: Vector<f32, N>, #[comptime] code: Code) -> Vector<u32, N> {
    bits_of(x) & Vector::new(comptime!(if code == Code::Signed { MAGNITUDE } else { u32::MAX }))
}

/// The bits of the largest magnitude in each block.
#[cube]
pub fn largest_of<N: Size>(
    rows: &Sequence<Vector<f32, N>>,
    #[comptime] code: Code,
) -> Sequence<u32> {
    let mut lanes = Vector::<u32, N>::zeroed();
    #[unroll]
    for row in 0..rows.len() {
        lanes = max(lanes, magnitudes(rows[row], code));
    }
    let of_blocks = per_block::<N>(lanes, true);
    let mut largest = Sequence::<u32>::new();
    #[unroll]
    for block in 0..of_blocks.len() {
        largest.push(min(of_blocks[block], MAGNITUDE));
    }
    largest
}

/// Whether any block of second moments needs the coarse grid, given the bits of each block's `largest`.
#[cube]
pub fn is_spread<N: Size>(rows: &Sequence<Vector<f32, N>>, largest: &Sequence<u32>) -> bool {
    let mut least = Sequence::<u32>::new();
    #[unroll]
    for block in 0..largest.len() {
        least.push(least_that_counts(largest[block]));
    }
    // Numbers below `least` wrap round to huge values in the subtraction, so the minimum ignores them.
    let mut lanes = Vector::<u32, N>::new(MAGNITUDE);
    #[unroll]
    for row in 0..rows.len() {
        lanes = min(lanes, bits_of(rows[row]) - per_lane::<N>(&least));
    }
    let smallest = per_block::<N>(lanes, false);
    let mut is_spread = false;
    #[unroll]
    for block in 0..largest.len() {
        let needs = needs_coarse_grid(smallest[block] + least[block], largest[block]);
        is_spread = is_spread || needs;
    }
    is_spread
}

/// `bits`, with about `log2(1 + f)` in the place of their fraction `f`.
///
/// Stochastic rounding of the result to a power of two keeps the mean of the logarithm. If it kept the mean of a second
/// moment itself, the spread would raise the mean of `1 / sqrt(v)`, and so of the step, by a tenth. This way the mean
/// step is a few hundredths too small. Integers give every backend the same bits.
#[cube]
fn as_logarithm<N: Size>(bits: Vector<u32, N>) -> Vector<u32, N> {
    let one = Vector::<u32, N>::new(1u32 << 23);
    let fraction = bits & Vector::new((1u32 << 23) - 1);
    // This is f * (1 - f). The smaller factor keeps all its bits.
    let smaller = min(fraction, one - fraction);
    let bulge = (smaller * ((one - smaller) >> Vector::new(14))) >> Vector::new(9);
    // In 256ths. It falls from 1 / ln(2) - 1 to 1 - 1 / ln(4), which gives the logarithm's slope at both ends.
    let factor = Vector::new(113) - ((fraction * Vector::new(42)) >> Vector::new(23));
    bits + ((bulge * factor) >> Vector::new(8))
}

/// The codes and the headers of a vector's blocks on `grid`, rounded stochastically. The rows take the noise that
/// the `hashes` of their lanes give from draw number `first_draw` on.
#[cube]
pub fn encode<N: Size>(
    rows: &Sequence<Vector<f32, N>>,
    largest: &Sequence<u32>,
    hashes: Vector<u32, N>,
    #[comptime] first_draw: usize,
    #[comptime] code: Code,
    #[comptime] grid: u32,
) -> (Vector<u32, N>, Sequence<u32>) {
    let signed = comptime!(code == Code::Signed);
    let count = rows.len();
    let mut headers = Sequence::<u32>::new();
    let mut bottoms = Sequence::<u32>::new();
    let mut floors = Sequence::<u32>::new();
    let mut noise_masks = Sequence::<u32>::new();
    #[unroll]
    for block in 0..largest.len() {
        let largest = largest[block];
        if comptime!(grid == FINE) {
            let header = fine_header(largest, comptime!(top_code(code)));
            headers.push(header);
            bottoms.push(header << 23);
            // A fine block near infinity has only huge numbers. A coarse block's small numbers still need their noise.
            noise_masks.push(select(largest < LAST_BINADE, u32::MAX, 0u32));
        } else {
            let header = coarse_header(largest, comptime!(top_code(code)), grid);
            headers.push(header);
            bottoms.push(bottom(header));
        }
        floors.push(select(largest == 0, 0u32, comptime!(u32::from(!signed) << grid)));
    }
    let bottom = per_lane::<N>(&bottoms);
    let hash = if comptime!(grid == FINE) { hashes & per_lane::<N>(&noise_masks) } else { hashes };
    let least = Vector::<i32, N>::reinterpret(per_lane::<N>(&floors));

    let mut codes = Vector::<u32, N>::zeroed();
    #[unroll]
    for turn in 0..count {
        let row = comptime!(count - 1 - turn);
        let noise = draw::<N>(hash, comptime!(first_draw + row), comptime!(LaneOrder::InMemory));
        let given = magnitudes(rows[row], code);
        let exact = if comptime!(grid != FINE && !signed) { as_logarithm(given) } else { given };
        let mut nudged = exact + (noise >> Vector::new(comptime!(32 - grid)));
        if comptime!(grid != FINE) {
            nudged = select_many(given.less_than(&Vector::new(LAST_BINADE)), nudged, given);
        }
        let height = Vector::<i32, N>::reinterpret(nudged - bottom);
        let mut byte =
            Vector::<u32, N>::reinterpret(max(height, least)) << Vector::new(comptime!(24 - grid));
        if comptime!(signed) {
            byte |= bits_of(rows[row]) & Vector::new(SIGN);
        }
        codes = codes << Vector::new(8) | byte >> Vector::new(24);
    }
    (codes, headers)
}
