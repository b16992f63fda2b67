//! Copies between the host and a buffer.

use std::ops::Range;

use cubecl::bytes::Bytes;
use cubecl::server::Handle;

use crate::error::Checked;
use crate::plan::pieces;
use half::{bf16, f16};

use crate::{Buffer, DType, Element, check};

/// Bytes in one copy. It bounds the staging memory.
const PIECE: usize = 64 << 20;

/// wgpu copies whole words, and would overwrite the neighbour of a 16-bit element.
const WORD: usize = 4;

/// A piece of a buffer, widened to whole words.
struct Piece {
    words: Handle,
    /// The piece's bytes among those of `words`.
    within: Range<usize>,
    /// The piece's bytes among those of the buffer.
    of_buffer: Range<usize>,
}

impl Buffer {
    fn pieces<T: Element>(&self, len: usize) -> Checked<impl Iterator<Item = Piece>> {
        check::element_type("the buffer", self, T::DTYPE)?;
        check::length("the slice", len, "the buffer", self.len())?;
        Ok(pieces(self.bytes().len(), PIECE).map(|of_buffer| {
            let (start, handle) =
                (self.bytes().start + of_buffer.start, self.allocation().handle().clone());
            let (before, end) =
                (start / WORD * WORD, (start + of_buffer.len()).next_multiple_of(WORD));
            let after = handle.size().saturating_sub(end as u64);
            let words = handle.offset_start(before as u64).offset_end(after);
            Piece { words, within: start - before..start - before + of_buffer.len(), of_buffer }
        }))
    }

    pub(crate) fn copy_from<T: Element>(&self, values: &[T]) -> Checked {
        self.pieces::<T>(values.len())?.try_for_each(|Piece { words, within, of_buffer }| {
            let mut bytes = bytemuck::cast_slice::<T, u8>(values)[of_buffer].to_vec();
            self.device().exclusive(|client| {
                if words.size_in_used() != bytes.len() as u64 {
                    let old = client.read_one(words.clone())?;
                    bytes = [&old[..within.start], &bytes, &old[within.end..]].concat();
                }
                client.write(&words, Bytes::from_bytes_vec(bytes));
                Ok(client.check([&words])?)
            })
        })
    }

    pub(crate) fn copy_to<T: Element>(&self, values: &mut [T]) -> Checked {
        self.pieces::<T>(values.len())?.try_for_each(|Piece { words, within, of_buffer }| {
            let out = &mut bytemuck::cast_slice_mut::<T, u8>(values)[of_buffer];
            self.device().waiting(|client| {
                out.copy_from_slice(&client.read_one(words)?[within]);
                Ok(())
            })
        })
    }

    pub(crate) fn to_vec<T: Element>(&self) -> Checked<Vec<T>> {
        let mut values = vec![bytemuck::Zeroable::zeroed(); self.len()];
        self.copy_to(&mut values)?;
        Ok(values)
    }

    pub(crate) fn to_f32(&self) -> Checked<Vec<f32>> {
        Ok(match self.dtype() {
            DType::F16 => self.to_vec()?.into_iter().map(f16::to_f32).collect(),
            DType::Bf16 => self.to_vec()?.into_iter().map(bf16::to_f32).collect(),
            _ => self.to_vec()?,
        })
    }

    pub(crate) fn copy_from_f32(&self, values: &[f32]) -> Checked {
        let each = values.iter().copied();
        match self.dtype() {
            DType::F16 => self.copy_from(&each.map(f16::from_f32).collect::<Vec<_>>()),
            DType::Bf16 => self.copy_from(&each.map(bf16::from_f32).collect::<Vec<_>>()),
            _ => self.copy_from(values),
        }
    }
}
