//! Rules that look at a whole tensor before they update it.

pub(super) mod adafactor;
pub(super) mod lamb;
pub(super) mod muon;
mod triples;
