//! How each backend's devices are numbered.

use cubecl::device::{DeviceUnavailable, WgpuDeviceKind};

use crate::backend::Backend;
use crate::error::{Checked, ErrorKind};

/// wgpu numbers each kind of GPU apart. This is the order in which it prefers the kinds.
const GPU_KINDS: [fn(usize) -> WgpuDeviceKind; 4] = [
    WgpuDeviceKind::DiscreteGpu,
    WgpuDeviceKind::IntegratedGpu,
    WgpuDeviceKind::Other,
    WgpuDeviceKind::VirtualGpu,
];

/// The number of devices of the same kind as `first`, which is none if `first` is not there.
fn count_like(first: Result<cubecl::Device, DeviceUnavailable>) -> usize {
    first.map_or(0, |first| cubecl::Device::enumerate(first.to_id()).len())
}

impl Backend {
    pub(crate) fn count(self) -> usize {
        if !self.is_compiled() {
            return 0;
        }
        match self {
            Self::Cuda => count_like(cubecl::Device::cuda(0)),
            Self::Rocm => count_like(cubecl::Device::rocm(0)),
            Self::Metal | Self::Vulkan => self.wgpu_gpus().len(),
            // With no GPU, the default device may be a software driver.
            Self::Wgpu => {
                let has_default = cubecl::Device::wgpu(WgpuDeviceKind::DefaultDevice).is_ok();
                self.wgpu_gpus().len().max(usize::from(has_default))
            }
            Self::Cpu => 1,
        }
    }

    /// Lets number 0 pass, since opening that device gives a better reason for its absence.
    pub(super) fn check_number(self, number: usize) -> Checked {
        if number == 0 {
            return Ok(());
        }
        let count = self.count();
        if number < count {
            return Ok(());
        }
        let reason = format!(
            "{self}: there is no device number {number}; this process sees {count}, and the \
             numbers begin at 0"
        );
        Err(ErrorKind::NoDevice { reason })
    }

    /// wgpu's name for a device whose number has been checked.
    pub(super) fn wgpu_kind(self, number: usize) -> WgpuDeviceKind {
        // Under its other name, the default device would get a second client.
        if number == 0 {
            return WgpuDeviceKind::DefaultDevice;
        }
        self.wgpu_gpus().into_iter().nth(number).unwrap_or_default()
    }

    fn wgpu_gpus(self) -> Vec<WgpuDeviceKind> {
        let mut gpus = Vec::new();
        for kind in GPU_KINDS {
            let first = match self {
                Self::Metal => cubecl::Device::metal_msl(kind(0)),
                Self::Vulkan => cubecl::Device::vulkan(kind(0)),
                _ => cubecl::Device::wgpu(kind(0)),
            };
            gpus.extend((0..count_like(first)).map(kind));
        }
        gpus
    }
}
