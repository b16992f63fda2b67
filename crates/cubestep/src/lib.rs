//! The optimizer step of training, at the memory limit, on CUDA, ROCm, Metal, Vulkan, WebGPU and the CPU.
//!
//! Turn on the cargo feature of each [`Backend`] that you want, and open a [`Device`]. Then pick a level:
//!
//! - Host helpers take slices and return `Vec`s: [`adamw_run`], [`adam_run`], [`sumsq_run`],
//!   [`divide_run`] and [`divide_backward_run`].
//! - Device operations work on [`Buffer`]s, and never wait for the device: [`adamw`], [`adam`],
//!   [`sumsq`], [`norm`], [`clip_factor`], [`divide`] and [`divide_backward`].
//! - An [`Optimizer`] steps a whole model in a few launches, and saves checkpoints. Its weights and
//!   gradients can have 16 bits, and its state 16 or 8: see [`Precision`]. A [`Recipe`] chooses
//!   each tensor's rule, rate, decay, precision and average by its name and shape.
//!   [`PackedAdam`] does the same for a scene of Gaussian splats.
//!
//! For an update of your own, implement [`Rule`] and [`Update`]. For any other kernel, see [`custom`].
//! To bring cubestep to another framework, see [`adapter`].
//!
//! Every check runs before the first write, so a call that returns an [`Error`] for bad input has
//! changed nothing.
//!
//! # Async
//!
//! A call that waits for the device has a form whose name ends in `_async`, unless it takes a file or is a host helper.
//! In a browser, use those forms: there a blocking call returns [`ErrorKind::WouldBlock`]. There, steps and writes never wait.
//!
//! The futures need no particular executor, are `Send`, and do nothing until they are polled. Only the backends that
//! run on wgpu yield while they wait. On CUDA, ROCm and the CPU, polling blocks the thread.
//!
//! ```
//! use cubestep::{AdamW, Buffer, Device, Optimizer, Options, Parameter};
//!
//! async fn norm_of_a_step() -> cubestep::Result<Option<f32>> {
//!     let device = Device::best_async().await?;
//!     let mut optimizer = Optimizer::new(&device, AdamW::new(), Options::new().max_grad_norm(1.0))?;
//!     optimizer.add([Parameter::zeros("w", 2)])?;
//!     optimizer.step([&Buffer::from_slice(&device, &[3.0f32, 4.0])?])?;
//!     Ok(optimizer.report_async().await?.norm)
//! }
//! assert_eq!(cubestep::cubecl::future::block_on(norm_of_a_step())?.map(f32::round), Some(5.0));
//! # Ok::<(), cubestep::Error>(())
//! ```

// The modules are layers. Each imports only from those above it, which `.ci/check_layers.py` enforces.
mod backend;
mod dtype;

mod error;

mod check;

mod tensor;

mod plan;

mod runtime;

mod step;

mod rules;

mod recipe;

pub mod checkpoint;

mod ops;

mod optimizer;

pub mod packed;

pub mod custom;

pub mod adapter;

pub use {cubecl, half};

pub use backend::Backend;
pub use checkpoint::{Checkpoint, LoadOptions, SaveOptions, ShareSet};
pub use cubestep_kernels::number::blocks::Code;
#[doc(hidden)]
pub use cubestep_kernels::rules::SurveyedExpand;
pub use cubestep_kernels::rules::{Factored, Survey, Surveyed, Update};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use ops::{
    Moments, Step, Sumsq, adam, adam_run, adamw, adamw_run, clip_factor, divide, divide_backward,
    divide_backward_run, divide_run, norm, sumsq, sumsq_run,
};
pub use optimizer::{
    Footprint, GradientSlab, Gradients, IntoGradients, Measurement, Optimizer, Overview, Parameter,
    Part, PendingSummary, Recording, Report, Summary, TensorId, TensorKey, TensorOverview,
};
pub use packed::{PackedAdam, packed_adam_run};
pub use recipe::{
    Assignment, DynamicScale, Groups, LossScale, ModelTensor, Options, Recipe, Schedule, Selector,
    Test,
};
pub use rules::list::all::*;
pub use rules::{
    AdjustLr, AnyRule, Average, MomentType, OutputAxis, Passes, Precision, Rounding, Rule,
};
pub use runtime::{Buffer, Device};
pub use tensor::{Axes, MatrixLayout};

/// The elements in a tile, which is the unit in which kernels walk a tensor.
/// A [shard](Parameter::range_of) is made of whole tiles.
pub const TILE: usize = cubestep_kernels::tile::walk::TILE;
