//! [cubestep](https://docs.rs/cubestep) on memory that is not CubeCL's: your own CUDA pointers, on your own stream,
//! or your own memory on the host.
//!
//! A `CudaDevice` needs the `cuda` feature, and a `CpuDevice` the `cpu` feature. Each gives a [`cubestep::Device`], on
//! which all of cubestep works, and *wraps* your memory in a [`cubestep::Buffer`] with no copy.

#![cfg(any(feature = "cpu", feature = "cuda"))]

// The modules are layers. Each imports only from those above it.
mod error;

mod server;

mod device;

#[cfg(feature = "cpu")]
mod cpu;

#[cfg(feature = "cuda")]
mod cuda;

pub use cubestep;
#[cfg(feature = "cuda")]
pub use cudarc;

#[cfg(feature = "cpu")]
pub use cpu::CpuDevice;
#[cfg(feature = "cuda")]
pub use cuda::CudaDevice;
pub use device::Allocator;
pub use error::Error;
