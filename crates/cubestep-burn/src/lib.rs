//! [cubestep](https://docs.rs/cubestep)'s optimizer step for [Burn](https://burn.dev): a whole model
//! in a few launches, in place, with clipping by the global norm.
//!
//! ```no_run
//! use burn::nn::Linear;
//! use burn::optim::GradientsParams;
//! use burn::prelude::*;
//! use cubestep_burn::{AdamW, Config, Options};
//!
//! # fn train(mut model: Linear, x: Tensor<2>) -> Result<(), cubestep_burn::Error> {
//! let mut optim = Config::new(AdamW::new())
//!     .options(Options::new().max_grad_norm(1.0))
//!     .group("no decay", AdamW::new().weight_decay(0.0), |parameter| parameter.rank() < 2)
//!     .init(&model)?;
//!
//! let grads = GradientsParams::from_grads(model.forward(x).sum().backward(), &model);
//! model = optim.step(1e-3, model, grads);
//! # Ok(()) }
//! ```

mod bridge;
#[cfg(feature = "train")]
mod carrier;
mod config;
mod error;
#[cfg(feature = "train")]
mod learner;
mod optimizer;
mod owners;
mod update;
mod walk;

pub use cubestep::{
    self, Adam, AdamW, LossScale, MomentType, Options, Precision, Report, Rounding, Sgd,
};

pub use config::{Config, Parameter};
pub use error::Error;
#[cfg(feature = "train")]
pub use learner::WithOptimizer;
pub use optimizer::Optimizer;
