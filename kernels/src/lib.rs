//! The kernels of [cubestep](https://docs.rs/cubestep), as CubeCL `#[cube]` functions.
//!
//! Depend on `cubestep` instead. It plans and checks every launch, and it re-exports the items
//! that your own kernels need. The rest of this crate may change in any release.
//!
//! The modules are layers, and each imports only from those before it: [`number`], [`tile`], [`reduce`],
//! [`rules`], [`step`], [`matrix`], [`ops`], [`packed`] and [`custom`].

// `#[cube]` generates public items that have no documentation.
#![allow(missing_docs)]
// Kernels have no iterators, `is_empty`, `contains` or `is_multiple_of`.
#![allow(clippy::needless_range_loop, clippy::len_zero, clippy::manual_range_contains)]
#![allow(clippy::manual_is_multiple_of)]

pub mod custom;
pub mod matrix;
pub mod number;
pub mod ops;
pub mod packed;
pub mod reduce;
pub mod rules;
pub mod step;
pub mod tile;
