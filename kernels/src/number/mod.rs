//! Arithmetic on single numbers: formats, 8-bit blocks, rounding noise and Newton's method.

pub mod blocks;
pub mod format;
pub mod lanes;
pub mod mode;
pub mod newton;
pub mod noise;
pub mod order;
pub mod power;
pub mod scaled;
