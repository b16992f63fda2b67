//! Checks the caller's gradients, and plans a step on them. [`crate::step`] then makes its launches.

mod buffers;
mod checked;
mod gradients;
mod plan;
mod segments;

pub(super) use checked::CheckedGrads;
pub(super) use gradients::Given;
pub use gradients::{Gradients, IntoGradients, TensorKey};
pub(super) use plan::{BoundPlan, PlanCache, StepPlan};
