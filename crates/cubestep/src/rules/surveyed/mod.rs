//! Rules that look at a whole tensor before they update it.

mod adafactor;
mod lamb;
mod muon;

pub use adafactor::Adafactor;
pub use lamb::Lamb;
pub use muon::{AdjustLr, Muon, OutputAxis};
