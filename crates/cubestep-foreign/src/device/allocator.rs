//! The caller's own source of memory.

/// Gives a device all the memory that it needs, so that a framework which caches memory can count it and reuse it.
///
/// # Safety
///
/// Each block must begin at a multiple of 64 bytes on the host, and of 256 on a GPU. The device must be able to use
/// the block from the work that is queued next, until its owner is dropped and the work queued by then has ended.
pub unsafe trait Allocator: Send + Sync + 'static {
    /// The address of a block of `bytes`, and its owner. Or else the reason why there is none.
    ///
    /// It is called on the device's own thread, and must not call cubestep. Any thread may drop the owner.
    fn allocate(&self, bytes: usize) -> Result<(u64, Box<dyn Send>), String>;
}
