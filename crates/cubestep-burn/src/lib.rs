//! [cubestep](https://docs.rs/cubestep)'s optimizer step for [Burn](https://burn.dev): a whole model
//! in a few launches, in place, with clipping by the global norm.
//!
//! ```no_run
//! use burn::nn::Linear;
//! use burn::optim::GradientsParams;
//! use burn::prelude::*;
//! use cubestep_burn::{AdamW, OptimizerConfig, Options, Selector};
//!
//! # fn train(mut model: Linear, x: Tensor<2>) -> Result<(), cubestep_burn::Error> {
//! let mut optim = OptimizerConfig::new(AdamW::new())
//!     .options(Options::new().max_grad_norm(1.0))
//!     .no_decay(Selector::RankBelow(2))
//!     .init(&model)?;
//!
//! let grads = GradientsParams::from_grads(model.forward(x).sum().backward(), &model);
//! model = optim.step(1e-3, model, grads);
//! # Ok(()) }
//! ```

// The modules are layers. Each imports only from those above it.
mod error;

mod tensors;

mod walk;

mod config;

mod optimizer;

#[cfg(feature = "train")]
mod learner;

mod packed;

#[cfg(feature = "mpi")]
mod sharded;

pub use cubestep;
pub use cubestep::adapter::prelude::*;

#[cfg(feature = "mpi")]
pub use cubestep_mpi;

pub use config::{OptimizerConfig, Selector};
pub use error::Error;
#[cfg(feature = "train")]
pub use learner::{OptimizerCheckpointer, OptimizerMetric, WithOptimizer};
pub use optimizer::{Batch, LossScaler, Optimizer, PendingSummary, Recording, TorchImport};
pub use packed::PackedAdam;
#[cfg(feature = "mpi")]
pub use sharded::{ShardedInner, ShardedOptimizer};
pub use walk::Parameter;

/// Another name for [`OptimizerConfig`]. Importing it hides Burn's `Config` trait.
pub type Config = OptimizerConfig;

#[cfg(all(doctest, feature = "wgpu"))]
#[doc = include_str!("../burn.md")]
struct BurnPage;
