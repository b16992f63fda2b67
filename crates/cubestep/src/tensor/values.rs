//! Numbers on the host, as the bytes of some storage.

use std::borrow::Cow;
use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::state::Storage;
use super::{blocks, remainders};

/// `len` numbers as `storage` holds them. In 8 bits, they begin at the start of a tile.
pub(crate) struct Values<'a> {
    pub storage: Storage,
    pub len: usize,
    pub bytes: Cow<'a, [u8]>,
}

/// `bytes` as elements. They are copied only if they are not aligned.
fn elements<T: bytemuck::Pod>(bytes: &[u8]) -> Cow<'_, [T]> {
    bytemuck::try_cast_slice(bytes)
        .map_or_else(|_| Cow::Owned(bytemuck::pod_collect_to_vec(bytes)), Cow::Borrowed)
}

impl<'a> Values<'a> {
    pub fn of_f32(numbers: &[f32]) -> Self {
        Self {
            storage: Storage::F32,
            len: numbers.len(),
            bytes: bytemuck::cast_slice(numbers).to_vec().into(),
        }
    }

    /// The numbers of `storage` that are nearest to `numbers`.
    pub fn nearest(numbers: &'a [f32], storage: Storage) -> Self {
        let each = numbers.iter();
        let bytes = match storage {
            Storage::F32 => Cow::Borrowed(bytemuck::cast_slice(numbers)),
            Storage::F16 => {
                let mut halves = vec![f16::ZERO; numbers.len()];
                halves.convert_from_f32_slice(numbers);
                Cow::Owned(bytemuck::cast_slice(&halves).to_vec())
            }
            Storage::Bf16 => {
                let halves: Vec<_> =
                    each.map(|&number| bf16::from_f32(number).to_le_bytes()).collect();
                Cow::Owned(halves.into_flattened())
            }
            Storage::Block8(code) => Cow::Owned(blocks::encode(numbers, code)),
            Storage::Remainder16 => Cow::Owned(
                each.flat_map(|&number| remainders::remainder_of(number).to_le_bytes()).collect(),
            ),
            Storage::Remainder8 => {
                let mut bytes: Vec<_> =
                    each.map(|&number| remainders::byte_of(number) as u8).collect();
                bytes.resize(storage.bytes(numbers.len()), 0);
                Cow::Owned(bytes)
            }
        };
        Self { storage, len: numbers.len(), bytes }
    }

    /// The numbers as f32, which holds each of them exactly.
    pub fn to_f32(&self) -> Cow<'_, [f32]> {
        match self.storage {
            Storage::F32 => elements(&self.bytes),
            Storage::F16 => Cow::Owned(elements::<f16>(&self.bytes).to_f32_vec()),
            Storage::Bf16 => Cow::Owned(elements::<bf16>(&self.bytes).to_f32_vec()),
            Storage::Block8(code) => Cow::Owned(blocks::decode(&self.bytes, self.len, code)),
            Storage::Remainder16 => elements::<i16>(&self.bytes)
                .iter()
                .copied()
                .map(remainders::without_weight)
                .collect(),
            Storage::Remainder8 => {
                let halves = self.bytes[..self.len].iter().map(|&byte| i16::from(byte as i8) << 8);
                halves.map(remainders::without_weight).collect()
            }
        }
    }

    /// Some of the numbers. In 8 bits, `range` must begin at a tile.
    pub fn slice(&self, range: Range<usize>) -> Values<'_> {
        let bytes = self.storage.bytes(range.start)..self.storage.bytes(range.end);
        Values { storage: self.storage, len: range.len(), bytes: Cow::Borrowed(&self.bytes[bytes]) }
    }
}
