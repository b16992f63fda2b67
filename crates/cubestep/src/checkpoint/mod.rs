//! The checkpoint format, which `docs/checkpoints.md` describes: safetensors, with a manifest.

mod read;
mod shares;
mod write;

use std::path::Path;

use serde::{Deserialize, Serialize};

pub(crate) use read::Reader;
pub use shares::ShareSet;
pub(crate) use shares::files;
pub(crate) use write::{Array, save};

use crate::error::ErrorKind;

const VERSION: u32 = 1;

/// Keys of the safetensors metadata.
const VERSION_KEY: &str = "cubestep.version";
const MANIFEST_KEY: &str = "cubestep.manifest";
const SHARE_KEY: &str = "cubestep.share";
const USER_PREFIX: &str = "user.";

/// The names of a tensor's entries beside its rule's state arrays.
pub(crate) const WEIGHTS: &str = "weights";
/// The master weights of a tensor whose own weights are the caller's.
pub(crate) const MASTER: &str = "master_weights";
pub(crate) const STEP: &str = "step";

/// Elements that move between the device and the file at a time: whole rows of `row` elements.
fn piece(row: usize) -> usize {
    (1usize << 22).next_multiple_of(row)
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub groups: Vec<GroupRecord>,
    pub tensors: Vec<TensorRecord>,
    pub loss_scale: Option<LossScaleRecord>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct GroupRecord {
    pub name: String,
    pub rule: String,
    pub settings: serde_json::Value,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TensorRecord {
    pub name: String,
    pub group: String,
    /// The first element that the file holds.
    pub start: usize,
    /// The length of the whole tensor.
    pub total: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LossScaleRecord {
    pub scale: f32,
    pub clean_steps: u32,
}

/// An array's name has no slash, so no two keys are the same, whatever the tensors are called.
fn key(tensor: &str, array: &str) -> String {
    format!("{tensor}/{array}")
}

fn io_error(path: &Path) -> impl Fn(std::io::Error) -> ErrorKind {
    move |error| ErrorKind::Io { path: path.into(), error }
}
