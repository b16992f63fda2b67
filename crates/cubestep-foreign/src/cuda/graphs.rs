//! Work that goes into a graph: a recording of the device's own, or a capture that the caller has begun.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cubecl_server::server::BufferBinding;
use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as RELAXED;
use cudarc::driver::sys::{self, CUgraphExec, CUstream};
use cudarc::driver::{CudaSlice, CudaStream, DriverError, result};

use super::capture::{Capture, capture_on};
use super::memory::Unused;
use crate::server::{Graphs, Outcome, Replay};

/// The caller's stream, and two that last as long as the process. cudarc does not know of those two, since a second
/// stream would make it track each of the caller's slices.
pub(super) struct Streams {
    pub callers: Arc<CudaStream>,
    /// Captures the device's own recordings, so that the caller's stream stays free meanwhile.
    recording: CUstream,
    /// Does at once what must not become part of a graph.
    immediate: CUstream,
    is_recording: AtomicBool,
    pub unused: Unused,
}

// SAFETY: the driver's handles are valid on any thread.
unsafe impl Send for Streams {}
// SAFETY: the driver lets several threads use a stream at once.
unsafe impl Sync for Streams {}

impl Streams {
    pub fn new(callers: Arc<CudaStream>) -> Result<Self, DriverError> {
        callers.context().bind_to_thread()?;
        Ok(Self {
            callers,
            recording: result::stream::create(StreamKind::NonBlocking)?,
            immediate: result::stream::create(StreamKind::NonBlocking)?,
            is_recording: AtomicBool::new(false),
            unused: Unused::default(),
        })
    }

    /// Makes this thread fit to call the driver, even while another thread captures.
    pub fn bind(&self) -> Result<(), DriverError> {
        self.callers.context().bind_to_thread()?;
        let mut mode = RELAXED;
        // SAFETY: the call only swaps the thread's mode with this one. The thread is the device's own.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result()
    }

    /// The stream that takes launches and writes.
    pub fn target(&self) -> CUstream {
        match self.is_recording.load(Ordering::Acquire) {
            true => self.recording,
            false => self.callers.cu_stream(),
        }
    }

    /// The capture that launches and writes go into, if any.
    pub fn capture(&self) -> Option<Capture> {
        // SAFETY: all the streams are of this context, and none is ever destroyed.
        unsafe { capture_on(self.callers.context(), self.target()) }
    }

    /// Frees the memory that nothing uses, unless a graph is being captured. The thread must be [bound](Self::bind).
    pub fn free_unused(&self) {
        if !self.unused.is_empty() && self.capture().is_none() {
            self.unused.free();
        }
    }

    /// Memory that exists at once, with its address. On a capturing stream, only each replay would allocate it.
    pub fn allocate_now(&self, bytes: usize) -> Outcome<(u64, CudaSlice<u8>)> {
        // SAFETY: the slice is the only owner of the new memory, which it frees in the way that fits the context.
        unsafe {
            let address = match self.callers.context().has_async_alloc() {
                true => result::malloc_async(self.immediate, bytes)?,
                false => result::malloc_sync(bytes)?,
            };
            let slice = self.callers.upgrade_device_ptr(address, bytes);
            result::stream::synchronize(self.immediate)?;
            Ok((address, slice))
        }
    }

    /// The address of a copy of `bytes` on the device, which the graph of `capture` keeps.
    pub fn stage(&self, capture: Capture, bytes: &[u8]) -> Outcome<u64> {
        let (address, slice) = self.allocate_now(bytes.len())?;
        capture.keep(self.unused.owner_of(slice))?;
        // SAFETY: the memory has this size, and the copy ends here.
        unsafe {
            result::memcpy_htod_async(address, bytes, self.immediate)?;
            result::stream::synchronize(self.immediate)?;
        }
        Ok(address)
    }
}

/// A graph that can be launched.
struct Executable(CUgraphExec, Arc<CudaStream>);

// SAFETY: the driver's handles are valid on any thread.
unsafe impl Send for Executable {}

impl Executable {
    fn launch(&self) -> Outcome {
        self.1.context().bind_to_thread()?;
        // SAFETY: the graph keeps the device's own memory, and whoever replays it has promised the caller's.
        Ok(unsafe { result::graph::launch(self.0, self.1.cu_stream()) }?)
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        let context = self.1.context();
        context.record_err(context.bind_to_thread());
        // SAFETY: nothing else has the handle. The driver lets any launches end first.
        context.record_err(unsafe { result::graph::exec_destroy(self.0) });
    }
}

impl Graphs for Streams {
    fn is_capturing(&self) -> bool {
        self.capture().is_some()
    }

    fn begin(&self) -> Outcome {
        self.bind()?;
        // SAFETY: the stream is never destroyed.
        unsafe { result::stream::begin_capture(self.recording, RELAXED) }?;
        self.is_recording.store(true, Ordering::Release);
        Ok(())
    }

    fn end(&self) -> Outcome<Replay> {
        self.is_recording.store(false, Ordering::Release);
        let mut handle = std::ptr::null_mut();
        // SAFETY: each handle comes from the call before it. What the graph keeps, its executable form keeps too.
        let executable = unsafe {
            let graph = result::stream::end_capture(self.recording)?;
            let made = sys::cuGraphInstantiateWithFlags(&mut handle, graph, 0).result();
            let made = made.map(|()| Executable(handle, self.callers.clone()));
            result::graph::destroy(graph).and(made)?
        };
        Ok(Box::new(move || executable.launch()))
    }

    fn keep(&self, kept: Vec<BufferBinding>) -> Outcome {
        self.capture().map_or(Ok(()), |capture| capture.keep(Box::new(kept)))
    }
}
