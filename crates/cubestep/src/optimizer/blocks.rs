//! The host's side of the 8-bit state, whose code and layout [`cubestep_kernels::blocks`] describes.

use cubestep_kernels::blocks::{
    Code, DROPPED, STEP, bottom, codes_index, header, headers_index, top_code,
};
use cubestep_kernels::format::{MAGNITUDE, SIGN};
use cubestep_kernels::walk::{NARROW_BURST, NARROW_LANES, NARROW_ROWS, NARROW_UNITS, TILE};

/// The words that `len` elements take.
pub(super) fn words(len: usize) -> usize {
    if len == 0 { 0 } else { codes_index(len - 1) + NARROW_BURST / 4 }
}

struct Block {
    /// Indices of bytes.
    header: usize,
    codes: usize,
    first_element: usize,
}

impl Block {
    /// The blocks of `len` elements.
    fn all(len: usize) -> impl Iterator<Item = Self> {
        (0..len).step_by(NARROW_BURST).flat_map(|first| {
            (0..NARROW_UNITS).map(move |unit| Self {
                header: 4 * headers_index(first / TILE, unit) + first % TILE / NARROW_BURST,
                codes: 4 * (codes_index(first) + unit * NARROW_LANES),
                first_element: first + unit * NARROW_LANES,
            })
        })
    }

    /// The index of each element below `len`, and that of its code's byte.
    fn places(&self, len: usize) -> impl Iterator<Item = (usize, usize)> + Clone {
        let places = (0..NARROW_ROWS * NARROW_LANES).map(|byte| {
            let (lane, row) = (byte / NARROW_ROWS, byte % NARROW_ROWS);
            (self.first_element + row * NARROW_UNITS * NARROW_LANES + lane, self.codes + byte)
        });
        places.filter(move |&(element, _)| element < len)
    }
}

/// The `len` elements that `words` hold.
pub(super) fn decode(words: &[u32], len: usize, code: Code) -> Vec<f32> {
    let (bytes, mut values) = (bytemuck::cast_slice::<u32, u8>(words), vec![0.0; len]);
    for block in Block::all(len) {
        let header = u32::from(bytes[block.header]);
        for (element, place) in block.places(len) {
            let byte = u32::from(bytes[place]);
            let height = byte & top_code(code);
            let is_zero = height == 0 && code == Code::Signed;
            let magnitude = if is_zero { 0 } else { bottom(header) + (height << DROPPED) };
            values[element] = f32::from_bits((byte - height) << 24 | magnitude);
        }
    }
    values
}

/// The words of the codes that are nearest to `values`.
pub(super) fn encode(values: &[f32], code: Code) -> Vec<u32> {
    let mut words = vec![0; words(values.len())];
    let bytes = bytemuck::cast_slice_mut::<u32, u8>(&mut words);
    for block in Block::all(values.len()) {
        let places = block.places(values.len());
        let bits = places.map(|(element, place)| (values[element].to_bits(), place));
        let largest = bits.clone().fold(0, |largest, (bits, _)| largest.max(bits & MAGNITUDE));
        let header = header(largest, top_code(code));
        bytes[block.header] = header as u8;
        for (bits, place) in bits {
            let height = ((bits & MAGNITUDE) + STEP / 2).saturating_sub(bottom(header)) >> DROPPED;
            bytes[place] = match code {
                Code::Signed => height | (bits & SIGN) >> 24,
                _ => height.max((largest != 0).into()),
            } as u8;
        }
    }
    words
}
