//! One table of cases for rates, groups, the loss scale, averages and loads.
//!
//! The core and each adapter implement [`Trainer`], and all must give the same answers. The cases use
//! constant gradients, and most use SGD, so that each answer can be worked out by hand.

mod averages;
mod blocks;
pub(crate) mod core;
pub mod fine_tuning;
mod loads;
mod rates;
mod steps;
mod trainer;

pub use trainer::{Framework, Grads, MODEL, Model, Trainer};

/// A case of the table.
pub type Case = crate::suite::Case<fn(&dyn Framework) -> anyhow::Result<()>>;

/// The whole table.
pub fn all() -> impl Iterator<Item = &'static Case> {
    [rates::CASES, steps::CASES, averages::CASES, loads::CASES, blocks::CASES].into_iter().flatten()
}
