//! What differs between CUDA and the host.

use cubecl::ir::settings::Dim3;
use cubecl::prelude::KernelDefinition;
use cubecl_server::kernel::BufferIOAttr;
use cubecl_server::server::MetadataBindingInfo;

use crate::error::Outcome;
use crate::regions::Owner;

/// Waits for some work that has been queued, on any thread, and returns its result.
pub(crate) type Later<T> = Box<dyn FnOnce() -> Outcome<T> + Send>;

/// Does a server's work, in the order in which it is asked for.
pub(crate) trait Engine: Send + 'static {
    /// The runtime's name, as a device prints it.
    const NAME: &'static str;
    /// What a kernel takes the address of each buffer to be a multiple of.
    const ALIGNMENT: u64;

    type Kernel: Send;

    /// Fails if no work may be queued now.
    fn check(&self) -> Outcome {
        Ok(())
    }

    fn allocate(&self, bytes: usize) -> Outcome<(u64, Owner)>;

    /// The kernel, and what it does with each of its buffers.
    fn compile(&self, kernel: KernelDefinition) -> Outcome<(Self::Kernel, Vec<BufferIOAttr>)>;

    /// # Safety
    ///
    /// The kernel must stay within the memory at `addresses`, which must last until the kernel ends.
    unsafe fn launch(
        &self,
        kernel: &Self::Kernel,
        cubes: [u32; 3],
        units: Dim3,
        addresses: Vec<u64>,
        info: &MetadataBindingInfo,
    ) -> Outcome;

    /// # Safety
    ///
    /// There must be room for `bytes` at `address` until the copy ends.
    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Outcome;

    /// # Safety
    ///
    /// There must be `len` bytes at `address` until the copy ends.
    unsafe fn read(&self, address: u64, len: usize) -> Outcome<Later<Vec<u8>>>;

    fn sync(&self) -> Outcome<Later<()>>;
}
