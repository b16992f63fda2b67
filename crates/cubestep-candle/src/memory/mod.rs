//! candle's tensors as cubestep's buffers, for the length of one call.

mod copied;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod locks;

use std::ops::Range;

use candle_core::{DType, Device, Layout, Tensor};
use cubestep::Buffer;
use cubestep_foreign::CpuDevice;

use crate::error::{Error, Result};

/// cubestep's name for the type of `tensor`, if it takes that type.
pub(crate) fn dtype_of(name: &str, tensor: &Tensor) -> Result<cubestep::DType> {
    match tensor.dtype() {
        DType::F32 => Ok(cubestep::DType::F32),
        DType::F16 => Ok(cubestep::DType::F16),
        DType::BF16 => Ok(cubestep::DType::Bf16),
        other => Err(Error::ElementType(name.into(), other)),
    }
}

/// A number that `tensor` shares with its views, and with no other tensor that lives.
pub(crate) fn storage_id(tensor: &Tensor) -> usize {
    std::ptr::from_ref(&*tensor.storage_and_layout().0).addr()
}

/// The elements that `layout` covers of a storage of `len` elements.
fn dense(layout: &Layout, len: usize) -> candle_core::Result<Range<usize>> {
    let range = layout.contiguous_offsets().map(|(start, end)| start..end);
    range
        .filter(|range| range.end <= len)
        .ok_or(candle_core::Error::RequiresContiguous { op: "cubestep" })
}

/// cubestep's device for one of candle's.
pub(crate) enum Memory {
    Cpu(CpuDevice),
    /// The host, for tensors on any device.
    Copied(CpuDevice),
    #[cfg(feature = "cuda")]
    Cuda(cuda::Gpu),
}

impl Memory {
    /// `name` is that of a variable on `device`.
    #[cfg_attr(feature = "cuda", expect(unused_variables, reason = "only an error has the name"))]
    pub fn of(name: &str, device: &Device, steps_on_host: bool) -> Result<Self> {
        match device {
            _ if steps_on_host => Ok(Self::Copied(CpuDevice::new()?)),
            Device::Cpu => Ok(Self::Cpu(CpuDevice::new()?)),
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => Ok(Self::Cuda(cuda::Gpu::new(device)?)),
            #[cfg(not(feature = "cuda"))]
            Device::Cuda(_) => Err(Error::CudaFeature(name.into())),
            Device::Metal(_) => Ok(Self::Copied(CpuDevice::new()?)),
        }
    }

    pub fn device(&self) -> &cubestep::Device {
        match self {
            Self::Cpu(cpu) | Self::Copied(cpu) => cpu.device(),
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.device(),
        }
    }

    /// Calls `work` with a buffer for each of `written`, and one for each of `read`.
    ///
    /// All tensors must be contiguous and on this device. No written tensor may share its storage
    /// with another of the tensors. Other threads may use any of the tensors meanwhile.
    ///
    /// # Safety
    ///
    /// `work` must keep no buffer, and must not write those of `read`.
    pub unsafe fn lend(
        &self,
        written: &[&Tensor],
        read: &[Tensor],
        work: impl FnOnce(&[Buffer], &[Buffer]) -> Result,
    ) -> Result {
        match self {
            // SAFETY: the caller makes the same promise.
            Self::Cpu(cpu) => unsafe { cpu::lend(cpu, written, read, work) },
            // SAFETY: as above.
            Self::Copied(cpu) => unsafe { copied::lend(cpu, written, read, work) },
            #[cfg(feature = "cuda")]
            // SAFETY: as above.
            Self::Cuda(gpu) => unsafe { gpu.lend(written, read, work) },
        }
    }
}
