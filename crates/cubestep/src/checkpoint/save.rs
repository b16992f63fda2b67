//! Writes a checkpoint, a piece of an array at a time.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Cursor, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use serde::Serialize;

use super::arrays::Arrays;
use super::format::{
    ArrayRecord, CHECKSUMS_KEY, COMPACT, ClockRecord, GroupRecord, LossScaleRecord, MANIFEST_KEY,
    Manifest, PORTABLE, SHARE_KEY, TensorRecord, USER_PREFIX, VERSION_KEY, entry_type, io_error,
    key, metadata_checksum,
};
use super::options::SaveOptions;
use super::replace::replace;
use crate::error::Checked;
use crate::plan::span::pieces;
use crate::runtime::block;
use crate::tensor::state::{Extent, Role, STEP, Storage};
use crate::tensor::{Holder, TensorSchema};

/// What errors call a writer, which has no path.
const WRITER: &str = "the writer";

/// All that a checkpoint holds of an optimizer. The arrays are read from the device only in their turn.
pub(crate) struct Snapshot<'a, A> {
    pub groups: Vec<GroupRecord>,
    pub tensors: Cow<'a, [TensorSchema]>,
    /// The step count of each tensor.
    pub steps: Vec<u32>,
    /// The factor on each tensor's rate, and the clock of its average. Either list may be empty.
    pub lr_factors: Vec<f64>,
    pub clocks: Vec<Option<ClockRecord>>,
    pub loss_scale: Option<LossScaleRecord>,
    pub skipped_steps: u32,
    pub arrays: &'a A,
}

/// What one entry of the file holds.
enum Content {
    Step(u32),
    Array { tensor: usize, array: usize, range: Range<usize>, storage: Storage },
}

impl Content {
    /// The entry's type, shape and size in bytes.
    fn describe(&self) -> (Dtype, Vec<usize>, usize) {
        match self {
            Self::Step(_) => (Dtype::I64, Vec::new(), size_of::<i64>()),
            Self::Array { range, storage, .. } => {
                let dtype = entry_type(*storage).0;
                let bytes = storage.bytes(range.len());
                (dtype, vec![bytes * 8 / dtype.bitsize()], bytes)
            }
        }
    }
}

/// The header of a safetensors file. The `safetensors` crate's writer cannot add checksums once the arrays are
/// known.
#[derive(Serialize)]
struct Header<'a> {
    #[serde(rename = "__metadata__")]
    metadata: BTreeMap<String, String>,
    #[serde(flatten)]
    entries: BTreeMap<&'a str, TensorInfo>,
}

impl Header<'_> {
    /// Writes the header, with the entries' `checksums` by key. Its length does not depend on their values.
    fn write(&mut self, out: &mut impl Write, checksums: &BTreeMap<&str, u32>) -> io::Result<()> {
        let of_entries = self.entries.keys().map(|key| checksums.get(key).copied().unwrap_or(0));
        let all = [metadata_checksum(&self.metadata)].into_iter().chain(of_entries);
        self.metadata
            .insert(CHECKSUMS_KEY.into(), all.map(|checksum| format!("{checksum:08x}")).collect());
        let mut json = serde_json::to_vec(self)?;
        json.resize(json.len().next_multiple_of(8), b' ');
        out.write_all(&(json.len() as u64).to_le_bytes())?;
        out.write_all(&json)
    }
}

