//! A CubeCL server on mock [`Hardware`]. It has one stream, no pool and no graphs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use cubecl::CubeKernel;
use cubecl::bytes::Bytes;
use cubecl::client::Client;
use cubecl::future::DynFut;
use cubecl::ir::TargetProperties;
use cubecl::profile::ProfileDuration;
use cubecl_common::device::{DeviceId, DeviceService, ServerUtilitiesHandle, ServiceId};
use cubecl_environment::backtrace::BackTrace;
use cubecl_environment::stream::StreamId;
use cubecl_server::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_server::dry_run::LaunchMode;
use cubecl_server::logging::ServerLogger;
use cubecl_server::memory_management::{
    ManagedMemoryHandle, MemoryAllocationMode, MemoryPoolKind, MemoryPoolReport, MemoryPoolsReport,
    MemoryUsage, StreamMemoryReport,
};
use cubecl_server::server::*;
use cubecl_server::storage::{BytesResource, BytesStorage, ManagedResource};
use cubestep::Device;

use super::profile::Profile;

/// What does a server's work, at once.
pub trait Hardware: Send + 'static {
    fn allocate(&mut self, memory: ManagedMemoryHandle, size: u64) -> Result<(), String>;

    /// The bytes of the allocations that something still holds.
    fn bytes_in_use(&self) -> u64 {
        0
    }

    /// Fails if the work that should have written any of `buffers` has failed.
    fn check(&mut self, buffers: &[BufferBinding]) -> Result<(), String>;

    fn read(&mut self, buffer: &BufferBinding) -> Result<Vec<u8>, String>;

    fn write(&mut self, buffer: &BufferBinding, bytes: &[u8]);

    /// # Safety
    ///
    /// The kernel must stay within its arguments.
    unsafe fn launch(
        &mut self,
        kernel: &dyn CubeKernel,
        cubes: CubeCount,
        arguments: KernelArguments,
    );
}

pub fn open(profile: Profile, hardware: impl Hardware) -> cubestep::Result<Device> {
    // A type of device that no runtime has, so that this one gets a thread of its own.
    const TYPE: u16 = 0x7000;
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let id = DeviceId::new(TYPE, NEXT.fetch_add(1, Ordering::Relaxed));
    let (utilities, _) = ServerUtilities::init(
        ServiceId::of::<Offline>(id),
        profile.runtime,
        profile.properties(),
        TargetProperties::default(),
        Arc::new(ServerLogger::default()),
        ContiguousMemoryLayoutPolicy::new(256),
    );
    let server = Offline { utilities: Arc::new(utilities), hardware: Box::new(hardware) };
    Device::from_client(Client::init(id, server))
}

struct Offline {
    utilities: Arc<ServerUtilities>,
    hardware: Box<dyn Hardware>,
}

impl std::fmt::Debug for Offline {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Offline")
    }
}

fn failure(reason: impl Into<String>) -> ServerError {
    ServerError::Generic { reason: reason.into(), backtrace: BackTrace::default() }
}

impl Server for Offline {
    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.utilities.clone()
    }

    fn initialize_memory(
        &mut self,
        memory: ManagedMemoryHandle,
        size: u64,
        _: StreamId,
    ) -> Result<(), ServerError> {
        self.hardware.allocate(memory, size).map_err(failure)
    }

    fn check(&mut self, handles: Vec<BufferBinding>, _: StreamId) -> Result<(), ServerError> {
        self.hardware.check(&handles).map_err(failure)
    }

    fn read(
        &mut self,
        copies: Vec<CopyDescriptor>,
        _: StreamId,
    ) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        let read = |copy: &CopyDescriptor| {
            self.hardware.read(&copy.handle).map(Bytes::from_bytes_vec).map_err(failure)
        };
        Box::pin(std::future::ready(copies.iter().map(read).collect()))
    }

    fn write(&mut self, copies: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {
        copies.iter().for_each(|(copy, bytes)| self.hardware.write(&copy.handle, bytes));
    }

    fn sync(
        &mut self,
        handles: Vec<BufferBinding>,
        stream: StreamId,
    ) -> DynFut<Result<(), ServerError>> {
        Box::pin(std::future::ready(self.check(handles, stream)))
    }

    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        cubes: CubeCount,
        arguments: KernelArguments,
        _: StreamId,
        _: LaunchMode,
    ) {
        // SAFETY: the caller makes the same promise.
        unsafe { self.hardware.launch(&*kernel, cubes, arguments) }
    }

    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn memory_report(&mut self, stream: StreamId) -> Option<StreamMemoryReport> {
        let holding = |bytes| MemoryPoolReport {
            kind: MemoryPoolKind::Direct,
            usage: MemoryUsage { bytes_in_use: bytes, bytes_reserved: bytes, ..Default::default() },
            pages: 0,
            pages_peak: 0,
            pages_unmapped: 0,
            largest_alloc: 0,
        };
        let (persistent, dedicated) = (holding(0), holding(self.hardware.bytes_in_use()));
        let pools = MemoryPoolsReport { dynamic: Vec::new(), persistent, dedicated };
        Some(StreamMemoryReport { stream, pools, auxiliary: Vec::new() })
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        Err(failure("nothing is timed here"))
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        _: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        Err(ProfileError::from(&failure("nothing is timed here")))
    }

    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {}
}

impl ServerCommunication for Offline {}

impl ServerStorage for Offline {
    type Storage = BytesStorage;

    fn get_resource(
        &mut self,
        _: BufferBinding,
        _: StreamId,
    ) -> Result<ManagedResource<BytesResource>, ServerError> {
        Err(failure("no memory is handed out here"))
    }
}

impl DeviceService for Offline {
    fn init(_: DeviceId) -> Self {
        unreachable!("`open` registers each server")
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}
