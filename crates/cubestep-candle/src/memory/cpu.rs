//! Tensors on candle's CPU device. A call works on their own memory, and holds their locks.
//!
//! A tensor that another thread is using is the exception, since waiting for its lock could
//! deadlock. The call works on a copy of that tensor, and writes the copy back with no other lock
//! held.

use std::ops::Range;

use candle_core::{CpuStorage, Layout, Storage, Tensor};
use cubestep::{Buffer, Element};
use cubestep_foreign::CpuDevice;

use super::dense;
use super::locks::{Held, try_lock_all, unexpected};
use crate::error::Result;

/// As [`Memory::lend`](super::Memory::lend).
pub(super) unsafe fn lend(
    cpu: &CpuDevice,
    written: &[&Tensor],
    read: &[Tensor],
    work: impl FnOnce(&[Buffer], &[Buffer]) -> Result,
) -> Result {
    let mut tensors: Vec<Tensor> = written.iter().copied().chain(read).cloned().collect();
    // No other thread knows a copy, so each round leaves fewer tensors that can be busy.
    let outcome = loop {
        let busy = match try_lock_all(&tensors, written.len()) {
            Ok(held) => break work_on(cpu, &tensors, held, work),
            Err(busy) => busy,
        };
        for position in busy {
            tensors[position] = tensors[position].detach().force_contiguous()?;
        }
    };
    for (original, used) in written.iter().zip(&tensors) {
        if used.id() != original.id() {
            original.detach().flatten_all()?.slice_set(&used.flatten_all()?, 0, 0)?;
        }
    }
    outcome
}

/// Calls `work` with the buffers of `tensors`, and then gives up their locks.
fn work_on(
    cpu: &CpuDevice,
    tensors: &[Tensor],
    mut held: Held,
    work: impl FnOnce(&[Buffer], &[Buffer]) -> Result,
) -> Result {
    let (written_tensors, read_tensors) = tensors.split_at(held.written.len());
    let mut written = Vec::new();
    for (storage, tensor) in held.written.iter_mut().zip(written_tensors) {
        let layout = tensor.layout();
        written.push(match &mut **storage {
            Storage::Cpu(CpuStorage::F32(values)) => writable(cpu, values, layout)?,
            Storage::Cpu(CpuStorage::F16(values)) => writable(cpu, values, layout)?,
            Storage::Cpu(CpuStorage::BF16(values)) => writable(cpu, values, layout)?,
            _ => return Err(unexpected().into()),
        });
    }
    let mut read = Vec::new();
    for (storage, tensor) in held.read.iter().zip(read_tensors) {
        let layout = tensor.layout();
        read.push(match &**storage {
            Storage::Cpu(CpuStorage::F32(values)) => readable(cpu, values, layout)?,
            Storage::Cpu(CpuStorage::F16(values)) => readable(cpu, values, layout)?,
            Storage::Cpu(CpuStorage::BF16(values)) => readable(cpu, values, layout)?,
            _ => return Err(unexpected().into()),
        });
    }
    work(&written, &read)
}

/// Whether the allocation of `values` holds all the 32-bit words that `range` touches, as kernels need.
fn has_whole_words<T>(values: &Vec<T>, range: &Range<usize>) -> bool {
    let address = |index| values.as_ptr().addr() + index * size_of::<T>();
    address(range.start) / 4 * 4 >= address(0)
        && address(range.end).next_multiple_of(4) <= address(values.capacity())
}

fn writable<T: Element>(cpu: &CpuDevice, values: &mut Vec<T>, layout: &Layout) -> Result<Buffer> {
    let range = dense(layout, values.len())?;
    if !has_whole_words(values, &range) {
        values.reserve_exact(1);
    }
    if !has_whole_words(values, &range) {
        return Err(candle_core::Error::msg(
            "the allocator has put 16-bit weights off a boundary of 4 bytes",
        )
        .into());
    }
    // SAFETY: the words lie in the vector, whose lock is held for as long as the buffer is used.
    Ok(unsafe { cpu.wrap_raw(values.as_mut_ptr().add(range.start), range.len()) }?)
}

fn readable<T: Element>(cpu: &CpuDevice, values: &Vec<T>, layout: &Layout) -> Result<Buffer> {
    let range = dense(layout, values.len())?;
    if !has_whole_words(values, &range) {
        return Ok(Buffer::from_slice(cpu.device(), &values[range])?);
    }
    // SAFETY: as above, and the buffer is never written.
    Ok(unsafe { cpu.wrap_raw(values.as_ptr().add(range.start).cast_mut(), range.len()) }?)
}
