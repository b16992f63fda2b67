//! Opens a checkpoint, checks it against what the reader has, and streams its arrays.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::Value;

use super::{
    MANIFEST_KEY, Manifest, SHARE_KEY, STEP, TensorRecord, USER_PREFIX, VERSION, VERSION_KEY,
    io_error, key, piece,
};
use crate::check;
use crate::error::{Checked, ErrorKind};
use crate::plan::pieces;

/// safetensors' own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(crate) struct Reader {
    path: PathBuf,
    file: File,
    header: Metadata,
    /// Where the arrays begin in the file.
    data_start: u64,
    manifest: Manifest,
}

pub(super) fn corrupt(path: &Path, reason: impl Display) -> ErrorKind {
    ErrorKind::Corrupt { path: path.into(), reason: reason.to_string() }
}

/// The safetensors header, and where it ends. The library's own reader wants the whole file in memory.
fn read_header(path: &Path, file: &mut File) -> Checked<(Metadata, u64)> {
    let size = file.metadata().map_err(io_error(path))?.len();
    let truncated =
        |due: u64| corrupt(path, format!("it is truncated: it has {size} bytes, and needs {due}"));
    let mut length = [0; 8];
    if size < 8 {
        return Err(truncated(8));
    }
    file.read_exact(&mut length).map_err(io_error(path))?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err(corrupt(path, "it does not begin as a safetensors file does"));
    }
    if size < 8 + length {
        return Err(truncated(8 + length));
    }
    let mut json = vec![0; length as usize];
    file.read_exact(&mut json).map_err(io_error(path))?;
    let header: Metadata = serde_json::from_slice(&json)
        .map_err(|error| corrupt(path, format!("its header: {error}")))?;
    match (8 + length).saturating_add(header.data_len() as u64) {
        due if size < due => Err(truncated(due)),
        due if size > due => {
            Err(corrupt(path, format!("it has {} bytes after its end", size - due)))
        }
        _ => Ok((header, 8 + length)),
    }
}

