//! What an optimizer tells of itself and of its last step.

mod footprint;
mod overview;
mod report;
mod summary;

pub use footprint::Footprint;
pub use overview::{Overview, TensorOverview};
pub use report::Report;
pub use summary::{PendingSummary, Summary};
