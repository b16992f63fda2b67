//! One step, from the caller's gradients to launches. `phases.rs` puts its phases in order.

mod checked;
mod gradients;
mod phases;
mod plan;

pub(super) use checked::CheckedGrads;
pub(super) use gradients::Given;
pub use gradients::{Gradients, IntoGradients, TensorKey};
pub(super) use phases::{Phase, StepLaunches};
pub(super) use plan::{PlanCache, PlannedStep, StepPlan};
