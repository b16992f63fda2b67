//! The kernels for a scene of Gaussian splats.

pub mod adam;
pub mod strided;
