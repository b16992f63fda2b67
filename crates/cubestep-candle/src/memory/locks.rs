//! The locks of candle's storages.
//!
//! candle's operations take their operands' locks in any order. So a thread that waits for one
//! lock while it keeps readers out of another can deadlock with them. Nothing here does that.

use candle_core::{StorageMutRef, StorageRef, Tensor};

/// The locks of the tensors that a call writes, and of those that it reads.
pub(super) struct Held<'a> {
    pub written: Vec<StorageMutRef<'a>>,
    pub read: Vec<StorageRef<'a>>,
}

/// Locks the first `written` of `tensors` for writing, and the rest for reading. If other threads
/// are in the way, it keeps no lock, and returns the positions of the tensors that they use.
pub(super) fn try_lock_all(tensors: &[Tensor], written: usize) -> Result<Held<'_>, Vec<usize>> {
    // Finding a lock waits for its writer, so all are found before any is taken.
    let locks: Vec<_> =
        tensors.iter().map(|tensor| StorageRef::rwlock(&tensor.storage_and_layout().0)).collect();
    let mut held = Held { written: Vec::new(), read: Vec::new() };
    let mut busy = Vec::new();
    for (position, lock) in locks.into_iter().enumerate() {
        let taken = if position < written {
            lock.try_write().map(|guard| held.written.push(guard))
        } else {
            lock.try_read_recursive().map(|guard| held.read.push(guard))
        };
        if taken.is_none() {
            busy.push(position);
        }
    }
    if busy.is_empty() { Ok(held) } else { Err(busy) }
}

/// Locks `tensors` for reading, as candle's operations do. The tensors may share storages.
#[cfg(feature = "cuda")]
pub(super) fn read_all<'a>(tensors: &[&'a Tensor]) -> Vec<StorageRef<'a>> {
    let locks: Vec<_> =
        tensors.iter().map(|&tensor| StorageRef::rwlock(&tensor.storage_and_layout().0)).collect();
    // A plain `read` would queue behind a writer, which may be waiting for our own earlier guard.
    locks.into_iter().map(|lock| lock.read_recursive()).collect()
}

/// Locks `tensor` for writing. The caller must hold no other lock.
#[cfg(feature = "cuda")]
pub(super) fn write(tensor: &Tensor) -> StorageMutRef<'_> {
    let lock = StorageRef::rwlock(&tensor.storage_and_layout().0);
    lock.write()
}

/// The error for a storage of another kind than its tensor was checked to have.
pub(super) fn unexpected() -> candle_core::Error {
    candle_core::Error::msg("a tensor's storage does not have the tensor's type and device")
}
