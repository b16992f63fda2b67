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
use crate::tensor::{Holder, TensorSchema, remainders};

/// The numbers that are coded at a time, which bounds the memory that a long write needs.
const PIECE: usize = 256 * TILE;

pub(super) struct HeldArray {
    pub buffer: Buffer,
    /// The numbers that the part holds, counted from the start of the whole array. Methods count from the part's
    /// start.
    pub range: Range<usize>,
    storage: Storage,
    role: Role,
    /// For weights, their master, if they have one.
    master: Option<Box<Self>>,
    /// For a master, the weights, unless they are lent.
    weights: Option<Buffer>,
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
        let buffer = if spec.role == Role::Weights { part.weights.clone() } else { view(array) };
        let master = tensor.array_with(Role::Master).filter(|_| spec.role == Role::Weights);
        let master = master.map(|master| Box::new(Self::of(tensor, part, slab, master)));
        let has_weights = spec.role == Role::Master && part.holder != Holder::Lent;
        let weights = has_weights.then(|| part.weights.clone());
        let mut squares = Vec::new();
        if spec.storage == Storage::Block8(Code::Signed) {
            for (index, other) in tensor.specs.iter().enumerate() {
                if other.storage == Storage::Block8(Code::Square) && other.extent == spec.extent {
                    squares.push(view(index));
                }
            }
        }
        Self { buffer, range, storage: spec.storage, role: spec.role, master, weights, squares }
    }

    /// The buffer with `range`, and the numbers that it holds. Those are whole tiles of blocks, or whole words of bytes.
    fn around(&self, range: &Range<usize>) -> (Buffer, Range<usize>) {
        let granule = match self.storage {
            Storage::Block8(_) => TILE,
            Storage::Remainder8 => 4,
            _ => 1,
        };
        let end = range.end.next_multiple_of(granule).min(self.range.len());
        let held = range.start / granule * granule..end;
        let elements = self.storage.buffer_len(held.start)..self.storage.buffer_len(held.end);
        (self.buffer.view(elements), held)
    }

    /// `range`, in f32 or in the array's own storage. If `storage` is 8-bit, `range` must be whole tiles.
    ///
    /// Weights that are read in f32 come from their master, if they have one.
    pub async fn read(&self, range: Range<usize>, storage: Storage) -> Checked<Values<'static>> {
        let source = self.master.as_deref().filter(|_| storage == Storage::F32).unwrap_or(self);
        let (buffer, held) = source.around(&range);
        let values = buffer.to_values(source.storage, held.len()).await?;
        if storage == source.storage && source.weights.is_none() {
            return Ok(values);
        }
        let mut numbers = values.to_f32().into_owned();
        numbers.truncate(range.end - held.start);
        numbers.drain(..range.start - held.start);
        if let Some(weights) = &source.weights {
            reconcile(&mut numbers, source.storage, &weights.view(range)).await?;
        }
        Ok(Values::of_f32(&numbers))
    }

    /// Sets the numbers from `start` on to the nearest that the array can hold. Writing weights writes their
    /// master too, but writing a master leaves the weights alone.
    pub fn write(&self, start: usize, values: Values) -> Checked {
        let range = start..start + values.len;
        let (buffer, held) = self.around(&range);
        if let Some(master) = &self.master {
            master.write_f32(start, &values.to_f32())?;
        }
        if values.storage == self.storage && held == range {
            return buffer.write_bytes(values.bytes);
        }
        let mut numbers = values.to_f32();
        match self.storage {
            Storage::Block8(code) if held != range => {
                return self.in_pieces(start, &numbers, |words, held, first, own| {
                    ops::patch_blocks(words, held.len(), code, first, own)
                });
            }
            Storage::Remainder8 if held != range => {
                return self.write_bytes_of_words(start, &numbers);
            }
            Storage::Bf16 if self.role == Role::Rule => {
                numbers.to_mut().iter_mut().for_each(|number| *number = within_bf16(*number));
            }
            _ if self.master.as_ref().is_some_and(|master| master.storage.is_remainder()) => {
                let weights = numbers.iter().map(|&number| remainders::weight_of(number));
                return buffer.copy_from(&weights.collect::<Vec<_>>());
            }
            _ => {}
        }
        buffer.write_bytes(Values::nearest(&numbers, self.storage).bytes)
    }

    /// Writes 8-bit remainders that share their first or last word with others.
    fn write_bytes_of_words(&self, start: usize, numbers: &[f32]) -> Checked {
        let end = start + numbers.len();
        let first_whole = start.next_multiple_of(4).min(end);
        let whole = first_whole..first_whole + (end - first_whole) / 4 * 4;
        for index in (start..whole.start).chain(whole.end..end) {
            let byte = Values::nearest(&numbers[index - start..][..1], self.storage).bytes[0];
            let shift = 8 * (index % 4);
            self.buffer.replace_bits(index / 4, 0xff << shift, u32::from(byte) << shift)?;
        }
        let inner = Values::nearest(&numbers[whole.start - start..whole.end - start], self.storage);
        self.buffer.view(whole.start / 4..whole.end / 4).write_bytes(inner.bytes)
    }

    /// Lets `code` put `numbers` into blocks, a piece at a time. It gets some whole tiles on the device, their
    /// elements, where the piece begins among those, and the piece. So each block is coded once.
    fn in_pieces(
        &self,
        start: usize,
        numbers: &[f32],
        code: impl Fn(&Buffer, &Range<usize>, usize, &[f32]) -> Checked,
    ) -> Checked {
        let end = start + numbers.len();
        let mut first = start;
        while first < end {
            let piece = first..(first + 1).next_multiple_of(PIECE).min(end);
            let (words, held) = self.around(&piece);
            let own = &numbers[piece.start - start..piece.end - start];
            words.change_on_device(|words| code(words, &held, first - held.start, own))?;
            first = piece.end;
        }
        Ok(())
    }

    /// [`write`](Self::write) for a load, which has written the second moments already. First moments
    /// in 8 bits are coded on the device, on the grid that a step would choose beside those.
    pub fn load(&self, start: usize, values: Values) -> Checked {
        let range = start..start + values.len;
        let is_coded = values.storage == self.storage && self.around(&range).1 == range;
        if self.squares.is_empty() || is_coded {
            return self.write(start, values);
        }
        self.in_pieces(start, &values.to_f32(), |words, held, first, own| {
            let beside = self.storage.buffer_len(held.start)..self.storage.buffer_len(held.end);
            let squares = self.squares[0].view(beside).on_device()?;
            ops::patch_first_moments(
                words,
                &squares,
                held.len(),
                first,
                own,
                self.squares.len() > 1,
            )
        })
    }

    pub fn write_f32(&self, start: usize, numbers: &[f32]) -> Checked {
        self.write(start, Values::nearest(numbers, Storage::F32))
    }

    /// Sets every number to the nearest to `value`.
    pub fn fill(&self, value: f32) -> Checked {
        if value.to_bits() == 0 {
            return self.buffer.clear();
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

/// Turns the numbers of a master that is held in `storage` into the weights as the next step will take them.
async fn reconcile(numbers: &mut [f32], storage: Storage, weights: &Buffer) -> Checked {
    let weights = weights.to_values(Storage::of(weights.dtype()), weights.len()).await?;
    if storage.is_remainder() {
        for (number, &weight) in numbers.iter_mut().zip(&*weights.to_f32()) {
            *number = remainders::joined(weight, *number);
        }
        return Ok(());
    }
    let rounded = Values::nearest(numbers, weights.storage).bytes.into_owned();
    if rounded == *weights.bytes {
        return Ok(());
    }
    let pairs = rounded.as_chunks::<2>().0.iter().zip(weights.bytes.as_chunks::<2>().0);
    for ((number, &weight), (rounded, held)) in
        numbers.iter_mut().zip(&*weights.to_f32()).zip(pairs)
    {
        // A weight that was set from outside replaces its copy.
        if rounded != held {
            let is_remainder =
                weights.storage == Storage::Bf16 && remainders::lacks_weight(*number);
            *number = if is_remainder { remainders::joined(weight, *number) } else { weight };
        }
    }
    Ok(())
}
