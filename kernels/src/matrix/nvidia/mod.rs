//! The kernels that need instructions which only NVIDIA's cards have. All their PTX is in `ptx`.

pub mod ampere;
pub mod hopper;
mod ptx;
