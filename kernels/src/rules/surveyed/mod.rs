//! Rules that look at a whole tensor before they update it.

pub mod adafactor;
pub mod lamb;
pub mod muon;
