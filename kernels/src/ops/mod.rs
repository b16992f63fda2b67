//! The operations on one tensor.

pub mod average;
pub mod clip;
pub mod divide;
pub mod fill;
pub mod patch;
pub mod signal;
pub mod sumsq;
