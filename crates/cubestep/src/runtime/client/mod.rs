//! How each backend's CubeCL client is reached, and which clients are refused.

pub(super) mod address;
pub(crate) mod browser;
pub(crate) mod faults;
pub(crate) mod foreign;
mod numbering;
pub(super) mod nvidia;
#[cfg(feature = "rocm")]
mod rocm;

use std::fmt;
use std::str::FromStr;

use cubecl::client::Client;

use crate::backend::Backend;
use crate::error::{Checked, Error, ErrorKind, named};

impl Backend {
    /// Does the part of [`client`](Self::client) that a browser must wait for.
    pub(crate) async fn request(self) -> Checked {
        #[cfg(feature = "wgpu")]
        if browser::IN_BROWSER && self == Self::Wgpu {
            let requested = browser::request_device(&Default::default()).await;
            requested
                .map_err(|reason| ErrorKind::NoDevice { reason: format!("{self}: {reason}") })?;
        }
        Ok(())
    }

    /// The client of the backend's device `number`. CubeCL panics if a driver fails to start.
    pub(crate) fn client(self, number: usize) -> Checked<Client> {
        if !self.is_compiled() {
            return Err(ErrorKind::NotCompiled { backend: self });
        }
        let absent =
            |reason: &dyn fmt::Display| ErrorKind::NoDevice { reason: format!("{self}: {reason}") };
        self.check_number(number)?;
        #[cfg(feature = "rocm")]
        if self == Self::Rocm
            && let Some(obstacle) = rocm::obstacle(number)
        {
            return Err(absent(&obstacle));
        }
        let device = match self {
            #[cfg(feature = "wgpu")]
            Self::Wgpu if browser::IN_BROWSER => return Ok(wgpu::browser_client()),
            _ if browser::IN_BROWSER => return Err(absent(&"a browser has only the wgpu backend")),
            Self::Cuda => cubecl::Device::cuda(number),
            Self::Rocm => cubecl::Device::rocm(number),
            Self::Metal => cubecl::Device::metal_msl(self.wgpu_kind(number)),
            // `check_driver` would refuse a software driver, so none is started.
            Self::Vulkan if !wgpu::has_gpu() => return Err(absent(&"there is no GPU")),
            Self::Vulkan => cubecl::Device::vulkan(self.wgpu_kind(number)),
            Self::Wgpu => cubecl::Device::wgpu(self.wgpu_kind(number)),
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

    /// The backend that `client` belongs to, if it is one of CubeCL's own.
    pub(super) fn of_client(client: &Client) -> Option<Self> {
        match client.name() {
            _ if wgpu::runs_wgsl(client) => Some(Self::Wgpu),
            "cuda" => Some(Self::Cuda),
            "hip" => Some(Self::Rocm),
            "wgpu<msl>" => Some(Self::Metal),
            "wgpu<spirv>" => Some(Self::Vulkan),
            "cpu" => Some(Self::Cpu),
            _ => None,
        }
    }
}

/// Whether the client has CubeCL's LLVM compiler. Any crate can switch CUDA and ROCm to another compiler.
pub(super) fn compiles_with_llvm(client: &Client) -> bool {
    match Backend::of_client(client) {
        _ if foreign::memory_of(client).is_some() => true,
        Some(Backend::Cpu) => true,
        #[cfg(feature = "cuda")]
        Some(Backend::Cuda) => {
            use cubecl::cuda::compiler::CudaBackend;
            CudaBackend::default() == CudaBackend::Llvm
        }
        #[cfg(feature = "rocm")]
        Some(Backend::Rocm) => {
            use cubecl::hip::compiler::HipBackend;
            HipBackend::default() == HipBackend::Llvm
        }
        _ => false,
    }
}

/// Refuses SPIR-V on a software driver: some releases of lavapipe crash the process on CubeCL's SPIR-V.
pub(super) fn check_driver(client: &Client) -> Checked {
    let identity = &client.properties().identity;
    if Backend::of_client(client) == Some(Backend::Vulkan) && identity.physical.is_none() {
        let reason = format!(
            "vulkan: there is no GPU, and the software driver {:?} may crash on SPIR-V; use the wgpu backend",
            identity.name
        );
        return Err(ErrorKind::NoDevice { reason });
    }
    Ok(())
}

/// Refuses a cache of kernels in a program with no build id, by which alone CubeCL sees that a kernel's code has changed.
pub(super) fn check_cache() -> Checked {
    #[cfg(feature = "kernel-cache")]
    {
        use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
        if CubeClRuntimeConfig::get().compilation.cache && buildid::build_id().is_none() {
            let reason = "the program has no build id, so the cache of kernels could hold those of an older build; \
                link with -Wl,--build-id, or turn the cache off";
            return Err(ErrorKind::NoDevice { reason: reason.into() });
        }
    }
    Ok(())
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

    use cubecl::client::Client;
    use cubecl::wgpu::{WgpuDevice, WgpuRuntime, WgpuServer, WgslCompiler};
    use cubecl_runtime::runtime::Runtime;

    /// Whether wgpu has more than a software driver.
    pub(crate) fn has_gpu() -> bool {
        <WgpuRuntime>::is_available()
    }

    pub(super) fn browser_client() -> Client {
        <WgpuRuntime>::client(&WgpuDevice::default())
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
