//! [cubestep](https://docs.rs/cubestep)'s optimizer step for [candle](https://github.com/huggingface/candle): a whole
//! model in a few launches, in place, with groups, clipping and checkpoints.
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{Optimizer, VarBuilder, VarMap};
//! use cubestep_candle::{AdamW, OptimizerConfig, Options, Selector};
//!
//! let vars = VarMap::new();
//! let model = candle_nn::linear(4, 2, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
//! let mut optimizer = OptimizerConfig::new(AdamW::new())
//!     .options(Options::new().max_grad_norm(1.0))
//!     .no_decay(Selector::RankBelow(2))
//!     .init(&vars)?;
//!
//! let loss = model.forward(&Tensor::ones((1, 4), DType::F32, &Device::Cpu)?)?.sum_all()?;
//! optimizer.backward_step(&loss)?;
//! assert!(optimizer.report()?.clip_factor < 1.0);
//! # Ok::<(), candle_core::Error>(())
//! ```

// The modules are layers. Each imports only from those above it.
mod error;

mod memory;

mod config;

mod optimizer;

pub use cubestep::adapter::prelude::*;
pub use cubestep::{self, Selector};

pub use config::OptimizerConfig;
pub use error::Error;
pub use optimizer::Optimizer;

#[cfg(doctest)]
#[doc = include_str!("../candle.md")]
struct CandlePage;
