//! Rules that keep no second moment.

pub mod lion;
pub mod sgd;
