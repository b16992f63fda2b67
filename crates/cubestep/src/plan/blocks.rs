//! The host's side of 8-bit state. [`cubestep_kernels::number::blocks`] describes the codes, and
//! [`cubestep_kernels::tile::state`] their layout.

use cubestep_kernels::number::blocks::{
    Code, LAST_BINADE, bottom, coarse, coarse_header, fine_header, grid_of, least_that_counts,
    needs_coarse_grid, top_code,
};
use cubestep_kernels::number::format::{MAGNITUDE, SIGN};
use cubestep_kernels::tile::state::{codes_index, headers_index};
use cubestep_kernels::tile::walk::{NARROW_BURST, NARROW_LANES, NARROW_ROWS, NARROW_UNITS, TILE};

/// The elements in a row of a burst, which is also the number of words of codes in a burst.
const ROW: usize = NARROW_UNITS * NARROW_LANES;

/// The bits of a block's elements, row after row.
type Block = [u32; NARROW_ROWS * NARROW_LANES];

/// The words that `len` elements take.
pub(super) fn words(len: usize) -> usize {
    if len == 0 { 0 } else { codes_index(len - 1) + ROW }
}

/// The index of the byte with the header of `unit` in the burst at `first`.
fn header_byte(first: usize, unit: usize) -> usize {
    4 * headers_index(first / TILE, unit) + first % TILE / NARROW_BURST
}

/// The `len` elements that `bytes` hold.
pub(super) fn decode(bytes: &[u8], len: usize, code: Code) -> Vec<f32> {
    let (top, signed) = (top_code(code), code == Code::Signed);
    let mut values = vec![0.0; len.next_multiple_of(NARROW_BURST)];
    for (first, burst) in (0..).step_by(NARROW_BURST).zip(values.chunks_exact_mut(NARROW_BURST)) {
        let (words, _) = bytes[4 * codes_index(first)..][..4 * ROW].as_chunks::<4>();
        for (unit, words) in words.chunks_exact(NARROW_LANES).enumerate() {
            let header = u32::from(bytes[header_byte(first, unit)]);
            let (bottom, grid) = (bottom(header), grid_of(header, coarse(code)));
            for row in 0..NARROW_ROWS {
                let lanes = &mut burst[row * ROW + unit * NARROW_LANES..][..NARROW_LANES];
                for (value, &word) in lanes.iter_mut().zip(words) {
                    let byte = u32::from_le_bytes(word) >> (8 * row) & 0xff;
                    let height = byte & top;
                    let magnitude =
                        if signed && height == 0 { 0 } else { bottom + (height << grid) };
                    *value = f32::from_bits((byte - height) << 24 | magnitude);
                }
            }
        }
    }
    values.truncate(len);
    values
}

/// The header under which a block keeps its numbers best.
///
/// The kernel puts a first moment on the coarse grid when its second moment needs that. The host sees one
/// array at a time, and knows such a block by its numbers: only the coarse grid holds them exactly.
fn header_of(
    magnitudes: &Block,
    in_array: impl Fn(usize) -> bool,
    largest: u32,
    code: Code,
) -> u32 {
    let smallest_from = |least: u32| {
        let counted =
            (0..magnitudes.len()).filter(|&index| magnitudes[index] >= least && in_array(index));
        counted.map(|index| magnitudes[index]).fold(u32::MAX, u32::min)
    };
    // A signed code holds zero, and a square does not.
    let smallest = smallest_from((code == Code::Signed).into());
    let fits = |header: u32| smallest >= bottom(header) + (1 << grid_of(header, coarse(code)));
    let fine = fine_header(largest, top_code(code));
    if fits(fine) || largest == 0 {
        return fine;
    }
    let wide = coarse_header(largest, top_code(code), coarse(code));
    let is_exact =
        fits(wide) && magnitudes.iter().all(|bits| bits.trailing_zeros() >= coarse(code));
    let is_spread = code == Code::Square
        && needs_coarse_grid(smallest_from(least_that_counts(largest)), largest);
    if is_exact || is_spread { wide } else { fine }
}

/// The bytes of the codes that are nearest to `values`.
pub(super) fn encode(values: &[f32], code: Code) -> Vec<u8> {
    let mut bytes = vec![0; 4 * words(values.len())];
    for (first, given) in (0..).step_by(NARROW_BURST).zip(values.chunks(NARROW_BURST)) {
        let mut burst = [0.0f32; NARROW_BURST];
        burst[..given.len()].copy_from_slice(given);
        for unit in 0..NARROW_UNITS {
            let element = |index: usize| {
                index / NARROW_LANES * ROW + unit * NARROW_LANES + index % NARROW_LANES
            };
            let block: Block = std::array::from_fn(|index| burst[element(index)].to_bits());
            let magnitudes = block.map(|bits| bits & MAGNITUDE);
            let largest = magnitudes.into_iter().fold(0, u32::max);
            let header =
                header_of(&magnitudes, |index| element(index) < given.len(), largest, code);
            let (bottom, grid) = (bottom(header), grid_of(header, coarse(code)));
            let (least, sign) = match code {
                Code::Signed => (0, SIGN),
                _ => (u32::from(largest != 0), 0),
            };
            let codes = block.map(|bits| {
                let half = if bits & MAGNITUDE < LAST_BINADE { 1 << (grid - 1) } else { 0 };
                let height = ((bits & MAGNITUDE) + half).saturating_sub(bottom) >> grid;
                height.max(least) | (bits & sign) >> 24
            });
            let words: [u32; NARROW_LANES] = std::array::from_fn(|lane| {
                (0..NARROW_ROWS)
                    .fold(0, |word, row| word | codes[row * NARROW_LANES + lane] << (8 * row))
            });
            bytes[header_byte(first, unit)] = header as u8;
            bytes[4 * (codes_index(first) + unit * NARROW_LANES)..][..size_of_val(&words)]
                .copy_from_slice(bytemuck::cast_slice(&words));
        }
    }
    bytes
}
