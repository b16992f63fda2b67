//! The kernels for a scene of Gaussian splats.

pub mod adam;
pub mod rows;
pub mod strided;
