//! Devices whose buffers may be the caller's own memory, which `cubestep-foreign` makes.
//!
//! Two allocations of such a device can be the same memory, so overlaps are found by address.

use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::sync::{Mutex, PoisonError};

use cubecl::client::Client;
use cubecl::server::Handle;

/// The memory of a server that never moves an allocation. The server must have CubeCL's LLVM compiler, and cubestep's
/// feature `llvm` must be on.
///
/// # Safety
///
/// Kernels use the addresses that it gives, for as long as a handle of the allocation lives and for the work that has
/// been queued by then.
pub unsafe trait ForeignMemory: Send + Sync + RefUnwindSafe {
    /// The address of the allocation whose handle has this id, if the allocation has memory.
    fn address_of(&self, id: usize) -> Option<u64>;

    /// Gives the new `handle` the caller's memory at `address`. Only these `bytes` of that memory exist.
    fn attach(&self, handle: &Handle, address: u64, bytes: Range<u64>);

    /// The driver's number for the capture that the server's work now goes into. CubeCL may know nothing of it.
    fn drivers_capture(&self) -> Option<u64> {
        None
    }
}

static MEMORIES: Mutex<Vec<(Client, &'static dyn ForeignMemory)>> = Mutex::new(Vec::new());

pub(crate) fn register(client: &Client, memory: &'static dyn ForeignMemory) {
    MEMORIES.lock().unwrap_or_else(PoisonError::into_inner).push((client.clone(), memory));
}

pub(crate) fn memory_of(client: &Client) -> Option<&'static dyn ForeignMemory> {
    let all = MEMORIES.lock().unwrap_or_else(PoisonError::into_inner);
    all.iter().find(|(own, _)| own.service_id() == client.service_id()).map(|&(_, memory)| memory)
}
