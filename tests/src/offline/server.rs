//! A CubeCL server with no memory and no hardware. It shows each launch to a callback, and reads zeros.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::Result;
use cubecl::CubeKernel;
use cubecl::bytes::Bytes;
use cubecl::client::Client;
use cubecl::future::DynFut;
use cubecl::ir::features::{AtomicUsage, Features, Plane, TypeUsage};
use cubecl::ir::{
    AddressType, DeviceIdentity, DeviceProperties, ElemType, FloatKind, HardwareProperties,
    IntKind, MemoryDeviceProperties, TargetProperties, Type, UIntKind,
};
use cubecl::profile::{ProfileDuration, TimingMethod};
use cubecl_common::device::{DeviceId, DeviceService, ServerUtilitiesHandle, ServiceId};
use cubecl_environment::backtrace::BackTrace;
use cubecl_environment::stream::StreamId;
use cubecl_server::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_server::dry_run::LaunchMode;
use cubecl_server::logging::ServerLogger;
use cubecl_server::memory_management::{
    ManagedMemoryHandle, ManagedMemoryId, MemoryAllocationMode, StreamMemoryReport,
};
use cubecl_server::server::*;
use cubecl_server::storage::{BytesResource, BytesStorage, ManagedResource};
use cubestep::Device;

/// What the device says of itself.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// CubeCL's name for the runtime.
    pub runtime: &'static str,
    pub max_bindings: u32,
    /// Whether it has 64-bit indices.
    pub wide: bool,
    /// The width of a plane, if it has plane operations and float atomics.
    pub plane: Option<u32>,
    pub has_f16: bool,
    /// Whether there is a card behind the driver.
    pub has_card: bool,
    /// The size above which an allocation fails.
    pub capacity: u64,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            runtime: "offline",
            max_bindings: 1024,
            wide: true,
            plane: Some(32),
            has_f16: true,
            has_card: true,
            capacity: u64::MAX,
        }
    }
}

impl Profile {
    fn properties(&self) -> DeviceProperties {
        let hardware = HardwareProperties {
            load_width: 128,
            vector_register_count: None,
            plane_size_min: self.plane.unwrap_or(32),
            plane_size_max: self.plane.unwrap_or(32),
            max_bindings: self.max_bindings,
            max_shared_memory_size: 32 << 10,
            max_cube_count: (65_535, 65_535, 65_535),
            max_units_per_cube: 1024,
            max_cube_dim: (1024, 1024, 64),
            num_streaming_multiprocessors: None,
            num_tensor_cores: None,
            min_tensor_cores_dim: None,
            num_cpu_cores: None,
            last_level_cache_size: None,
            max_vector_size: 4,
            cube_mma_reserved_shared_memory: 0,
        };
        let identity = DeviceIdentity {
            name: "no hardware".into(),
            fingerprint: self.runtime.into(),
            physical: self.has_card.then(Default::default),
        };
        let memory = MemoryDeviceProperties::new(1 << 35, 256);
        let mut properties = DeviceProperties::new(
            Features::default(),
            memory,
            hardware,
            TimingMethod::System,
            identity,
        );

        let float = ElemType::Float(FloatKind::F32);
        let mut types =
            vec![float, ElemType::UInt(UIntKind::U32), ElemType::Int(IntKind::I32), ElemType::Bool];
        types.extend(self.has_f16.then_some(ElemType::Float(FloatKind::F16)));
        properties.register_address_type(AddressType::U32);
        if self.wide {
            properties.register_address_type(AddressType::U64);
            types.extend([ElemType::UInt(UIntKind::U64), ElemType::Int(IntKind::I64)]);
        }
        for ty in types {
            properties.register_type_usage(ty, TypeUsage::all());
        }
        properties.register_atomic_type_usage(Type::atomic(UIntKind::U32), AtomicUsage::all());
        if self.plane.is_some() {
            properties.features.plane.insert(Plane::Ops);
            properties.register_atomic_type_usage(
                Type::atomic(float),
                AtomicUsage::Add | AtomicUsage::LoadStore,
            );
        }
        properties
    }
}

/// Returns whether the kernel compiles.
type OnLaunch = Box<dyn FnMut(&dyn CubeKernel) -> bool + Send>;

pub fn open(profile: Profile, on_launch: OnLaunch) -> Result<Device> {
    Ok(Device::from_client(client(profile, on_launch))?)
}

pub fn client(profile: Profile, on_launch: OnLaunch) -> Client {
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
    let server = Offline {
        utilities: Arc::new(utilities),
        capacity: profile.capacity,
        unallocated: HashSet::new(),
        unreported: false,
        on_launch,
    };
    Client::init(id, server)
}

struct Offline {
    utilities: Arc<ServerUtilities>,
    capacity: u64,
    unallocated: HashSet<ManagedMemoryId>,
    /// Whether a kernel has failed to compile since the last check.
    unreported: bool,
    on_launch: OnLaunch,
}

impl std::fmt::Debug for Offline {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Offline")
    }
}

fn failure(reason: &str) -> ServerError {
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
        if size > self.capacity {
            self.unallocated.insert(memory.binding().id());
            return Err(failure("no memory is left"));
        }
        Ok(())
    }

    fn check(&mut self, handles: Vec<BufferBinding>, _: StreamId) -> Result<(), ServerError> {
        if std::mem::take(&mut self.unreported) {
            return Err(failure(super::ON_PURPOSE));
        }
        match handles.iter().any(|handle| self.unallocated.contains(&handle.memory.id())) {
            true => Err(failure("no memory was left")),
            false => Ok(()),
        }
    }

    fn read(
        &mut self,
        copies: Vec<CopyDescriptor>,
        _: StreamId,
    ) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        let zeros = |copy: &CopyDescriptor| {
            Bytes::from_bytes_vec(vec![0; copy.handle.size_in_used() as usize])
        };
        Box::pin(std::future::ready(Ok(copies.iter().map(zeros).collect())))
    }

    fn write(&mut self, _: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {}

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
        _: CubeCount,
        _: KernelArguments,
        _: StreamId,
        _: LaunchMode,
    ) {
        self.unreported |= !(self.on_launch)(&*kernel);
    }

    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn memory_report(&mut self, _: StreamId) -> Option<StreamMemoryReport> {
        None
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        Err(failure("nothing runs here"))
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        _: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        Err(ProfileError::from(&failure("nothing runs here")))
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
        Err(failure("there is no memory here"))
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
