//! The file format, which `docs/checkpoints.md` describes: safetensors, with a manifest in its metadata.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use cubestep_kernels::number::blocks::Code;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use crate::error::ErrorKind;
use crate::plan::state::{Extent, Storage};

/// The format version in which every array is f32.
pub(super) const PORTABLE: u32 = 1;
/// The format version in which every array is as the device holds it. This is the newest version.
pub(super) const COMPACT: u32 = 2;

/// Keys of the safetensors metadata.
pub(super) const VERSION_KEY: &str = "cubestep.version";
pub(super) const MANIFEST_KEY: &str = "cubestep.manifest";
pub(super) const SHARE_KEY: &str = "cubestep.share";
pub(super) const CHECKSUMS_KEY: &str = "cubestep.checksums";
pub(super) const ORIGIN_KEY: &str = "cubestep.origin";
pub(super) const USER_PREFIX: &str = "user.";

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub groups: Vec<GroupRecord>,
    pub tensors: Vec<TensorRecord>,
    pub loss_scale: Option<LossScaleRecord>,
    #[serde(default)]
    pub skipped_steps: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct GroupRecord {
    pub name: String,
    pub rule: String,
    pub settings: serde_json::Value,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct TensorRecord {
    pub name: String,
    pub group: String,
    /// The first element that the file holds.
    pub start: usize,
    /// The length of the whole tensor.
    pub total: usize,
    /// The number of elements that the file holds. It is written only for a tensor with no saved array.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub len: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shape: Option<Vec<usize>>,
    /// `None` in a file of the first release.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
    /// In a compact file, the arrays that their entry's type does not describe in full.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub arrays: BTreeMap<String, ArrayRecord>,
}

/// Who holds a tensor's weights between steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Holder {
    /// The optimizer.
    Owned,
    /// The caller, in a buffer that the optimizer keeps a view of.
    Adopted,
    /// The caller alone.
    Lent,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ArrayRecord {
    /// The numbers in the entry.
    pub len: usize,
    pub extent: Extent,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<CodeName>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum CodeName {
    Signed,
    Square,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LossScaleRecord {
    pub scale: f32,
    pub clean_steps: u32,
}

/// The type of the entry that holds `storage`, and its code if it has one.
pub(super) fn entry_type(storage: Storage) -> (Dtype, Option<CodeName>) {
    match storage {
        Storage::F32 => (Dtype::F32, None),
        Storage::F16 => (Dtype::F16, None),
        Storage::Bf16 => (Dtype::BF16, None),
        Storage::Block8(Code::Signed) => (Dtype::U8, Some(CodeName::Signed)),
        Storage::Block8(_) => (Dtype::U8, Some(CodeName::Square)),
    }
}

/// The reverse of [`entry_type`].
pub(super) fn storage_of(dtype: Dtype, code: Option<CodeName>) -> Option<Storage> {
    match (dtype, code) {
        (Dtype::F32, None) => Some(Storage::F32),
        (Dtype::F16, None) => Some(Storage::F16),
        (Dtype::BF16, None) => Some(Storage::Bf16),
        (Dtype::U8, Some(CodeName::Signed)) => Some(Storage::Block8(Code::Signed)),
        (Dtype::U8, Some(CodeName::Square)) => Some(Storage::Block8(Code::Square)),
        _ => None,
    }
}

/// An array's name has no slash, so no two keys are the same, whatever the tensors are called.
pub(super) fn key(tensor: &str, array: &str) -> String {
    format!("{tensor}/{array}")
}

/// The CRC-32 of cubestep's and the user's metadata: each key and value in order, followed by a zero byte.
pub(super) fn metadata_checksum(metadata: &BTreeMap<String, String>) -> u32 {
    let is_covered = |key: &str| {
        key != CHECKSUMS_KEY && (key.starts_with("cubestep.") || key.starts_with(USER_PREFIX))
    };
    let mut hasher = crc32fast::Hasher::new();
    for (key, value) in metadata.iter().filter(|(key, _)| is_covered(key)) {
        [key, "\0", value, "\0"].iter().for_each(|text| hasher.update(text.as_bytes()));
    }
    hasher.finalize()
}

pub(super) fn corrupt(path: &Path, reason: impl Display) -> ErrorKind {
    ErrorKind::Corrupt { path: path.into(), reason: reason.to_string() }
}

pub(super) fn io_error(path: &Path) -> impl Fn(std::io::Error) -> ErrorKind {
    move |error| ErrorKind::Io { path: path.into(), error }
}
