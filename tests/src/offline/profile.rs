//! What a mock device says of itself.

use cubecl::ir::features::{AtomicUsage, Features, MmaConfig, Plane, TypeUsage};
use cubecl::ir::{
    AddressType, DeviceIdentity, DeviceProperties, ElemType, FloatKind, HardwareProperties,
    IntKind, MemoryDeviceProperties, Type, UIntKind,
};
use cubecl::profile::TimingMethod;

#[derive(Clone, Copy, Debug)]
pub struct Profile {
    pub name: &'static str,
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
    /// Whether it multiplies fragments of 16 by 16 in f16.
    pub has_matrix_cores: bool,
    /// Whether it is an H100.
    pub is_hopper: bool,
    /// The architecture, if it is one of AMD's cards.
    pub amd_card: Option<&'static str>,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            name: "no hardware",
            runtime: "offline",
            max_bindings: 1024,
            wide: true,
            plane: Some(32),
            has_f16: true,
            has_card: true,
            has_matrix_cores: false,
            is_hopper: false,
            amd_card: None,
        }
    }
}

impl Profile {
    /// Of the 31 buffers of a Metal function, wgpu and CubeCL keep three.
    #[cfg(feature = "metal-on-cpu")]
    pub fn metal() -> Self {
        Self { runtime: "wgpu<msl>", max_bindings: 28, ..Self::default() }
    }

    pub fn properties(&self) -> DeviceProperties {
        let hardware = HardwareProperties {
            load_width: 128,
            vector_register_count: None,
            plane_size_min: self.plane.unwrap_or(32),
            plane_size_max: self.plane.unwrap_or(32),
            max_bindings: self.max_bindings,
            max_shared_memory_size: match (self.is_hopper, self.has_matrix_cores) {
                (true, _) => 227 << 10,
                (false, true) => 48 << 10,
                (false, false) => 32 << 10,
            },
            max_cube_count: (65_535, 65_535, 65_535),
            max_units_per_cube: 1024,
            max_cube_dim: (1024, 1024, 64),
            num_streaming_multiprocessors: ["cuda", "hip"].contains(&self.runtime).then_some(100),
            num_tensor_cores: None,
            min_tensor_cores_dim: None,
            num_cpu_cores: None,
            last_level_cache_size: None,
            max_vector_size: 4,
            cube_mma_reserved_shared_memory: 0,
        };
        let identity = DeviceIdentity {
            name: self.name.into(),
            fingerprint: match self.amd_card {
                Some(card) => format!("hip-kernel_{card}"),
                None if self.is_hopper => "ptx_sm90".into(),
                None => self.runtime.into(),
            },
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
        if self.has_matrix_cores {
            let half = ElemType::Float(FloatKind::F16);
            let fragment =
                MmaConfig { a_type: half, b_type: half, cd_type: float, m: 16, n: 16, k: 16 };
            properties.features.matmul.cmma.insert(fragment);
        }
        properties
    }
}
