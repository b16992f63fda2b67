//! A CubeCL server of our own. CubeCL's servers take no memory but what they allocated, and keep their streams private.
//!
//! The conformance suite compiles this folder too, for its mock devices. So it imports nothing from the rest of the crate.

mod engine;
mod regions;
mod serving;

pub(crate) use engine::{Engine, Later, Outcome, Owner};
pub(crate) use regions::{HandleMemory, Regions};
pub(crate) use serving::serve;
