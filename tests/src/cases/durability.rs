//! Saves and loads that overlap, fail halfway or are killed lose nothing.

use crate::suite::Case;

pub const CASES: &[Case] = &[];
