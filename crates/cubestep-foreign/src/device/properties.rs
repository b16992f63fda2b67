//! What a device says of itself.

use cubecl::ir::features::{AtomicUsage, Features, TypeUsage};
use cubecl::ir::{
    AddressType, DeviceIdentity, DeviceProperties, ElemType, FloatKind, HardwareProperties,
    IntKind, MemoryDeviceProperties, Type, UIntKind,
};
use cubecl::profile::TimingMethod;

/// These properties, with the types that CubeCL's LLVM compiler has on CUDA and on the host.
pub(crate) fn properties(
    name: String,
    memory: MemoryDeviceProperties,
    hardware: HardwareProperties,
) -> DeviceProperties {
    let identity = DeviceIdentity { fingerprint: format!("foreign {name}"), name, physical: None };
    let mut properties = DeviceProperties::new(
        Features::default(),
        memory,
        hardware,
        TimingMethod::System,
        identity,
    );
    [AddressType::U32, AddressType::U64]
        .into_iter()
        .for_each(|address| properties.register_address_type(address));
    let unsigned = [UIntKind::U8, UIntKind::U16, UIntKind::U32, UIntKind::U64].map(ElemType::UInt);
    let signed = [IntKind::I8, IntKind::I16, IntKind::I32, IntKind::I64].map(ElemType::Int);
    let floats =
        [FloatKind::F16, FloatKind::BF16, FloatKind::F32, FloatKind::F64].map(ElemType::Float);
    for ty in
        [unsigned, signed, floats].concat().into_iter().chain([ElemType::Index, ElemType::Bool])
    {
        properties.register_type_usage(ty, TypeUsage::all());
    }
    properties.register_atomic_type_usage(Type::atomic(UIntKind::U32), AtomicUsage::all());
    properties.register_atomic_type_usage(Type::atomic(IntKind::I32), AtomicUsage::all());
    properties.register_atomic_type_usage(
        Type::atomic(FloatKind::F32),
        AtomicUsage::Add | AtomicUsage::LoadStore,
    );
    properties
}
