//! The backends by name, and how each one's CubeCL client is reached.

use std::fmt;
use std::str::FromStr;

use cubecl::client::Client;
use cubecl::device::WgpuDeviceKind;

use crate::error::{Checked, Error, ErrorKind, named};

/// A way to run kernels. Each needs the cargo feature of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// NVIDIA GPUs.
    Cuda,
    /// AMD GPUs.
    Rocm,
    /// Apple GPUs, through wgpu, from Metal source.
    Metal,
    /// Vulkan GPUs, through wgpu, from SPIR-V.
    Vulkan,
    /// Anything that wgpu drives, from WGSL.
    Wgpu,
    /// The host's cores.
    Cpu,
}

impl Backend {
    /// Every backend, the fastest kind first.
    pub const ALL: &[Self] =
        &[Self::Cuda, Self::Rocm, Self::Metal, Self::Vulkan, Self::Wgpu, Self::Cpu];

    fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Rocm => "rocm",
            Self::Metal => "metal",
            Self::Vulkan => "vulkan",
            Self::Wgpu => "wgpu",
            Self::Cpu => "cpu",
        }
    }

    /// Whether the backend's feature is on.
    pub fn is_compiled(self) -> bool {
        match self {
            Self::Cuda => cfg!(feature = "cuda"),
            Self::Rocm => cfg!(feature = "rocm"),
            Self::Metal => cfg!(feature = "metal"),
            Self::Vulkan => cfg!(feature = "vulkan"),
            Self::Wgpu => cfg!(feature = "wgpu"),
            Self::Cpu => cfg!(feature = "cpu"),
        }
    }

    /// The client of the backend's default device. CubeCL panics if a driver fails to start.
    pub(crate) fn client(self) -> Checked<Client> {
        if !self.is_compiled() {
            return Err(ErrorKind::NotCompiled { backend: self });
        }
        let absent =
            |reason: &dyn fmt::Display| ErrorKind::NoDevice { reason: format!("{self}: {reason}") };
        let default = WgpuDeviceKind::DefaultDevice;
        let device = match self {
            Self::Cuda => cubecl::Device::cuda(0),
            Self::Rocm => cubecl::Device::rocm(0),
            Self::Metal => cubecl::Device::metal_msl(default),
            // Some releases of lavapipe crash the process on CubeCL's SPIR-V.
            Self::Vulkan if !wgpu::has_gpu() => return Err(absent(&"there is no GPU")),
            Self::Vulkan => cubecl::Device::vulkan(default),
            Self::Wgpu => cubecl::Device::wgpu(default),
            Self::Cpu => cubecl::Device::cpu(),
        };
        let client = match device.map_err(|error| absent(&error))? {
            #[cfg(feature = "wgpu")]
            cubecl::Device::Wgpu(device) if self == Self::Wgpu => wgpu::wgsl_client(&device),
            device => device.client(),
        };
        if self != Self::Wgpu && wgpu::runs_wgsl(&client) {
            return Err(absent(&"the driver takes only WGSL; use the wgpu backend"));
        }
        Ok(client)
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        named("backend", || {
            let mut all = Self::ALL.iter().copied();
            all.find(|backend| backend.name().eq_ignore_ascii_case(name))
                .ok_or_else(|| ErrorKind::UnknownBackend { name: name.into() })
        })
    }
}

#[cfg(feature = "wgpu")]
pub(crate) mod wgpu {
    use std::any::TypeId;

    use cubecl::__private::Runtime;
    use cubecl::client::Client;
    use cubecl::wgpu::{WgpuDevice, WgpuRuntime, WgpuServer, WgslCompiler};

    /// Whether wgpu has more than a software driver.
    pub(crate) fn has_gpu() -> bool {
        <WgpuRuntime>::is_available()
    }

    pub(super) fn wgsl_client(device: &WgpuDevice) -> Client {
        WgpuRuntime::<WgslCompiler>::client(device)
    }

    /// A client that was forced to WGSL still has the name of the compiler that it would have had.
    pub(crate) fn runs_wgsl(client: &Client) -> bool {
        client.name() == super::WGSL
            || client.service_id().service == TypeId::of::<WgpuServer<WgslCompiler>>()
    }
}

#[cfg(not(feature = "wgpu"))]
pub(crate) mod wgpu {
    pub(crate) fn has_gpu() -> bool {
        false
    }

    pub(crate) fn runs_wgsl(client: &cubecl::client::Client) -> bool {
        client.name() == super::WGSL
    }
}

/// CubeCL's name for a client that compiles to WGSL.
pub(crate) const WGSL: &str = "wgpu<wgsl>";
