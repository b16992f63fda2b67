//! A device on a server of ours, and the way in for the caller's memory.

mod allocator;
mod properties;

use std::ops::Range;
use std::panic::RefUnwindSafe;

pub use allocator::Allocator;
use cubecl::ir::DeviceProperties;
use cubecl::server::Handle;
use cubestep::adapter::{DeviceExt, ForeignMemory};
use cubestep::{Buffer, DType, Device, ErrorKind};

pub(crate) use properties::properties;

use crate::error::Result;
use crate::server::{Engine, HandleMemory, Owner, SharedRegions, serve};

const DEVICE_TYPE: u16 = 0x7100;

/// An engine of this crate's devices.
pub(crate) trait ForeignEngine: Engine {
    /// The runtime's name, as a device prints it.
    const NAME: &'static str;
    /// What a kernel takes the address of each buffer to be a multiple of.
    const ALIGNMENT: u64;

    /// What tells any thread of a capture that the engine's work goes into.
    fn capture_probe(&self) -> CaptureProbe {
        Box::new(|| None)
    }
}

/// See [`ForeignMemory::drivers_capture`].
pub(crate) type CaptureProbe = Box<dyn Fn() -> Option<u64> + Send + Sync + RefUnwindSafe>;

/// What cubestep asks of a device's server without going through CubeCL.
struct Shortcuts {
    regions: &'static SharedRegions,
    capture_probe: CaptureProbe,
}

// SAFETY: the addresses are those that the regions give.
unsafe impl ForeignMemory for Shortcuts {
    fn address_of(&self, id: usize) -> Option<u64> {
        self.regions.address_of(id)
    }

    fn attach(&self, handle: &Handle, address: u64, bytes: Range<u64>) {
        self.regions.attach(handle, address, bytes);
    }

    fn drivers_capture(&self) -> Option<u64> {
        (self.capture_probe)()
    }
}

#[derive(Clone)]
pub(crate) struct Foreign {
    pub device: Device,
    regions: &'static SharedRegions,
    /// Any handle of the device: it has the identity of the server and of the stream.
    witness: Handle,
    alignment: u64,
}

impl Foreign {
    pub fn open<E: ForeignEngine>(engine: E, properties: DeviceProperties) -> Result<Self> {
        let capture_probe = engine.capture_probe();
        let (client, regions) = serve(engine, DEVICE_TYPE, E::NAME, properties);
        let shortcuts = Box::leak(Box::new(Shortcuts { regions, capture_probe }));
        let device = Device::from_foreign_client(client, shortcuts)?;
        Ok(Self { witness: device.client().empty(4), device, regions, alignment: E::ALIGNMENT })
    }

    pub fn is(&self, device: &Device) -> bool {
        device.client().service_id() == self.witness.service
    }

    /// The addresses of `len` elements from `address` on, if a buffer can hold them.
    pub fn span(&self, address: u64, dtype: DType, len: usize) -> Result<Range<u64>> {
        let size = (len as u64).saturating_mul(dtype.size() as u64);
        let limit = self.device.max_buffer_bytes();
        if size > limit {
            return Err(ErrorKind::TooLarge {
                name: "the memory's size in bytes".into(),
                size,
                limit,
            }
            .into());
        }
        let is_address = (1..=isize::MAX as u64).contains(&address)
            && address.is_multiple_of(dtype.size() as u64);
        if len > 0 && !is_address {
            let found = format!("{address:#x}");
            let expected = format!("the address of an {dtype}");
            return Err(ErrorKind::Mismatch { name: "the pointer".into(), found, expected }.into());
        }
        Ok(address..address + size)
    }

    /// A buffer of the elements in `span`.
    ///
    /// # Safety
    ///
    /// The engine must be able to use the words that `span` touches whenever work on the buffer runs.
    pub unsafe fn wrap(
        &self,
        span: Range<u64>,
        dtype: DType,
        owner: Option<Owner>,
    ) -> Result<Buffer> {
        if span.is_empty() {
            return Ok(Buffer::adopt(&self.device, self.witness.clone(), dtype, &[0], &[1])?);
        }
        // Kernels find a vector's boundary by the index of an element, so the handle begins at such a boundary.
        let address = span.start / self.alignment * self.alignment;
        let bytes = span.start - address..span.end - address;
        if owner.is_none() {
            // SAFETY: the span has been checked, and the caller has promised the rest.
            return Ok(unsafe { self.device.buffer_at(address, bytes, dtype) }?);
        }
        let handle =
            Handle::new(self.witness.service, self.witness.stream, bytes.end.next_multiple_of(4));
        let mut regions = self.regions.lock();
        regions.make_room(bytes.end);
        regions.insert(
            handle.memory.clone(),
            Ok(HandleMemory { address, bytes: bytes.clone(), owner, is_pooled: false }),
        );
        drop(regions);
        let len = (span.end - span.start) as usize / dtype.size();
        Ok(Buffer::adopt(&self.device, handle.offset_start(bytes.start), dtype, &[len], &[1])?)
    }

    /// The address of `buffer`'s first element.
    pub fn address(&self, buffer: &Buffer) -> Result<u64> {
        if !self.is(buffer.device()) {
            return Err(ErrorKind::ForeignDevice { name: "the buffer".into() }.into());
        }
        let no_memory = || ErrorKind::Device { reason: "the buffer has no memory".into() }.into();
        self.device.address_in(buffer).ok_or_else(no_memory)
    }
}
