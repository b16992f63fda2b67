//! Small copies to the host, which go through pinned memory so that queueing them does not wait for the device.

use std::sync::{Arc, Mutex};

use cubestep::adapter::locked;
use cudarc::driver::{CudaEvent, CudaStream, PinnedHostSlice, result};

use crate::server::Outcome;

/// The bytes of the largest such copy.
pub(super) const SMALL: usize = 1 << 16;

/// The blocks of pinned memory that no copy is using.
#[derive(Clone, Default)]
pub(super) struct Spare(Arc<Mutex<Vec<PinnedHostSlice<u8>>>>);

/// A copy that has been queued.
pub(super) struct Download {
    block: Option<PinnedHostSlice<u8>>,
    len: usize,
    end: CudaEvent,
    spare: Spare,
}

impl Download {
    /// # Safety
    ///
    /// There must be `len` bytes at `address` until the copy ends.
    pub unsafe fn start(
        stream: &CudaStream,
        spare: &Spare,
        address: u64,
        len: usize,
    ) -> Outcome<Self> {
        let context = stream.context();
        let block = locked(&spare.0).pop();
        // SAFETY: only bytes that a copy has written are read.
        let block =
            block.map_or_else(|| unsafe { context.alloc_pinned_with_flags(SMALL, 0) }, Ok)?;
        let mut download =
            Self { block: None, len, end: context.new_event(None)?, spare: spare.clone() };
        let bytes = &mut download.block.insert(block).as_mut_slice()?[..len];
        // SAFETY: the block is not used again until `end`.
        unsafe { result::memcpy_dtoh_async(bytes, address, stream.cu_stream()) }?;
        download.end.record(stream)?;
        Ok(download)
    }

    pub fn wait(self) -> Outcome<Vec<u8>> {
        self.end.synchronize()?;
        Ok(self.block.as_ref().ok_or("the copy has no memory")?.as_slice()?[..self.len].to_vec())
    }
}

impl Drop for Download {
    /// The next copy to the block is on the same stream, so it follows this copy.
    fn drop(&mut self) {
        locked(&self.spare.0).extend(self.block.take());
    }
}
