//! Keeps state readable when the capture of a graph fails.
//!
//! A capture records launches without running them. If it fails, CubeCL marks all that they would have
//! written as failed, though no byte has changed. For weights and state, that mark is taken off again.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cubecl::prelude::{BufferArg, Client, CubeCount, CubeDim};
use cubecl::server::{BufferBinding, Handle, WeakBufferBinding};
use cubestep_kernels::ops::fill::touch;
use rustc_hash::{FxHashMap, FxHashSet};

/// The purpose that a [`Gate`] is held for.
#[derive(Clone, Copy)]
pub(super) enum Holding {
    Wait,
    Capture,
}

/// Keeps our own waits and our own captures apart, on all devices.
///
/// CUDA and ROCm capture in a mode in which a wait on any thread makes both the capture and the wait fail.
pub(super) struct Gate(Holding);

/// How many gates are held for each [`Holding`].
static HELD: Mutex<[usize; 2]> = Mutex::new([0; 2]);
static RELEASED: Condvar = Condvar::new();

/// Locks `mutex`, also if a thread has panicked with the lock. Use it where no panic can leave the
/// data half changed.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gate {
    /// Waits until nothing holds a gate for the other purpose. Other backends need no gate.
    pub fn pass(client: &Client, holding: Holding) -> Option<Self> {
        /// The holder may itself be waiting for this thread, as in a collective, so the wait has a time limit.
        const PATIENCE: Duration = Duration::from_secs(5);
        if !["cuda", "hip"].contains(&client.name()) {
            return None;
        }
        let own = holding as usize;
        let other = 1 - holding as usize;
        // A capture counts at once, so that a stream of waits cannot hold it off.
        let early = usize::from(matches!(holding, Holding::Capture));
        let mut held = locked(&HELD);
        held[own] += early;
        let waited = RELEASED.wait_timeout_while(held, PATIENCE, |held| held[other] > 0);
        waited.unwrap_or_else(PoisonError::into_inner).0[own] += 1 - early;
        Some(Self(holding))
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        locked(&HELD)[self.0 as usize] -= 1;
        RELEASED.notify_all();
    }
}

/// The capture of a graph that is under way.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Capture {
    /// One that CubeCL knows of. It begins with a warm-up, whose work really runs.
    OfCubeCl,
    /// One on a foreign device, with the driver's number for it. It needs no warm-up.
    OfDriver(u64),
}

/// The capture within which a table was uploaded, if any. There an upload is recorded, and may never run.
#[derive(Clone, Copy, Default)]
pub(crate) struct UploadMark(pub Option<Capture>);

impl UploadMark {
    /// Whether that capture has ended, so that the table must be uploaded again.
    pub fn is_void(self, present: Option<Capture>) -> bool {
        self.0.is_some() && self.0 != present
    }
}

/// The allocations that were changed in place within a capture whose outcome is not known.
#[derive(Default)]
pub(crate) struct CaptureLog {
    is_pending: AtomicBool,
    updated: Mutex<FxHashMap<usize, WeakBufferBinding>>,
    /// The allocations that were made within the capture, and so had no contents before it.
    new: Mutex<FxHashSet<usize>>,
}

pub(super) fn id_of(handle: &Handle) -> usize {
    handle.memory.clone().binding().id().value
}

impl CaptureLog {
    pub fn note_update(&self, handle: &Handle) {
        locked(&self.updated).insert(id_of(handle), handle.clone().binding().downgrade());
        self.is_pending.store(true, Ordering::Release);
    }

    pub fn note_new(&self, handle: &Handle) {
        locked(&self.new).insert(id_of(handle));
        self.is_pending.store(true, Ordering::Release);
    }

    /// Notes a write from the host or a fill, if the allocation had contents before the capture.
    pub fn note_write(&self, handle: &Handle) {
        if !locked(&self.new).contains(&id_of(handle)) {
            self.note_update(handle);
        }
    }

    /// Empties the log, and returns what it held.
    pub fn take(&self) -> FxHashMap<usize, WeakBufferBinding> {
        let mut updated = locked(&self.updated);
        locked(&self.new).clear();
        self.is_pending.store(false, Ordering::Release);
        std::mem::take(&mut updated)
    }

    pub fn is_pending(&self) -> bool {
        self.is_pending.load(Ordering::Acquire)
    }

    /// Makes all that an ended capture updated readable. The capture may be the caller's own, so every use of the
    /// device looks for that first.
    pub fn recover(&self, client: &Client) {
        let live = self.take().into_values().filter_map(|binding| binding.upgrade());
        live.for_each(|binding| clear_failure(client, binding));
    }
}

/// Makes a stream of ROCm's work again after a capture has failed.
///
/// HIP goes on refusing all work on such a stream, until another capture has begun and ended there.
/// The failed capture may be the caller's own, of which nothing tells us. So an empty launch on
/// `probe` finds out, before any launch that matters. No other thread may queue work meanwhile.
pub(super) fn revive_stream(client: &Client, probe: &Handle) {
    if client.name() != "hip" || client.is_capturing() {
        return;
    }
    clear_failure(client, probe.clone().binding());
    if client.check([probe]).is_err() && client.graph_prepare().is_ok() {
        // If this fails too, the work that follows reports the stream's state.
        let _started = client.start_capture();
        let _empty_graph = client.stop_capture();
        clear_failure(client, probe.clone().binding());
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
