//! Runs the Metal source that CubeCL generates on the CPU, with fast-math and flush-to-zero as Metal has them.
//!
//! That checks the source's logic, and its results when a compiler reorders arithmetic. It does not check Apple's
//! compiler, address spaces, races or speed.

mod compile;
mod source;

use std::collections::HashMap;
use std::ops::Range;

use cubecl::CubeKernel;
use cubecl::prelude::KernelId;
use cubecl_server::memory_management::{ManagedMemoryHandle, ManagedMemoryId, WeakMemoryBinding};
use cubecl_server::server::{BufferBinding, CubeCount, KernelArguments, KernelResource};

use super::server::Hardware;
use compile::{Kernel, check_clang};
pub use source::Source;

/// The largest allocation. The host would end the process where a device returns an error.
const MAX_BYTES: u64 = 1 << 32;

struct Allocation {
    owner: WeakMemoryBinding,
    /// Aligned for the widest vector.
    words: Vec<u128>,
    /// Why the last launch that should have written the allocation did not run.
    failure: Option<String>,
}

pub struct Emulator {
    kernels: HashMap<KernelId, Result<Kernel, String>>,
    memory: HashMap<ManagedMemoryId, Allocation>,
}

fn range_of(buffer: &BufferBinding) -> Range<usize> {
    let start = buffer.offset_start.unwrap_or(0);
    start as usize..(start + buffer.size_in_used()) as usize
}

impl Emulator {
    pub fn new() -> anyhow::Result<Self> {
        check_clang()?;
        Ok(Self { kernels: HashMap::new(), memory: HashMap::new() })
    }

    fn allocation(&mut self, buffer: &BufferBinding) -> Result<&mut Allocation, String> {
        self.memory.get_mut(&buffer.memory.id()).ok_or_else(|| "a buffer has no memory".into())
    }

    /// # Safety
    ///
    /// As for [`Hardware::launch`].
    unsafe fn run(
        &mut self,
        kernel: &dyn CubeKernel,
        cubes: CubeCount,
        buffers: &[&BufferBinding],
        info: &mut [u64],
    ) -> Result<(), String> {
        let CubeCount::Static(x, y, z) = cubes else {
            return Err("the count of cubes is in a buffer".into());
        };
        let mut pointers = Vec::new();
        for buffer in buffers {
            let words = self.allocation(buffer)?.words.as_mut_ptr();
            pointers.push(words.cast::<u8>().wrapping_add(range_of(buffer).start));
        }
        pointers.push(info.as_mut_ptr().cast());
        let compile = || Kernel::compile(kernel).map_err(|error| format!("{error:#}"));
        let compiled = self.kernels.entry(kernel.id()).or_insert_with(compile);
        // SAFETY: these are the kernel's buffers and its scalars, in order.
        unsafe { compiled.as_ref().map_err(String::clone)?.run(&pointers, [x, y, z]) };
        Ok(())
    }
}

impl Hardware for Emulator {
    fn allocate(&mut self, memory: ManagedMemoryHandle, size: u64) -> Result<(), String> {
        if size > MAX_BYTES {
            return Err("no memory is left".into());
        }
        self.memory.retain(|_, allocation| allocation.owner.is_alive());
        // NaN, so that a read of memory that was never written spoils the result.
        let (memory, words) = (memory.binding(), vec![u128::MAX; size.div_ceil(16) as usize]);
        self.memory
            .insert(memory.id(), Allocation { owner: memory.downgrade(), words, failure: None });
        Ok(())
    }

    fn bytes_in_use(&self) -> u64 {
        let held = self.memory.values().filter(|allocation| allocation.owner.is_alive());
        held.map(|allocation| size_of_val(&allocation.words[..]) as u64).sum()
    }

    fn check(&mut self, buffers: &[BufferBinding]) -> Result<(), String> {
        buffers
            .iter()
            .try_for_each(|buffer| self.allocation(buffer)?.failure.clone().map_or(Ok(()), Err))
    }

    fn read(&mut self, buffer: &BufferBinding) -> Result<Vec<u8>, String> {
        self.check(std::slice::from_ref(buffer))?;
        Ok(bytemuck::cast_slice(&self.allocation(buffer)?.words)[range_of(buffer)].to_vec())
    }

    fn write(&mut self, buffer: &BufferBinding, bytes: &[u8]) {
        if let Ok(allocation) = self.allocation(buffer) {
            allocation.failure = None;
            bytemuck::cast_slice_mut(&mut allocation.words)[range_of(buffer)][..bytes.len()]
                .copy_from_slice(bytes);
        }
    }

    unsafe fn launch(
        &mut self,
        kernel: &dyn CubeKernel,
        cubes: CubeCount,
        arguments: KernelArguments,
    ) {
        let KernelArguments { resources, declared_io, mut info } = arguments;
        let buffers = resources.iter().map(|resource| match resource {
            KernelResource::Buffer(buffer) => buffer,
            KernelResource::TensorMap(_) => unreachable!("the device has no tensor maps"),
        });
        let buffers: Vec<_> = buffers.collect();
        let is_written = |index: usize| declared_io.get(index).is_none_or(|io| io.is_writable());
        let mut inputs = (0..buffers.len()).filter(|&index| !is_written(index));
        let outcome = inputs.try_for_each(|index| self.check(std::slice::from_ref(buffers[index])));
        // SAFETY: the caller makes the same promise.
        let outcome =
            outcome.and_then(|()| unsafe { self.run(kernel, cubes, &buffers, &mut info.data) });
        for index in (0..buffers.len()).filter(|&index| is_written(index)) {
            if let Ok(allocation) = self.allocation(buffers[index]) {
                allocation.failure = outcome.clone().err();
            }
        }
    }
}
