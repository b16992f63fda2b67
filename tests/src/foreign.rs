//! The devices of `cubestep-foreign`. The cases that only they have lie in that crate.

#[cfg(feature = "foreign-cpu")]
#[path = "../../crates/cubestep-foreign/tests/wrapping/any_device.rs"]
mod any_device;
#[cfg(feature = "foreign-cpu")]
#[path = "../../crates/cubestep-foreign/tests/wrapping/cpu.rs"]
mod cpu;
#[cfg(feature = "foreign-cuda")]
#[path = "../../crates/cubestep-foreign/tests/wrapping/cuda.rs"]
mod cuda;

use anyhow::Result;
use cubestep::{Buffer, Device};
#[cfg(feature = "foreign-cpu")]
use cubestep_foreign::CpuDevice;
#[cfg(feature = "foreign-cuda")]
use cubestep_foreign::{CudaDevice, cudarc::driver::CudaContext};

use crate::suite::Case;

/// The names of the test backends, which are those of the devices' runtimes.
pub(crate) const FOREIGN_CPU: &str = "foreign-cpu";
pub(crate) const FOREIGN_CUDA: &str = "foreign-cuda";

pub(crate) fn is_foreign(device: &Device) -> bool {
    [FOREIGN_CPU, FOREIGN_CUDA].contains(&device.client().name())
}

/// The further cases of the test backend with this name.
pub(crate) fn cases_of(backend: &str) -> impl Iterator<Item = &'static Case> + use<> {
    let lists: &[&[Case]] = match backend {
        #[cfg(feature = "foreign-cpu")]
        FOREIGN_CPU => &[any_device::CASES, cpu::CASES],
        #[cfg(feature = "foreign-cuda")]
        FOREIGN_CUDA => &[any_device::CASES, cuda::CASES],
        _ => &[],
    };
    lists.iter().copied().flatten()
}

/// The foreign device of the host.
pub fn open_cpu() -> Result<Device> {
    #[cfg(feature = "foreign-cpu")]
    return Ok(CpuDevice::new()?.device().clone());
    #[cfg(not(feature = "foreign-cpu"))]
    anyhow::bail!("turn on the feature `foreign-cpu` of cubestep-tests")
}

/// A foreign device of the first GPU, on a new stream.
pub fn open_cuda() -> Result<Device> {
    #[cfg(feature = "foreign-cuda")]
    {
        let context = std::panic::catch_unwind(|| CudaContext::new(0))
            .map_err(|_| anyhow::anyhow!("there is no CUDA driver"))?;
        Ok(CudaDevice::new(&context?.new_stream()?)?.device().clone())
    }
    #[cfg(not(feature = "foreign-cuda"))]
    anyhow::bail!("turn on the feature `foreign-cuda` of cubestep-tests")
}

/// On a foreign device, `buffer`'s memory as a raw pointer gives it. Otherwise `buffer` itself.
///
/// # Safety
///
/// `buffer`'s allocation must live for as long as the result is used.
pub unsafe fn by_pointer(buffer: Buffer) -> Result<Buffer> {
    #[cfg(feature = "foreign-cuda")]
    if let Some(cuda) = CudaDevice::of(buffer.device()) {
        let pointer = cuda.pointer(&buffer)?;
        // SAFETY: the allocation has whole words, and is used on this stream alone.
        return Ok(unsafe { cuda.wrap_raw(pointer, buffer.dtype(), buffer.len()) }?);
    }
    #[cfg(feature = "foreign-cpu")]
    if let Some(cpu) = CpuDevice::of(buffer.device()) {
        use cubestep::DType;
        use cubestep::half::{bf16, f16};

        let pointer = cpu.pointer(&buffer)?;
        let len = buffer.len();
        // SAFETY: the allocation has whole words, and only this device uses it.
        return Ok(unsafe {
            match buffer.dtype() {
                DType::F16 => cpu.wrap_raw::<f16>(pointer.cast(), len),
                DType::Bf16 => cpu.wrap_raw::<bf16>(pointer.cast(), len),
                _ => cpu.wrap_raw::<f32>(pointer.cast(), len),
            }
        }?);
    }
    Ok(buffer)
}
