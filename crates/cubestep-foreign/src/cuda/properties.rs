//! What the driver says of a GPU.

use cubecl::ir::features::{MmaConfig, Plane};
use cubecl::ir::nvidia::SmArch;
use cubecl::ir::{
    DeviceProperties, ElemType, FloatKind, HardwareProperties, MemoryDeviceProperties,
};
use cubecl_llvm::PlironOptions;
use cubecl_llvm::nvptx::ptx_version::PtxVersion;
use cubestep::ErrorKind;
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::{CudaContext, sys};

use crate::device::properties;
use crate::error::Result;

/// The GPU's properties, and how to compile for it.
pub(super) fn of(context: &CudaContext) -> Result<(DeviceProperties, PlironOptions)> {
    let get = |attribute| context.attribute(attribute).map(|value| value as u32);
    let (major, minor) = context.compute_capability()?;
    if major < 7 {
        return Err(ErrorKind::Unsupported { feature: "compute capability 7.0".into() }.into());
    }
    let hardware = HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: 32,
        plane_size_max: 32,
        max_bindings: 1024,
        max_shared_memory_size: get(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
            as usize,
        max_cube_count: (
            get(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)?,
            get(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y)?,
            get(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z)?,
        ),
        max_units_per_cube: get(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
        max_cube_dim: (
            get(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X)?,
            get(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y)?,
            get(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z)?,
        ),
        num_streaming_multiprocessors: Some(get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?),
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        last_level_cache_size: None,
        max_vector_size: 16,
        cube_mma_reserved_shared_memory: 0,
    };
    // The largest buffer is that of CubeCL's own CUDA device, so both devices cut a tensor alike.
    let name = context.name()?;
    let bytes = context.total_mem()? as u64;
    let has_matrix_cores = !name.contains("GTX");
    let mut properties = properties(
        name,
        MemoryDeviceProperties::new(bytes / 4, 256).with_max_memory(bytes),
        hardware,
    );
    // cubestep reads the compute capability from the end, where CubeCL's own device has it.
    properties.identity.fingerprint += &format!(" ptx_sm{major}{minor}");
    let features = &mut properties.features;
    (features.memory_reinterpret, features.alignment) = (true, true);
    features.plane |= Plane::Ops | Plane::Sync | Plane::NonUniformControlFlow;
    if has_matrix_cores {
        let [half, single] = [FloatKind::F16, FloatKind::F32].map(ElemType::Float);
        features.matmul.cmma.insert(MmaConfig {
            a_type: half,
            b_type: half,
            cd_type: single,
            m: 16,
            n: 16,
            k: 16,
        });
    }

    let mut driver = 0;
    // SAFETY: the call writes one number.
    unsafe { sys::cuDriverGetVersion(&mut driver) }.result()?;
    let options = PlironOptions {
        sm_arch: Some(SmArch::new((10 * major + minor) as u32, has_matrix_cores)),
        ptx_version: PtxVersion::for_driver(driver),
        grid_constants: true,
        ..PlironOptions::default()
    };
    Ok((properties, options))
}
