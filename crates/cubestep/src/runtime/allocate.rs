//! New buffers, and where CubeCL is asked to put them.
//!
//! Every page of CubeCL's pool is as large as the largest allocation so far. One large buffer in that pool
//! would make each later page as large, so large buffers get device memory of their own.

use cubecl::MemoryScope;

use super::buffer::Buffer;
use super::device::Device;
use crate::check;
use crate::dtype::{DType, Element};
use crate::error::{self, Checked, ErrorKind, Result, named};

/// Who a buffer is for, which decides whether it comes from the pool.
#[derive(Clone, Copy)]
pub(crate) enum Placement {
    /// For the length of one call. It always comes from the pool, which is quickest.
    Temporary,
    /// For the caller. It comes from the pool if it fits the pool's smallest page.
    Caller,
    /// For a cache that may soon be replaced. It comes from the pool of small allocations if it fits there.
    Cached,
    /// For an optimizer. It never comes from the pool, where a graph that used the buffer would tie up its whole
    /// page.
    Held,
}

impl Placement {
    /// A capture can allocate only what its warm-up left behind, and only the pool keeps that.
    fn is_pooled(self, bytes: usize, is_capturing: bool) -> bool {
        match self {
            Self::Temporary => true,
            Self::Caller => is_capturing || bytes <= 1 << 20,
            Self::Cached => is_capturing || bytes <= 1 << 16,
            Self::Held => false,
        }
    }
}

impl Buffer {
    /// Copies `values` to a new buffer.
    pub fn from_slice<T: Element>(device: &Device, values: &[T]) -> Result<Self> {
        named("from_slice", || Self::upload(device, values, Placement::Caller))
    }

    /// A new buffer of any float type, with the nearest numbers to `values`.
    pub fn from_f32(device: &Device, dtype: DType, values: &[f32]) -> Result<Self> {
        named("from_f32", || {
            let buffer = Self::allocate(device, dtype, values.len(), Placement::Caller)?;
            buffer.copy_from_f32(values).map(|()| buffer)
        })
    }

    /// A new buffer of `len` f32 zeros.
    pub fn zeros(device: &Device, len: usize) -> Result<Self> {
        Self::filled(device, len, 0.0f32)
    }

    /// A new buffer that holds `value` `len` times.
    pub fn filled<T: Element>(device: &Device, len: usize, value: T) -> Result<Self> {
        named("filled", || {
            let buffer = Self::allocate(device, T::DTYPE, len, Placement::Caller)?;
            buffer.set_all(value).map(|()| buffer)
        })
    }

    /// A buffer with undefined contents, which must be written before it is handed out.
    pub(crate) fn allocate(
        device: &Device,
        dtype: DType,
        len: usize,
        placement: Placement,
    ) -> Checked<Self> {
        let bytes = (len as u64).saturating_mul(dtype.size() as u64);
        check::at_most("the buffer's size in bytes", bytes, device.max_buffer_bytes())?;
        // wgpu binds whole words, and at least one element of a kernel's widest type.
        let size = (bytes as usize).next_multiple_of(4).max(16);
        let handle = device.exclusive(|client| {
            let is_capturing = device.is_capturing();
            let handle = match placement.is_pooled(size, is_capturing) {
                true => client.empty(size),
                false => device.dedicated(size),
            };
            if is_capturing {
                device.captures().note_new(&handle);
            }
            match client.check([&handle]) {
                Ok(()) => Ok(handle),
                Err(error) => Err(ErrorKind::OutOfMemory { bytes, reason: error::reason(&error) }),
            }
        })?;
        Ok(Self::new(device, handle, dtype, len))
    }

    pub(crate) fn upload<T: Element>(
        device: &Device,
        values: &[T],
        placement: Placement,
    ) -> Checked<Self> {
        let buffer = Self::allocate(device, T::DTYPE, values.len(), placement)?;
        buffer.copy_from(values).map(|()| buffer)
    }

    /// Zeros for an optimizer to hold.
    pub(crate) fn zeroed(device: &Device, dtype: DType, len: usize) -> Checked<Self> {
        let buffer = Self::allocate(device, dtype, len, Placement::Held)?;
        buffer.set_all(0u32).map(|()| buffer)
    }
}

impl Device {
    /// Refuses `bytes` that the device has no room for, before any time or host memory goes into planning.
    pub(crate) fn check_room(&self, bytes: u64) -> Checked {
        // Where a driver does not state its memory, 1 TiB is above that of any card.
        let capacity = self.client().properties().memory.max_memory().unwrap_or(1 << 40);
        // The CPU would grant more than it has, and the system would then end the process.
        let in_use = match self.limits().is_cpu && bytes > 1 << 24 {
            true => self.client().memory_report(MemoryScope::Device).usage().bytes_in_use,
            false => 0,
        };
        if bytes.saturating_add(in_use) <= capacity {
            return Ok(());
        }
        Err(ErrorKind::OutOfMemory {
            bytes,
            reason: format!(
                "the device has at most {capacity} bytes, of which {in_use} are known to be in use"
            ),
        })
    }

    /// Calls `task` with a scratch buffer of `len` f32, which it may use within one list of launches.
    ///
    /// The allocation is kept for the next call, so that a warm operation allocates nothing. If `task` fails, the
    /// allocation is dropped, since CubeCL may have marked it as failed.
    pub(crate) fn with_scratch(
        &self,
        len: usize,
        task: impl FnOnce(&Buffer) -> Checked,
    ) -> Checked {
        const KEPT_BYTES: u64 = 4 << 20;
        let kept = self.scratch().take();
        let sizes = (len * size_of::<f32>()) as u64..=self.max_buffer_bytes();
        let scratch = match kept.filter(|handle| sizes.contains(&handle.size())) {
            Some(handle) => Buffer::of_handle(self, handle, DType::F32)?.view(0..len),
            None => Buffer::allocate(self, DType::F32, len, Placement::Caller)?,
        };
        task(&scratch)?;
        *self.scratch() = Some(scratch.allocation().handle().clone())
            .filter(|handle| handle.size() <= KEPT_BYTES);
        Ok(())
    }
}
