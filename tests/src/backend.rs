//! What the tests can run on: one of the library's backends, or a backend of their own.

use std::fmt;
use std::str::FromStr;

use anyhow::Result;
use cubestep::{Backend, Device};

use crate::offline::{self, METAL_ON_CPU};

/// The value of a `--backend` option.
#[derive(Clone, Copy, Debug)]
pub enum TestBackend {
    /// A backend that users have.
    Library(Backend),
    /// Metal's source, compiled by clang for the host.
    MetalOnCpu,
}

impl TestBackend {
    /// Opens the default device.
    pub fn open(self) -> Result<Device> {
        match self {
            Self::Library(backend) => Ok(Device::open(backend)?),
            Self::MetalOnCpu => offline::metal_on_cpu(),
        }
    }
}

impl FromStr for TestBackend {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.eq_ignore_ascii_case(METAL_ON_CPU) {
            true => Ok(Self::MetalOnCpu),
            false => name
                .parse()
                .map(Self::Library)
                .map_err(|error| format!("{error}; the tests also have {METAL_ON_CPU}")),
        }
    }
}

impl fmt::Display for TestBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Library(backend) => backend.fmt(f),
            Self::MetalOnCpu => f.pad(METAL_ON_CPU),
        }
    }
}
