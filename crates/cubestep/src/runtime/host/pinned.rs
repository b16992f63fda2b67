//! Memory that CUDA's copy engines reach by themselves.

use std::ptr::{self, null_mut};

use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as RELAXED;
use cudarc::driver::sys::{self, CUcontext};
use cudarc::driver::{DriverError, result};

use crate::error::{Checked, ErrorKind};
use crate::runtime::device::Device;

pub(in crate::runtime) fn failure(error: DriverError) -> ErrorKind {
    ErrorKind::Device { reason: error.to_string() }
}

/// The CUDA context of a device. Like the device, it lasts as long as the process.
#[derive(Clone, Copy)]
pub(in crate::runtime) struct Context(usize);

impl Context {
    /// `None` unless `device` runs on CUDA under Linux. Windows gathers launches before it submits them, so there a
    /// kernel could wait for a copy that has not been sent.
    pub fn of(device: &Device) -> Checked<Option<Self>> {
        if !cfg!(target_os = "linux") || !["cuda", "foreign-cuda"].contains(&device.client().name())
        {
            return Ok(None);
        }
        // The device's thread has had the context since its first allocation.
        device.exclusive(|_| {
            let current = result::ctx::get_current().map_err(failure)?;
            Ok(current.map(|context| Self(context.expose_provenance())))
        })
    }

    /// Runs `task` in this context, on any thread, and without disturbing another thread's capture of a graph.
    pub fn enter<T>(self, task: impl FnOnce() -> Result<T, DriverError>) -> Result<T, DriverError> {
        let context: CUcontext = ptr::with_exposed_provenance_mut(self.0);
        let mut mode = RELAXED;
        // SAFETY: the context exists, and the thread gets its own context and mode back.
        unsafe {
            sys::cuCtxPushCurrent_v2(context).result()?;
            let relaxed = sys::cuThreadExchangeStreamCaptureMode(&mut mode).result();
            let outcome = relaxed.and_then(|()| {
                let outcome = task();
                sys::cuThreadExchangeStreamCaptureMode(&mut mode).result().and(outcome)
            });
            sys::cuCtxPopCurrent_v2(&mut null_mut()).result().and(outcome)
        }
    }
}

pub(super) struct Block {
    context: Context,
    address: usize,
    words: usize,
}

impl Block {
    pub fn new(context: Context, words: usize) -> Result<Self, DriverError> {
        // SAFETY: the memory is set before it is read.
        let pointer = context.enter(|| unsafe { result::malloc_host(4 * words.max(1), 0) })?;
        // SAFETY: the memory has just been allocated with this size.
        unsafe { pointer.cast::<u32>().write_bytes(0, words) };
        Ok(Self { context, address: pointer.expose_provenance(), words })
    }

    pub fn address(&self) -> usize {
        self.address
    }

    /// # Safety
    ///
    /// No copy may be under way on the words.
    pub unsafe fn words(&mut self) -> &mut [u32] {
        let first = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: the block owns these words, which have been set.
        unsafe { std::slice::from_raw_parts_mut(first, self.words) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let pointer = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: whoever queues a copy keeps the block until that copy has ended. Freeing fails only with the context.
        let _freed = self.context.enter(|| unsafe { result::free_host(pointer) });
    }
}
