//! Rules that keep a first moment, as Adam does, and scale it in some other way.

pub mod adamax;
pub mod adan;
pub mod nadam;
pub mod radam;
