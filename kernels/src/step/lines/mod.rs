//! The phases of a rule that keeps state for each tensor's [lines](crate::tile::lines).

pub mod advance;
pub mod state;
pub mod sums;
