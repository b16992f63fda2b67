//! A CubeCL server of our own. CubeCL's servers take no memory but what they allocated, and keep their streams private.
//!
//! The conformance suite compiles this folder too, for its mock devices. So it imports nothing from the rest of the crate.

mod engine;
mod recorder;
mod regions;
mod serving;

pub(crate) use engine::{Engine, Later, Outcome, Owner};
#[cfg(feature = "cuda")]
pub(crate) use engine::{Graphs, Replay};
pub(crate) use regions::{HandleMemory, SharedRegions};
pub(crate) use serving::serve;