/// Finds each of `names` among `records`, none of which may be left over.
fn match_names<'a, 'b, T>(
    what: &str,
    records: impl Iterator<Item = (&'a str, T)>,
    names: impl Iterator<Item = &'b str>,
) -> Checked<Vec<T>> {
    let describe = |name: &str| format!("the file's {what} {name:?}");
    let mut by_name = BTreeMap::new();
    for (name, record) in records {
        if by_name.insert(name, record).is_some() {
            return Err(ErrorKind::Duplicate { name: describe(name) });
        }
    }
    let found = names.map(|name| {
        by_name.remove(name).ok_or_else(|| ErrorKind::Missing { name: describe(name) })
    });
    let found = found.collect::<Checked<_>>()?;
    match by_name.pop_first() {
        Some((name, _)) => Err(ErrorKind::Unexpected { name: describe(name) }),
        None => Ok(found),
    }
}

impl Reader {
    pub fn open(path: &Path) -> Checked<Self> {
        let mut file = File::open(path).map_err(io_error(path))?;
        let (header, data_start) = read_header(path, &mut file)?;
        let value = |key: &str| {
            let value = header.metadata().as_ref().and_then(|metadata| metadata.get(key));
            value.ok_or_else(|| corrupt(path, format!("its metadata has no {key:?}")))
        };
        let version = value(VERSION_KEY)?;
        match version.parse() {
            Ok(VERSION) => {}
            Ok(found) if found > VERSION => {
                return Err(ErrorKind::NewerVersion {
                    path: path.into(),
                    found,
                    supported: VERSION,
                });
            }
            _ => return Err(corrupt(path, format!("its format version is {version:?}"))),
        }
        let manifest = serde_json::from_str(value(MANIFEST_KEY)?)
            .map_err(|error| corrupt(path, format!("its manifest: {error}")))?;
        Ok(Self { path: path.into(), file, header, data_start, manifest })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Which share of which set the file is.
    pub fn label(&self) -> Option<&str> {
        self.header.metadata().as_ref()?.get(SHARE_KEY).map(String::as_str)
    }

    /// The elements in an array, if the file has it.
    pub fn len(&self, tensor: &str, array: &str) -> Option<usize> {
        Some(self.header.info(&key(tensor, array))?.shape.iter().product())
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The settings of each of `groups`, given by name and rule, which must be all that the file has.
    pub fn settings_of<'a>(
        &self,
        groups: impl Iterator<Item = (&'a str, &'a str)> + Clone,
    ) -> Checked<Vec<&Value>> {
        let records = self.manifest.groups.iter().map(|group| (&*group.name, group));
        let records = match_names("group", records, groups.clone().map(|(name, _)| name))?;
        let settings = records.into_iter().zip(groups).map(|(record, (name, rule))| {
            check::same(format_args!("the file's rule for group {name:?}"), &*record.rule, rule)?;
            Ok(&record.settings)
        });
        settings.collect()
    }

    pub fn bad_settings(&self, group: &str, error: &serde_json::Error) -> ErrorKind {
        corrupt(&self.path, format!("the settings of group {group:?}: {error}"))
    }

    /// The file has `tensors`, and no others. It returns the first element that it has of each.
    pub fn expect_tensors(&self, tensors: &[TensorRecord]) -> Checked<Vec<usize>> {
        let records = self.manifest.tensors.iter().map(|tensor| (&*tensor.name, tensor));
        let records = match_names("tensor", records, tensors.iter().map(|tensor| &*tensor.name))?;
        for (theirs, ours) in records.iter().zip(tensors) {
            let name = format_args!("the file's tensor {:?}", ours.name);
            check::length(name, theirs.total, "the optimizer's", ours.total)?;

            check::same(format_args!("the group of {name}"), &theirs.group, &ours.group)?;
        }
        Ok(records.iter().map(|record| record.start).collect())
    }

    /// The file has `arrays`, each given by its tensor, name and length, and else only step counts.
    pub fn expect_arrays<'a>(
        &self,
        arrays: impl Iterator<Item = (&'a str, &'a str, usize)>,
    ) -> Checked {
        let steps =
            self.manifest.tensors.iter().map(|tensor| (key(&tensor.name, STEP), Dtype::I64, 1));
        let arrays = arrays.map(|(tensor, array, len)| (key(tensor, array), Dtype::F32, len));
        let (wanted, entries): (Vec<_>, HashMap<_, _>) =
            (arrays.chain(steps).collect(), self.header.tensors());
        let records = entries.iter().map(|(key, &info)| (&**key, info));
        let found = match_names("entry", records, wanted.iter().map(|(key, ..)| &**key))?;
        for (info, (key, dtype, len)) in found.into_iter().zip(&wanted) {
            let name = format_args!("the file's entry {key:?}");
            check::same(format_args!("the type of {name}"), info.dtype, *dtype)?;
            check::length(name, info.shape.iter().product(), "the optimizer's", *len)?;
        }
        Ok(())
    }

    /// Moves `skipped` bytes into an entry that [`expect_arrays`](Self::expect_arrays) has checked.
    fn seek(&mut self, key: &str, skipped: usize) -> Checked {
        let &TensorInfo { data_offsets: (start, _), .. } =
            check::present(key, self.header.info(key))?;
        self.file
            .seek(SeekFrom::Start(self.data_start + (start + skipped) as u64))
            .map_err(io_error(&self.path))?;
        Ok(())
    }

    pub fn step(&mut self, tensor: &str) -> Checked<u32> {
        let mut bytes = [0; 8];
        self.seek(&key(tensor, STEP), 0)?;
        self.file.read_exact(&mut bytes).map_err(io_error(&self.path))?;
        let step = i64::from_le_bytes(bytes);
        u32::try_from(step)
            .map_err(|_| corrupt(&self.path, format!("the step count of {tensor:?} is {step}")))
    }

    /// Hands `range` of an array to `take` in multiples of `row` elements, each with the index of its first.
    pub fn read(
        &mut self,
        tensor: &str,
        array: &str,
        range: Range<usize>,
        row: usize,
        mut take: impl FnMut(usize, &[f32]) -> Checked,
    ) -> Checked {
        self.seek(&key(tensor, array), range.start * size_of::<f32>())?;
        pieces(range.len(), piece(row)).try_for_each(|piece| {
            let mut values = vec![0.0f32; piece.len()];
            self.file
                .read_exact(bytemuck::cast_slice_mut(&mut values))
                .map_err(io_error(&self.path))?;
            take(range.start + piece.start, &values)
        })
    }

    /// The user's own metadata.
    pub fn user_metadata(&self) -> BTreeMap<String, String> {
        let pairs = self.header.metadata().iter().flatten();
        pairs
            .filter_map(|(key, value)| Some((key.strip_prefix(USER_PREFIX)?.into(), value.clone())))
            .collect()
    }
}
