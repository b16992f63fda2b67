//! The matrix products of Muon's iteration, on a stack of matrices of one shape.
//!
//! ```text
//! out = alpha * A * B + beta * A + gamma * I
//! ```
//!
//! [`cores`] computes that in f16 with matrix instructions, and [`plain`] in f32 on any device. Both sum in f32.
//! Where the result is symmetric, they compute its lower triangle and mirror it.

pub mod cores;
pub mod plain;
pub mod product;
