//! Arithmetic on single numbers: formats, 8-bit blocks, rounding noise and quick roots.

pub mod blocks;
pub mod format;
pub mod lanes;
pub mod mode;
pub mod noise;
pub mod order;
pub mod power;
#[cfg(feature = "nvidia")]
pub(crate) mod ptx;
pub mod roots;
pub mod scaled;
pub mod target;
