//! What the tests can run on: one of the library's backends, or a backend of their own.

use std::fmt;
use std::str::FromStr;

use anyhow::Result;
use cubestep::{Backend, Device};

use crate::foreign::{self, FOREIGN_CPU, FOREIGN_CUDA};
use crate::offline::{self, METAL_ON_CPU};
use crate::rocm_on_cpu;

/// The value of a `--backend` option.
#[derive(Clone, Copy, Debug)]
pub enum TestBackend {
    /// A backend that users have.
    Library(Backend),
    /// Metal's source, compiled by clang for the host.
    MetalOnCpu,
    /// The backend `rocm`, under AMD's own HIP, on an interpreter of the card's machine code.
    RocmOnCpu,
    /// The `CpuDevice` of `cubestep-foreign`.
    ForeignCpu,
    /// Its `CudaDevice`, on a stream of the tests' own.
    ForeignCuda,
}

const OWN: [TestBackend; 4] = [
    TestBackend::MetalOnCpu,
    TestBackend::RocmOnCpu,
    TestBackend::ForeignCpu,
    TestBackend::ForeignCuda,
];

impl TestBackend {
    /// Opens the default device.
    pub fn open(self) -> Result<Device> {
        match self {
            Self::Library(backend) => Ok(Device::open(backend)?),
            Self::MetalOnCpu => offline::metal_on_cpu(),
            Self::RocmOnCpu => rocm_on_cpu::open(),
            Self::ForeignCpu => foreign::open_cpu(),
            Self::ForeignCuda => foreign::open_cuda(),
        }
    }
}

impl FromStr for TestBackend {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match OWN.into_iter().find(|own| own.to_string().eq_ignore_ascii_case(name)) {
            Some(own) => Ok(own),
            None => name.parse().map(Self::Library).map_err(|error| {
                format!(
                    "{error}; the tests also have {}",
                    OWN.map(|own| own.to_string()).join(", ")
                )
            }),
        }
    }
}

impl fmt::Display for TestBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Library(backend) => backend.fmt(f),
            Self::MetalOnCpu => f.pad(METAL_ON_CPU),
            Self::RocmOnCpu => f.pad("rocm-on-cpu"),
            Self::ForeignCpu => f.pad(FOREIGN_CPU),
            Self::ForeignCuda => f.pad(FOREIGN_CUDA),
        }
    }
}
