//! The optimizer step of training, at the memory limit, on CUDA, ROCm, Metal, Vulkan, WebGPU and the CPU.
//!
//! Turn on the cargo feature of each [`Backend`] that you want, and open a [`Device`]. Then pick a level:
//!
//! - Host helpers take slices and return `Vec`s: [`adamw_run`], [`adam_run`], [`sumsq_run`],
//!   [`divide_run`] and [`divide_backward_run`].
//! - Device operations work on [`Buffer`]s, and never wait for the device: [`adamw`], [`adam`],
//!   [`sumsq`], [`norm`], [`clip_factor`], [`divide`] and [`divide_backward`].
//! - An [`Optimizer`] steps a whole model in a few launches, and saves checkpoints. Its weights and
//!   gradients can have 16 bits, and its state 16 or 8: see [`Precision`].
//!   [`PackedAdam`] does the same for a scene of Gaussian splats.
//!
//! For an update of your own, implement [`Rule`] and [`Update`]. For any other kernel, see [`custom`].
//!
//! Every check runs before the first write, so a call that returns an [`Error`] for bad input has
//! changed nothing.

mod backend;
mod buffer;
mod check;
mod checkpoint;
pub mod custom;
mod device;
mod dtype;
mod error;
mod launch;
mod limits;
mod ops;
mod optimizer;
pub mod packed;
mod plan;
mod rules;
mod run;
mod transfer;
mod view;
mod written;

pub use {cubecl, half};

pub use backend::Backend;
pub use buffer::Buffer;
pub use checkpoint::ShareSet;
pub use cubestep_kernels::blocks::Code;
pub use cubestep_kernels::rule::Update;
pub use device::Device;
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use ops::{
    MAX_BLOCKS, Moments, Step, adam, adamw, clip_factor, divide, divide_backward, norm, sumsq,
};
pub use optimizer::{
    Footprint, GradientSlab, LossScale, MAX_TENSORS, Measurement, MomentType, Optimizer, Options,
    Parameter, Part, Precision, Recording, Report, Rounding,
};
pub use packed::{PackedAdam, packed_adam_run};
pub use rules::{Adam, AdamW, Rule, Sgd};
pub use run::{Sumsq, adam_run, adamw_run, divide_backward_run, divide_run, sumsq_run};

/// Elements in a tile, the unit in which tensors are cut. A [shard](Parameter::range_of) is whole tiles.
pub const TILE: usize = cubestep_kernels::walk::TILE;
