//! The kernels of [cubestep](https://docs.rs/cubestep), as CubeCL `#[cube]` functions.
//!
//! Depend on `cubestep` instead. It plans and checks every launch, and it re-exports the items
//! that your own kernels need. The rest of this crate may change in any release.

// `#[cube]` generates public items that have no documentation.
#![allow(missing_docs)]
// Kernels have no iterators, `is_empty` or `contains`.
#![allow(clippy::needless_range_loop, clippy::len_zero, clippy::manual_range_contains)]

pub mod adam;
pub mod blocks;
pub mod clip;
pub mod control;
pub mod custom;
pub mod divide;
pub mod fill;
pub mod format;
pub mod memory;
pub mod newton;
pub mod noise;
pub mod packed;
pub mod reduce;
pub mod rows;
pub mod rule;
pub mod sgd;
pub mod sheet;
pub mod slots;
pub mod squares;
pub mod state;
pub mod sumsq;
pub mod table;
pub mod tile;
pub mod update;
pub mod walk;
pub mod words;
