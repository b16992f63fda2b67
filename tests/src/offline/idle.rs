//! Hardware with no memory. It shows each launch to a callback, and reads zeros.

use std::collections::HashSet;

use cubecl::CubeKernel;
use cubecl_server::memory_management::{ManagedMemoryHandle, ManagedMemoryId};
use cubecl_server::server::{BufferBinding, CubeCount, KernelArguments};

use super::server::Hardware;

/// Returns whether the kernel compiles.
type OnLaunch = Box<dyn FnMut(&dyn CubeKernel) -> bool + Send>;

pub struct Idle {
    /// The size above which an allocation fails.
    capacity: u64,
    unallocated: HashSet<ManagedMemoryId>,
    /// Whether a kernel has failed to compile since the last check.
    unreported: bool,
    is_readable: bool,
    on_launch: OnLaunch,
}

impl Idle {
    pub fn with_capacity(capacity: u64) -> Self {
        Self { capacity, ..Self::watched(|_| true) }
    }

    pub fn unreadable() -> Self {
        Self { is_readable: false, ..Self::watched(|_| true) }
    }

    pub fn watched(on_launch: impl FnMut(&dyn CubeKernel) -> bool + Send + 'static) -> Self {
        let on_launch = Box::new(on_launch);
        Self {
            capacity: u64::MAX,
            unallocated: HashSet::new(),
            unreported: false,
            is_readable: true,
            on_launch,
        }
    }
}

impl Hardware for Idle {
    fn allocate(&mut self, memory: ManagedMemoryHandle, size: u64) -> Result<(), String> {
        if size > self.capacity {
            self.unallocated.insert(memory.binding().id());
            return Err("no memory is left".into());
        }
        Ok(())
    }

    fn check(&mut self, buffers: &[BufferBinding]) -> Result<(), String> {
        if std::mem::take(&mut self.unreported) {
            return Err(super::ON_PURPOSE.into());
        }
        match buffers.iter().any(|buffer| self.unallocated.contains(&buffer.memory.id())) {
            true => Err("no memory was left".into()),
            false => Ok(()),
        }
    }

    fn read(&mut self, buffer: &BufferBinding) -> Result<Vec<u8>, String> {
        let zeros = self.is_readable.then(|| vec![0; buffer.size_in_used() as usize]);
        zeros.ok_or_else(|| "this device must not be read".into())
    }

    fn write(&mut self, _: &BufferBinding, _: &[u8]) {}

    unsafe fn launch(&mut self, kernel: &dyn CubeKernel, _: CubeCount, _: KernelArguments) {
        self.unreported |= !(self.on_launch)(kernel);
    }
}