impl<A: Arrays> Snapshot<'_, A> {
    /// Replaces the file at `path`. `label` is its place in a set of shares, if it has one.
    pub fn save(self, path: &Path, label: Option<String>, options: &SaveOptions) -> Checked {
        replace(path, |file| block(self.write(file, path, label, options))?)
    }

    pub fn save_to(self, writer: impl Write + Seek, options: &SaveOptions) -> Checked {
        block(self.write(writer, Path::new(WRITER), None, options))?
    }

    pub async fn into_bytes(self, options: &SaveOptions) -> Checked<Vec<u8>> {
        let mut bytes = Cursor::new(Vec::new());
        self.write(&mut bytes, Path::new(WRITER), None, options).await?;
        Ok(bytes.into_inner())
    }

    /// The manifest's record of tensor number `index`. Its entries are appended to `entries`.
    fn record(
        &self,
        index: usize,
        compact: bool,
        entries: &mut Vec<(String, Content)>,
    ) -> TensorRecord {
        let tensor = &self.tensors[index];
        let mut arrays = BTreeMap::new();
        let owned = tensor.holder == Holder::Owned;
        entries.push((key(&tensor.name, STEP), Content::Step(self.steps[index])));
        let without_arrays = entries.len();
        for (array, spec) in tensor.specs.iter().enumerate() {
            let is_saved = match spec.role {
                Role::Rule | Role::Average => true,
                // In f32, owned weights are read from their master copy, so saving the copy would repeat them.
                Role::Master => compact || !owned,
                Role::Weights => owned,
            };
            if !is_saved {
                continue;
            }
            let range = tensor.range_of(spec);
            let storage =
                if compact && spec.role != Role::Master { spec.storage } else { Storage::F32 };
            let record =
                ArrayRecord { len: range.len(), extent: spec.extent, code: entry_type(storage).1 };
            if record.code.is_some() || record.extent != Extent::Element {
                arrays.insert(spec.name.into(), record);
            }
            entries.push((
                key(&tensor.name, spec.name),
                Content::Array { tensor: index, array, range, storage },
            ));
        }
        TensorRecord {
            name: tensor.name.to_string(),
            group: tensor.group.to_string(),
            start: tensor.range.start,
            total: tensor.total,
            len: (entries.len() == without_arrays).then_some(tensor.range.len()),
            shape: tensor.shape.as_deref().map(<[_]>::to_vec),
            layout: Some(tensor.layout.clone()).filter(|layout| *layout != Default::default()),
            holder: Some(tensor.holder),
            split: tensor.has_split_master(),
            lr_factor: self.lr_factors.get(index).copied().filter(|&factor| factor != 1.0),
            average: self.clocks.get(index).copied().flatten(),
            arrays,
        }
    }

    async fn write(
        mut self,
        writer: impl Write + Seek,
        path: &Path,
        label: Option<String>,
        options: &SaveOptions,
    ) -> Checked {
        let failed = io_error(path);
        let mut entries = Vec::new();
        let manifest = Manifest {
            tensors: (0..self.tensors.len())
                .map(|index| self.record(index, options.compact, &mut entries))
                .collect(),
            groups: std::mem::take(&mut self.groups),
            loss_scale: self.loss_scale,
            skipped_steps: self.skipped_steps,
        };
        // The widest types go first, so that every entry is aligned.
        entries
            .sort_by_cached_key(|(_, content)| std::cmp::Reverse(content.describe().0.bitsize()));

        let user = options
            .metadata
            .iter()
            .map(|(key, value)| (format!("{USER_PREFIX}{key}"), value.clone()));
        let mut header = Header { metadata: user.collect(), entries: BTreeMap::new() };
        // Version 1 has no way to describe an array that is not one number for each element.
        let is_portable =
            !options.compact && manifest.tensors.iter().all(|tensor| tensor.arrays.is_empty());
        let version = if is_portable { PORTABLE } else { COMPACT };
        let manifest = serde_json::to_string(&manifest).map_err(|error| failed(error.into()))?;
        header
            .metadata
            .extend([(VERSION_KEY.into(), version.to_string()), (MANIFEST_KEY.into(), manifest)]);
        header.metadata.extend(label.map(|label| (SHARE_KEY.into(), label)));
        let mut end = 0;
        for (key, content) in &entries {
            let (dtype, shape, bytes) = content.describe();
            header
                .entries
                .insert(key, TensorInfo { dtype, shape, data_offsets: (end, end + bytes) });
            end += bytes;
        }

        let mut out = BufWriter::new(writer);
        let mut checksums = BTreeMap::new();
        let start = out.stream_position().map_err(&failed)?;
        header.write(&mut out, &checksums).map_err(&failed)?;
        for (key, content) in &entries {
            let mut hasher = crc32fast::Hasher::new();
            self.stream(content, |bytes| {
                hasher.update(bytes);
                out.write_all(bytes).map_err(&failed)
            })
            .await?;
            checksums.insert(key, hasher.finalize());
        }
        let mut finish = || {
            let end = out.stream_position()?;
            out.seek(SeekFrom::Start(start))?;
            header.write(&mut out, &checksums)?;
            out.flush()?;
            // A file that was opened to append would now end with a second header.
            if out.stream_position()? > end {
                return Err(io::Error::other("it appends, and cannot seek back to the header"));
            }
            out.seek(SeekFrom::Start(end)).map(drop)
        };
        finish().map_err(&failed)
    }

    /// Hands the bytes of an entry to `take`, in order.
    async fn stream(&self, content: &Content, mut take: impl FnMut(&[u8]) -> Checked) -> Checked {
        match *content {
            Content::Step(step) => take(&i64::from(step).to_le_bytes()),
            Content::Array { tensor, array, ref range, storage } => {
                for piece in pieces(range.len(), self.arrays.piece_len(tensor)) {
                    let piece = range.start + piece.start..range.start + piece.end;
                    take(&self.arrays.read(tensor, array, piece, storage).await?.bytes)?;
                }
                Ok(())
            }
        }
    }
}
