//! Rules that keep no second moment.

pub(super) mod lion;
pub(super) mod sgd;
