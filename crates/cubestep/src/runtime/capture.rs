//! Keeps state readable when the capture of a graph fails.
//!
//! A capture records launches without running them. If it fails, CubeCL marks all that they would have
//! written as failed, though no byte has changed. For weights and state, that mark is taken off again.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError, RwLock};

use cubecl::prelude::{BufferArg, Client, CubeCount, CubeDim};
use cubecl::server::{BufferBinding, Handle, WeakBufferBinding};
use cubestep_kernels::ops::fill::touch;
use rustc_hash::FxHashMap;

/// CUDA and ROCm capture in a mode in which any thread's wait fails the capture, and fails itself. So our
/// own waits, on whichever device, share this lock, and our own captures take it alone.
pub(crate) static GATE: RwLock<()> = RwLock::new(());

/// The allocations that were updated in place within a capture whose outcome is not known.
#[derive(Default)]
pub(crate) struct CaptureLog {
    is_pending: AtomicBool,
    updated: Mutex<FxHashMap<usize, WeakBufferBinding>>,
}

impl CaptureLog {
    pub fn note(&self, handle: &Handle) {
        let binding = handle.clone().binding();
        let mut updated = self.updated.lock().unwrap_or_else(PoisonError::into_inner);
        updated.insert(binding.claim_key().0.value, binding.downgrade());
        self.is_pending.store(true, Ordering::Release);
    }

    /// Empties the log, and returns what it held.
    pub fn take(&self) -> FxHashMap<usize, WeakBufferBinding> {
        let mut updated = self.updated.lock().unwrap_or_else(PoisonError::into_inner);
        self.is_pending.store(false, Ordering::Release);
        std::mem::take(&mut updated)
    }

    /// Once the capture has ended, makes all that it updated readable. The capture may be the caller's own,
    /// so every use of the device calls this first.
    pub fn recover(&self, client: &Client) {
        if self.is_pending.load(Ordering::Acquire) && !client.is_capturing() {
            let live = self.take().into_values().filter_map(|binding| binding.upgrade());
            live.for_each(|binding| clear_failure(client, binding));
        }
    }
}

/// Makes an allocation readable again, after a launch that would have written it did not run.
///
/// CubeCL takes its mark of failure off whatever a later launch is declared to write.
pub(crate) fn clear_failure(client: &Client, binding: BufferBinding) {
    // SAFETY: with a count of 0 the kernel touches no memory.
    unsafe {
        let out = BufferArg::from_raw_parts_binding(binding, 0);
        touch::launch_unchecked(client, CubeCount::Static(1, 1, 1), CubeDim::new_1d(1), out, 0);
    }
}
