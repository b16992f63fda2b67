//! The devices of `cubestep-foreign`, and the cases that only they have.

#[cfg(feature = "foreign")]
mod cases;

use anyhow::Result;
use cubestep::{Buffer, Device};
#[cfg(feature = "foreign")]
use cubestep_foreign::{CpuDevice, CudaDevice, cudarc::driver::CudaContext};

#[cfg(feature = "foreign")]
pub(crate) use cases::cases_of;

/// The names of the test backends, which are those of the devices' runtimes.
pub(crate) const FOREIGN_CPU: &str = "foreign-cpu";
pub(crate) const FOREIGN_CUDA: &str = "foreign-cuda";

pub(crate) fn is_foreign(device: &Device) -> bool {
    [FOREIGN_CPU, FOREIGN_CUDA].contains(&device.client().name())
}

#[cfg(feature = "foreign")]
pub(crate) fn cpu() -> Result<Device> {
    Ok(CpuDevice::new()?.device().clone())
}

#[cfg(feature = "foreign")]
pub(crate) fn cuda() -> Result<Device> {
    let context = std::panic::catch_unwind(|| CudaContext::new(0))
        .map_err(|_| anyhow::anyhow!("there is no CUDA driver"))?;
    Ok(CudaDevice::new(&context?.new_stream()?)?.device().clone())
}

/// On a foreign device, `buffer`'s memory as a raw pointer gives it. Otherwise `buffer` itself.
///
/// # Safety
///
/// `buffer`'s allocation must live for as long as the result is used.
pub(crate) unsafe fn by_pointer(buffer: Buffer) -> Result<Buffer> {
    #[cfg(feature = "foreign")]
    {
        let (dtype, len) = (buffer.dtype(), buffer.len());
        if let Some(cuda) = CudaDevice::of(buffer.device()) {
            // SAFETY: the allocation has whole words, and is used on this stream alone.
            return Ok(unsafe { cuda.wrap_raw(cuda.pointer(&buffer)?, dtype, len) }?);
        }
        if let Some(cpu) = CpuDevice::of(buffer.device()) {
            let pointer = cpu.pointer(&buffer)?;
            // SAFETY: the allocation has whole words, and only this device uses it.
            return Ok(unsafe {
                match dtype {
                    cubestep::DType::F16 => {
                        cpu.wrap_raw::<cubestep::half::f16>(pointer.cast(), len)
                    }
                    cubestep::DType::Bf16 => {
                        cpu.wrap_raw::<cubestep::half::bf16>(pointer.cast(), len)
                    }
                    _ => cpu.wrap_raw::<f32>(pointer.cast(), len),
                }
            }?);
        }
    }
    Ok(buffer)
}

#[cfg(not(feature = "foreign"))]
pub(crate) fn cpu() -> Result<Device> {
    anyhow::bail!("`cubestep-foreign` is not in this build; turn on `foreign`")
}

#[cfg(not(feature = "foreign"))]
pub(crate) use cpu as cuda;

#[cfg(not(feature = "foreign"))]
pub(crate) fn cases_of(_: &str) -> impl Iterator<Item = &'static crate::suite::Case> + use<> {
    std::iter::empty()
}
