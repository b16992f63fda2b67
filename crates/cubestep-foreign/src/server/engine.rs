//! What differs between one kind of device and another.

use cubecl::CubeKernel;
use cubecl::ir::settings::Dim3;
use cubecl_server::kernel::BufferIOAttr;
use cubecl_server::server::{BufferBinding, MetadataBindingInfo};

/// The result of a server's work. CubeCL takes only its text.
pub(crate) type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// What keeps some memory. Dropping it frees the memory after the work that has been queued.
pub(crate) type Owner = Box<dyn Send>;

/// Waits for some work that has been queued, on any thread, and returns its result.
pub(crate) type Later<T> = Box<dyn FnOnce() -> Outcome<T> + Send>;

/// Queues the work that a graph has recorded.
pub(crate) type Replay = Box<dyn Fn() -> Outcome + Send>;

/// Does a server's work, in the order in which it is asked for.
pub(crate) trait Engine: Send + 'static {
    type Kernel: Send;

    /// The engine's graphs, if it has any.
    fn graphs(&self) -> Option<&dyn Graphs> {
        None
    }

    fn allocate(&self, bytes: usize) -> Outcome<(u64, Owner)>;

    /// The kernel, and what it does with each of its buffers. With an empty list, what the launch
    /// declares counts.
    fn compile(&self, kernel: &dyn CubeKernel) -> Outcome<(Self::Kernel, Vec<BufferIOAttr>)>;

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

    /// Frees the memory whose owner is gone, if dropping the owner could not.
    fn free_unused(&self) -> Outcome {
        Ok(())
    }
}

/// An engine's graphs. While it *captures*, its launches and writes go into a graph, and do not run.
pub(crate) trait Graphs {
    /// Whether it captures, since [`begin`](Self::begin) or because the caller has told the driver to.
    fn is_capturing(&self) -> bool;

    fn begin(&self) -> Outcome;

    fn end(&self) -> Outcome<Replay>;

    /// Drops `kept` once the graph that is being captured is gone, and its work has ended.
    fn keep(&self, kept: Vec<BufferBinding>) -> Outcome;
}
