//! A device on a server of ours, and the way in for the caller's memory.

use std::ops::Range;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};

use cubecl::client::Client;
use cubecl::ir::{DeviceProperties, TargetProperties};
use cubecl::server::Handle;
use cubecl_common::device::{DeviceId, ServiceId};
use cubecl_server::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_server::logging::ServerLogger;
use cubecl_server::server::ServerUtilities;
use cubestep::adapter::DeviceExt;
use cubestep::{Buffer, DType, Device, ErrorKind};

use super::engine::Engine;
use super::serving::Serving;
use crate::error::Result;
use crate::regions::{Owner, Region, Regions, locked};

/// Like each of CubeCL's servers, ours lasts as long as the process.
#[derive(Clone)]
pub(crate) struct Foreign {
    pub device: Device,
    regions: &'static Mutex<Regions>,
    /// Any handle of the device: it has the identity of the server and of the stream.
    witness: Handle,
    alignment: u64,
}

impl Foreign {
    pub fn open<E: Engine>(engine: E, properties: DeviceProperties) -> Result<Self> {
        // A type of device that no runtime has, so that each server gets a thread of its own.
        const TYPE: u16 = 0x7100;
        static NEXT: AtomicU16 = AtomicU16::new(0);
        let id = DeviceId::new(TYPE, NEXT.fetch_add(1, Ordering::Relaxed));
        let (utilities, _) = ServerUtilities::init(
            ServiceId::of::<Serving<E>>(id),
            E::NAME,
            properties.clone(),
            TargetProperties::default(),
            Arc::new(ServerLogger::default()),
            ContiguousMemoryLayoutPolicy::new(256),
        );
        let regions: &'static Mutex<Regions> = Box::leak(Box::default());
        let client = Client::init(id, Serving::new(engine, regions, properties, utilities));
        let locator = move |id| locked(regions).address_of(id).map(|address| address as usize);
        let device = Device::from_foreign_client(client, Box::leak(Box::new(locator)))?;
        Ok(Self { witness: device.client().empty(4), device, regions, alignment: E::ALIGNMENT })
    }

    pub fn is(&self, device: &Device) -> bool {
        device.client().service_id() == self.witness.service
    }

    /// The addresses of `len` elements from `address` on, if a buffer can hold them.
    pub fn span(&self, address: u64, dtype: DType, len: usize) -> Result<Range<u64>> {
        let (size, limit) =
            ((len as u64).saturating_mul(dtype.size() as u64), self.device.max_buffer_bytes());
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
            let (found, expected) = (format!("{address:#x}"), format!("the address of an {dtype}"));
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
            Ok(Region { address, bytes: bytes.clone(), owner, is_pooled: false }),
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
