//! Rules that keep a first moment, as Adam does, and scale it in some other way.

pub(super) mod adamax;
pub(super) mod adan;
pub(super) mod nadam;
pub(super) mod radam;
