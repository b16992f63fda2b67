//! The host's side of 8-bit state. [`cubestep_kernels::number::blocks`] describes the codes, and
//! [`cubestep_kernels::tile::state`] their layout.

use cubestep_kernels::number::blocks::{
    Code, FINE, LAST_BINADE, bottom, coarse, coarse_header, fine_header, grid_of, is_fine,
    least_that_counts, needs_coarse_grid, top_code,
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
    let top = top_code(code);
    let signed = code == Code::Signed;
    let mut values = vec![0.0; len.next_multiple_of(NARROW_BURST)];
    for (first, burst) in (0..).step_by(NARROW_BURST).zip(values.chunks_exact_mut(NARROW_BURST)) {
        let (words, _) = bytes[4 * codes_index(first)..][..4 * ROW].as_chunks::<4>();
        for (unit, words) in words.chunks_exact(NARROW_LANES).enumerate() {
            let header = u32::from(bytes[header_byte(first, unit)]);
            let bottom = bottom(header);
            let grid = grid_of(header, coarse(code));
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
    // `Code::Signed` can hold a zero beside other numbers, and `Code::Square` cannot.
    let smallest = smallest_from((code == Code::Signed).into());
    let fits = |header: u32| smallest >= bottom(header) + (1 << grid_of(header, coarse(code)));
    let fine = fine_header(largest, top_code(code));
    if fits(fine) {
        return fine;
    }
    let wide = coarse_header(largest, top_code(code), coarse(code));
    let is_exact =
        fits(wide) && magnitudes.iter().all(|bits| bits.trailing_zeros() >= coarse(code));
    let is_spread = code == Code::Square
        && needs_coarse_grid(smallest_from(least_that_counts(largest)), largest);
    if is_exact || is_spread { wide } else { fine }
}

/// The bits of a burst's elements.
type Burst = [[u32; ROW]; NARROW_ROWS];

/// The header of each block of a burst, of which `len` elements are in the array.
///
/// Most blocks fit the fine grid. The loops that find that out run along rows, so that they are vectorised.
fn headers_of(burst: &Burst, len: usize, code: Code) -> [u32; NARROW_UNITS] {
    // A signed code holds zero, which the subtraction wraps round to the top.
    let skipped = u32::from(code == Code::Signed);
    let mut largest = [0; ROW];
    let mut smallest = [i32::MAX; ROW];
    for row in burst {
        for column in 0..ROW {
            largest[column] = largest[column].max((row[column] & MAGNITUDE) as i32);
            smallest[column] =
                smallest[column].min((row[column].wrapping_sub(skipped) & MAGNITUDE) as i32);
        }
    }
    let largest = largest.as_chunks::<NARROW_LANES>().0;
    let smallest = smallest.as_chunks::<NARROW_LANES>().0;
    std::array::from_fn(|unit| {
        let largest = largest[unit].into_iter().fold(0, i32::max) as u32;
        let smallest = smallest[unit].into_iter().fold(i32::MAX, i32::min) as u32 + skipped;
        let fine = fine_header(largest, top_code(code));
        if smallest >= bottom(fine) + (1 << FINE) || largest == 0 {
            return fine;
        }
        let place =
            |index: usize| (index / NARROW_LANES, unit * NARROW_LANES + index % NARROW_LANES);
        let magnitudes =
            std::array::from_fn(|index| burst[place(index).0][place(index).1] & MAGNITUDE);
        header_of(&magnitudes, |index| place(index).0 * ROW + place(index).1 < len, largest, code)
    })
}

/// The word of codes of each column of a burst. `grid` gives the grid of a header.
fn codes_of(
    burst: &Burst,
    headers: &[u32; NARROW_UNITS],
    code: Code,
    grid: impl Fn(u32) -> u32,
) -> [u32; ROW] {
    let headers: [u32; ROW] = std::array::from_fn(|column| headers[column / NARROW_LANES]);
    let bottoms = headers.map(bottom);
    let mut least = [0; ROW];
    let sign = if code == Code::Signed { SIGN } else { 0 };
    if code == Code::Square {
        // A square is 0 only if its whole block is.
        for (unit, least) in least.as_chunks_mut::<NARROW_LANES>().0.iter_mut().enumerate() {
            let block = burst.iter().flat_map(|row| &row[unit * NARROW_LANES..][..NARROW_LANES]);
            least.fill((block.fold(0, |all, bits| all | bits) & MAGNITUDE != 0).into());
        }
    }
    let mut words = [0; ROW];
    for row in burst.iter().rev() {
        for column in 0..ROW {
            let magnitude = row[column] & MAGNITUDE;
            let grid = grid(headers[column]);
            let half = if magnitude < LAST_BINADE { 1 << (grid - 1) } else { 0 };
            let height = (magnitude + half).wrapping_sub(bottoms[column]) as i32 >> grid;
            words[column] =
                words[column] << 8 | height.max(least[column]) as u32 | (row[column] & sign) >> 24;
        }
    }
    words
}

/// The bytes of the codes that are nearest to `values`.
pub(super) fn encode(values: &[f32], code: Code) -> Vec<u8> {
    let mut bytes = vec![0; 4 * words(values.len())];
    for (first, given) in (0..).step_by(NARROW_BURST).zip(values.chunks(NARROW_BURST)) {
        let mut burst: Burst = [[0; ROW]; NARROW_ROWS];
        burst.as_flattened_mut()[..given.len()].copy_from_slice(bytemuck::cast_slice(given));
        let headers = headers_of(&burst, given.len(), code);
        let codes = match headers.into_iter().all(is_fine) {
            true => codes_of(&burst, &headers, code, |_| FINE),
            false => codes_of(&burst, &headers, code, |header| grid_of(header, coarse(code))),
        };
        for (unit, header) in headers.into_iter().enumerate() {
            bytes[header_byte(first, unit)] = header as u8;
        }
        bytes[4 * codes_index(first)..][..size_of_val(&codes)]
            .copy_from_slice(bytemuck::cast_slice(&codes));
    }
    bytes
}
