//! A device whose memory is the framework's.

use std::ops::Range;

use cubecl::client::Client;

use crate::dtype::DType;
use crate::error::{Result, named};
use crate::runtime::{Buffer, Device, ForeignMemory};

/// What an adapter can do with a [`Device`].
pub trait DeviceExt: Sized {
    /// A *foreign* device, which is on a server whose allocations may overlap, as those of `cubestep-foreign` do.
    fn from_foreign_client(client: Client, memory: &'static dyn ForeignMemory) -> Result<Self>;

    /// A buffer of the `bytes` of the caller's memory at `address`. The device must be foreign.
    ///
    /// # Safety
    ///
    /// `address` must have the device's alignment, and `bytes` must be whole elements that fit one buffer. The device
    /// must be able to use the words that they touch whenever work on the buffer runs.
    unsafe fn buffer_at(&self, address: u64, bytes: Range<u64>, dtype: DType) -> Result<Buffer>;

    /// The address of the first element of `buffer`, if that is a buffer of this device and the device is foreign.
    fn address_in(&self, buffer: &Buffer) -> Option<u64>;

    /// Whether the device's work now goes into the capture of a graph, be it CubeCL's or the driver's.
    fn is_capturing(&self) -> bool;
}

impl DeviceExt for Device {
    fn from_foreign_client(client: Client, memory: &'static dyn ForeignMemory) -> Result<Self> {
        Self::from_foreign_client(client, memory)
    }

    unsafe fn buffer_at(&self, address: u64, bytes: Range<u64>, dtype: DType) -> Result<Buffer> {
        // SAFETY: the caller makes the same promise.
        named("wrap", || unsafe { Buffer::of_callers_memory(self, address, bytes, dtype) })
    }

    fn address_in(&self, buffer: &Buffer) -> Option<u64> {
        let is_own = buffer.device().client().service_id() == self.client().service_id();
        buffer.foreign_address().filter(|_| is_own)
    }

    fn is_capturing(&self) -> bool {
        Self::is_capturing(self)
    }
}
