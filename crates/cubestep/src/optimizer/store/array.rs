//! One array of one part, which the host reads and writes in any storage, however the device holds it.

use std::ops::Range;

use cubestep_kernels::number::blocks::Code;
use cubestep_kernels::tile::walk::TILE;
use half::bf16;

use super::parts::Part;
use super::slab::StateSlab;
use crate::error::Checked;
use crate::ops;
use crate::plan::span::pieces;
use crate::runtime::Buffer;
use crate::tensor::state::{Extent, Role, Storage};
use crate::tensor::values::Values;
use crate::tensor::{Holder, TensorSchema};

/// The numbers that are coded at a time, which bounds the memory that a long write needs.
const PIECE: usize = 256 * TILE;

pub(super) struct HeldArray {
    pub buffer: Buffer,
    /// The numbers that the part holds, counted from the start of the whole array. Methods count from the part's
    /// start.
    pub range: Range<usize>,
    storage: Storage,
    role: Role,
    /// For weights, their master copy. For a master copy, the weights, unless they are lent.
    partner: Option<Buffer>,
    /// For first moments in 8 bits, the rule's second moments, which decide the grid of each block.
    squares: Vec<Buffer>,
}

impl HeldArray {
    /// Array number `array` of `part`, which lies in `slab`.
    pub fn of(tensor: &TensorSchema, part: &Part, slab: &StateSlab, array: usize) -> Self {
        let spec = &tensor.specs[array];
        let range =
            if spec.extent == Extent::Element { part.range.clone() } else { tensor.range_of(spec) };
        let view = |array| slab.view(array, &part.offsets, range.len());
        let (buffer, partner) = match spec.role {
            Role::Rule | Role::Average => (view(array), None),
            Role::Master => {
                (view(array), (part.holder != Holder::Lent).then(|| part.weights.clone()))
            }
            Role::Weights => (part.weights.clone(), tensor.array_with(Role::Master).map(view)),
        };
        let mut squares = Vec::new();
        if spec.storage == Storage::Block8(Code::Signed) {
            for (index, other) in tensor.specs.iter().enumerate() {
                if other.storage == Storage::Block8(Code::Square) && other.extent == spec.extent {
                    squares.push(view(index));
                }
            }
        }
        Self { buffer, range, storage: spec.storage, role: spec.role, partner, squares }
    }

    /// The buffer with `range`, and the numbers that it holds. In 8 bits those are whole tiles.
    fn around(&self, range: &Range<usize>) -> (Buffer, Range<usize>) {
        let range = match self.storage {
            Storage::Block8(_) => {
                range.start / TILE * TILE..range.end.next_multiple_of(TILE).min(self.range.len())
            }
            _ => range.clone(),
        };
        (
            self.buffer
                .view(self.storage.buffer_len(range.start)..self.storage.buffer_len(range.end)),
            range,
        )
    }

    /// `range`, in f32 or in the array's own storage. If `storage` is 8-bit, `range` must be whole tiles.
    ///
    /// Weights that are read in f32 come from their master copy, if they have one.
    pub async fn read(&self, range: Range<usize>, storage: Storage) -> Checked<Values<'static>> {
        let (buffer, held) = self.around(&range);
        let numbers = match (&self.partner, self.role) {
            (Some(master), Role::Weights) if storage == Storage::F32 => {
                current_master(&master.view(range), &buffer).await?
            }
            (Some(weights), Role::Master) => current_master(&buffer, &weights.view(range)).await?,
            _ if storage == self.storage => return buffer.to_values(storage, held.len()).await,
            _ => {
                let mut numbers =
                    buffer.to_values(self.storage, held.len()).await?.to_f32().into_owned();
                numbers.truncate(range.end - held.start);
                numbers.drain(..range.start - held.start);
                numbers
            }
        };
        Ok(Values::of_f32(&numbers))
    }

    /// Sets the numbers from `start` on to the nearest that the array can hold. Writing weights writes their
    /// master copy too, but writing a master copy leaves the weights alone.
    pub fn write(&self, start: usize, values: Values) -> Checked {
        let range = start..start + values.len;
        let (buffer, held) = self.around(&range);
        if let (Some(master), Role::Weights) = (&self.partner, self.role) {
            master.view(range.clone()).copy_from(&values.to_f32())?;
        }
        if values.storage == self.storage && held == range {
            return buffer.write_bytes(values.bytes);
        }
        let mut numbers = values.to_f32();
        if let (Storage::Block8(code), true) = (self.storage, held != range) {
            return ops::patch_blocks(&buffer, held.len(), code, start - held.start, &numbers);
        }
        if (self.role, self.storage) == (Role::Rule, Storage::Bf16) {
            numbers.to_mut().iter_mut().for_each(|number| *number = within_bf16(*number));
        }
        buffer.write_bytes(Values::nearest(&numbers, self.storage).bytes)
    }

    /// [`write`](Self::write) for a load, which has written the second moments already. First moments
    /// in 8 bits are coded on the device, on the grid that a step would choose beside those.
    pub fn load(&self, start: usize, values: Values) -> Checked {
        let range = start..start + values.len;
        let is_coded = values.storage == self.storage && self.around(&range).1 == range;
        if self.squares.is_empty() || is_coded {
            return self.write(start, values);
        }
        let numbers = values.to_f32();
        let end = start + numbers.len();
        let mut first = start;
        while first < end {
            // Pieces end with a tile, so that each block is coded once.
            let piece = first..(first + 1).next_multiple_of(PIECE).min(end);
            let (words, held) = self.around(&piece);
            let squares = self.squares[0]
                .view(self.storage.buffer_len(held.start)..self.storage.buffer_len(held.end));
            let own = &numbers[piece.start - start..piece.end - start];
            ops::patch_first_moments(
                &words,
                &squares,
                held.len(),
                first - held.start,
                own,
                self.squares.len() > 1,
            )?;
            first = piece.end;
        }
        Ok(())
    }

    pub fn write_f32(&self, start: usize, numbers: &[f32]) -> Checked {
        self.write(start, Values::nearest(numbers, Storage::F32))
    }

    /// Sets every number to the nearest to `value`.
    pub fn fill(&self, value: f32) -> Checked {
        if value.to_bits() == 0 {
            return self.buffer.set_all(0u32);
        }
        let numbers = vec![value; PIECE.min(self.range.len())];
        pieces(self.range.len(), PIECE)
            .try_for_each(|piece| self.write_f32(piece.start, &numbers[..piece.len()]))
    }
}

/// As in the kernel, a moment that is rounded to bf16 becomes neither zero nor infinite.
fn within_bf16(number: f32) -> f32 {
    if number == 0.0 || !number.is_finite() {
        return number;
    }
    number.abs().clamp(bf16::MIN_POSITIVE_SUBNORMAL.to_f32(), bf16::MAX.to_f32()).copysign(number)
}

/// The master copy as the next step will take it: a weight that was set from outside replaces its copy.
async fn current_master(master: &Buffer, weights: &Buffer) -> Checked<Vec<f32>> {
    let mut numbers = master.to_vec::<f32>().await?;
    let weights = weights.to_values(Storage::of(weights.dtype()), weights.len()).await?;
    let rounded = Values::nearest(&numbers, weights.storage).bytes.into_owned();
    if rounded != *weights.bytes {
        let pairs = rounded.as_chunks::<2>().0.iter().zip(weights.bytes.as_chunks::<2>().0);
        for ((number, &weight), (rounded, held)) in
            numbers.iter_mut().zip(&*weights.to_f32()).zip(pairs)
        {
            *number = if rounded == held { *number } else { weight };
        }
    }
    Ok(numbers)
}
