//! The option `--backend`.

use burn::tensor::{Device, DeviceKind};
use clap::ValueEnum;

#[derive(Clone, Copy, ValueEnum)]
pub enum Backend {
    Wgpu,
    #[cfg(feature = "cuda")]
    Cuda,
}

impl Backend {
    pub fn open(self) -> Device {
        let device = match self {
            Self::Wgpu => Device::wgpu(DeviceKind::DefaultDevice),
            #[cfg(feature = "cuda")]
            Self::Cuda => Device::cuda(0),
        };
        device.autodiff()
    }
}
