//! [cubestep](https://docs.rs/cubestep)'s optimizer for data-parallel training over MPI. Each rank holds
//! and updates only its share of the state, as ZeRO does.
//!
//! ```no_run
//! use cubestep::{AdamW, Buffer, Options};
//! use cubestep_mpi::{Config, Tensor, mpi};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! // CubeCL has threads of its own, though only this one calls MPI.
//! let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled)
//!     .ok_or("MPI has been started already")?;
//! let device = cubestep_mpi::local_device(&universe.world())?;
//! let (weights, grad) = (Buffer::zeros(&device, 1 << 20)?, Buffer::zeros(&device, 1 << 20)?);
//! let mut optimizer = Config::new(AdamW::new())
//!     .options(Options::new().max_grad_norm(1.0))
//!     .init(&universe.world(), &device, [Tensor::new("weight", &weights)])?;
//!
//! // Each rank's passes read `weights`, and write `grad` for its own batch.
//! let report = optimizer.step([&grad])?;
//! optimizer.save("checkpoint", &Default::default())?;
//! # Ok(()) }
//! ```

// The modules are layers. Each imports only from those above it.
mod error;

mod shares;

mod ranks;

mod exchange;

mod model;

mod optimizer;

mod config;

pub use {cubestep, mpi};

pub use config::Config;
pub use error::Error;
pub use exchange::Transport;
pub use model::Tensor;
pub use optimizer::Optimizer;
pub use ranks::{local_device, local_device_on, local_rank};

#[cfg(doctest)]
#[doc = include_str!("../mpi.md")]
struct MpiPage;
