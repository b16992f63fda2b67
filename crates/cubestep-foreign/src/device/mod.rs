//! A device on a server of ours, and the way in for the caller's memory.

mod properties;

use std::ops::Range;
use std::sync::Mutex;

use cubecl::ir::DeviceProperties;
use cubecl::server::Handle;
use cubestep::adapter::{DeviceExt, locked};
use cubestep::{Buffer, DType, Device, ErrorKind};

pub(crate) use properties::properties;

use crate::error::Result;
use crate::server::{Engine, HandleMemory, Owner, Regions, serve};

const DEVICE_TYPE: u16 = 0x7100;

/// An engine of this crate's devices.
pub(crate) trait ForeignEngine: Engine {
    /// The runtime's name, as a device prints it.
    const NAME: &'static str;
    /// What a kernel takes the address of each buffer to be a multiple of.
    const ALIGNMENT: u64;
}

#[derive(Clone)]
pub(crate) struct Foreign {
    pub device: Device,
    regions: &'static Mutex<Regions>,
    /// Any handle of the device: it has the identity of the server and of the stream.
    witness: Handle,
    alignment: u64,
}

impl Foreign {
    pub fn open<E: ForeignEngine>(engine: E, properties: DeviceProperties) -> Result<Self> {
        let (client, regions) = serve(engine, DEVICE_TYPE, E::NAME, properties);
        let locator = move |id| locked(regions).address_of(id).map(|address| address as usize);
        let device = Device::from_foreign_client(client, Box::leak(Box::new(locator)))?;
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
        let handle =
            Handle::new(self.witness.service, self.witness.stream, bytes.end.next_multiple_of(4));
        let mut regions = locked(self.regions);
        regions.make_room(if owner.is_some() { bytes.end } else { 0 });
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
        let (handle, offset) = buffer.handle();
        if !self.is(buffer.device()) {
            return Err(ErrorKind::ForeignDevice { name: "the buffer".into() }.into());
        }
        let address = locked(self.regions).address(&handle.clone().binding());
        let address = address.map_err(|error| ErrorKind::Device { reason: error.to_string() })?;
        Ok(address + (offset * buffer.dtype().size()) as u64)
    }
}
