//! Tensors on candle's CPU device. Their locks are held for the whole call, so no other thread sees half a step.

use std::ops::Range;

use candle_core::{CpuStorage, Layout, Storage, Tensor};
use cubestep::{Buffer, Element};
use cubestep_foreign::CpuDevice;

use super::dense;
use super::locks::{Locked, unexpected, with_lock};
use crate::error::Result;

/// Each lock is held by a call within the call that holds the last. So the calls get a stack of their own, of this
/// size for each tensor, of which only the pages in use cost memory.
const STACK_BYTES: usize = 16 << 10;

/// As [`Memory::lend`](super::Memory::lend).
pub(super) unsafe fn lend(
    cpu: &CpuDevice,
    written: &[&Tensor],
    read: &[Tensor],
    work: impl FnOnce(&[Buffer], &[Buffer]) -> Result + Send,
) -> Result {
    let with_written = |written: &[Buffer]| {
        let locks: Vec<_> = read.iter().map(Tensor::storage_and_layout).collect();
        let read = locks.iter().map(|(storage, layout)| match &**storage {
            Storage::Cpu(CpuStorage::F32(values)) => readable(cpu, values, layout),
            Storage::Cpu(CpuStorage::F16(values)) => readable(cpu, values, layout),
            Storage::Cpu(CpuStorage::BF16(values)) => readable(cpu, values, layout),
            _ => Err(unexpected().into()),
        });
        work(written, &read.collect::<Result<Vec<_>>>()?)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size((written.len() + 64) * STACK_BYTES);
        let thread = thread
            .spawn_scoped(scope, || lock_all(cpu, written, Vec::new(), Box::new(with_written)));
        thread
            .map_err(candle_core::Error::Io)?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

type Work<'a> = Box<dyn FnOnce(&[Buffer]) -> Result + 'a>;

fn lock_all(cpu: &CpuDevice, tensors: &[&Tensor], mut buffers: Vec<Buffer>, work: Work) -> Result {
    let Some((first, rest)) = tensors.split_first() else { return work(&buffers) };
    with_lock(first, |storage, layout| {
        buffers.push(match storage {
            Locked::Cpu(CpuStorage::F32(values)) => writable(cpu, values, layout),
            Locked::Cpu(CpuStorage::F16(values)) => writable(cpu, values, layout),
            Locked::Cpu(CpuStorage::BF16(values)) => writable(cpu, values, layout),
            _ => Err(unexpected().into()),
        }?);
        lock_all(cpu, rest, buffers, work)
    })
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
