//! The file format, which `docs/checkpoints.md` describes: safetensors, with a manifest in its metadata.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use cubestep_kernels::number::blocks::Code;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use crate::error::{Checked, ErrorKind};
use crate::tensor::state::{Extent, Storage};
use crate::tensor::{Holder, MatrixLayout};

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
const OWN_PREFIX: &str = "cubestep.";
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
    /// For a group with a rate of its own, that rate over the default group's. The rates alone cannot
    /// tell it if they are 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lr_ratio: Option<f64>,
    /// Whether the group has no rate of its own, and follows the one rate by the program's factor.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub follows: bool,
}

impl GroupRecord {
    /// Whether the record says how the group's rate goes with the one rate.
    pub fn relates_its_rate(&self) -> bool {
        self.follows || self.lr_ratio.is_some()
    }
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
    /// Only for a tensor under Muon that has blocks, or more than two axes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layout: Option<MatrixLayout>,
    /// `None` in a file of the first release.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
    /// Whether the master was split. For lent weights, the file then has remainders without their weights.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub split: bool,
    /// In a compact file, the arrays that their entry's type does not describe in full.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub arrays: BTreeMap<String, ArrayRecord>,
    /// What the group's rate is multiplied by, if not by 1. It is for the converter: a load keeps the
    /// program's factor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lr_factor: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub average: Option<ClockRecord>,
}

/// How far the average of a tensor has come, and what it owes for steps that lacked its weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ClockRecord {
    /// All the steps that the average has seen.
    pub steps: u32,
    /// The average owes this share of the weights, and then `idle_steps` steps at `rate`.
    pub owed: f32,
    pub idle_steps: u32,
    pub rate: f32,
}

impl ClockRecord {
    /// The whole share that the average has yet to take from the weights.
    pub fn share_owed(self) -> f64 {
        let kept_in_run = (1.0 - f64::from(self.rate)).powf(self.idle_steps.into());
        1.0 - (1.0 - f64::from(self.owed)) * kept_in_run
    }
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
        Storage::F32 | Storage::Remainder16 | Storage::Remainder8 => (Dtype::F32, None),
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
        key != CHECKSUMS_KEY && (key.starts_with(OWN_PREFIX) || key.starts_with(USER_PREFIX))
    };
    let mut hasher = crc32fast::Hasher::new();
    for (key, value) in metadata.iter().filter(|(key, _)| is_covered(key)) {
        [key, "\0", value, "\0"].iter().for_each(|text| hasher.update(text.as_bytes()));
    }
    hasher.finalize()
}

/// Refuses a key that is cubestep's but unknown, or that is a damaged [`CHECKSUMS_KEY`]. Such a
/// file would otherwise pass for one that never had checksums. Other tools' keys are ignored.
pub(super) fn check_keys(path: &Path, metadata: &BTreeMap<String, String>) -> Checked {
    const KNOWN: [&str; 5] = [VERSION_KEY, MANIFEST_KEY, SHARE_KEY, CHECKSUMS_KEY, ORIGIN_KEY];
    for key in metadata.keys() {
        if KNOWN.contains(&key.as_str()) || key.starts_with(USER_PREFIX) {
            continue;
        }
        let may_be_checksums = !metadata.contains_key(CHECKSUMS_KEY) && resembles_checksums(key);
        if key.starts_with(OWN_PREFIX) || may_be_checksums {
            let reason = format!("its metadata is damaged: it has the unknown key {key:?}");
            return Err(corrupt(path, reason));
        }
    }
    Ok(())
}

/// Whether at least half of [`CHECKSUMS_KEY`] is in `key`, counted from either end.
fn resembles_checksums(key: &str) -> bool {
    let from_start = key.bytes().zip(CHECKSUMS_KEY.bytes()).filter(|(a, b)| a == b).count();
    let from_end = key.bytes().rev().zip(CHECKSUMS_KEY.bytes().rev()).filter(|(a, b)| a == b);
    let is_as_long = key.len().abs_diff(CHECKSUMS_KEY.len()) <= 2;
    is_as_long && 2 * from_start.max(from_end.count()) >= CHECKSUMS_KEY.len()
}

/// The error for a safetensors file whose metadata lacks [`VERSION_KEY`].
pub(super) fn unversioned(path: &Path, metadata: &BTreeMap<String, String>) -> ErrorKind {
    let lack = format!("its metadata has no {VERSION_KEY:?}");
    if metadata.contains_key(MANIFEST_KEY) {
        return corrupt(path, format!("it is damaged: {lack}"));
    }
    corrupt(path, format!("it looks like a file of weights, since {lack}")).advise(
        "load weights with the library that saved them, and give this call the file that the \
         optimizer's `save` wrote",
    )
}

/// The error for a file that is not safetensors, if its `first` bytes are those of `torch.save`:
/// a zip archive, or a pickle before PyTorch 1.6.
pub(super) fn of_pytorch(path: &Path, first: &[u8]) -> Option<ErrorKind> {
    let is_pytorchs = matches!(first, [b'P', b'K', 3, 4, ..] | [0x80, 2 | 3, 0x8a, 0x0a, ..]);
    is_pytorchs.then(|| {
        corrupt(path, "it looks like a file that PyTorch saved")
            .advise("convert it with `cubestep-torch from-torch`, and load the result")
    })
}

pub(super) fn corrupt(path: &Path, reason: impl Display) -> ErrorKind {
    ErrorKind::Corrupt { path: path.into(), reason: reason.to_string() }
}

pub(super) fn io_error(path: &Path) -> impl Fn(std::io::Error) -> ErrorKind {
    move |error| ErrorKind::Io { path: path.into(), error }
}
