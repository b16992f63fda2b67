//! A CubeCL server of our own. CubeCL's servers take no memory but what they allocated, and keep their streams private.

mod engine;
mod foreign;
mod properties;
mod serving;

pub(crate) use engine::{Engine, Later};
pub(crate) use foreign::Foreign;
pub(crate) use properties::properties;
