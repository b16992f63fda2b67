//! How the state leaves the optimizer, and how it comes in.

mod import;
mod persist;
mod record_file;

pub use import::TorchImport;
#[cfg(feature = "train")]
pub(crate) use import::{AdamState, MOMENTS, TIME};
#[cfg(feature = "mpi")]
pub(crate) use persist::NOTES;
#[cfg(feature = "train")]
pub(crate) use record_file::{Joined, PLACEHOLDER, carried_ranges, piece_name, take_pieces};
