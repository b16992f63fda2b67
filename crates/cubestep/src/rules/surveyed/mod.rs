//! Rules that look at a whole tensor before they update it.

mod adafactor;
mod lamb;
mod muon;
mod triples;

pub use adafactor::Adafactor;
pub use lamb::Lamb;
pub(super) use muon::VARIANCES;
pub use muon::{AdjustLr, Muon, OutputAxis};
