//! An open checkpoint: one file, or the shares of a set seen as one.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::io::{Cursor, Read, Seek};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::file::{CheckpointFile, Entry, FileTensor, Source, open_plain};
use super::folder::SetFiles;
use super::format::{ClockRecord, GroupRecord, LossScaleRecord, Manifest, corrupt};
use crate::check;
use crate::error::{Checked, ErrorKind, Result, named};
use crate::plan::span::overlap;
use crate::tensor::state::{Extent, MASTER};
use crate::tensor::{Holder, MatrixLayout};

/// The files that stay open at a time. Processes may often have only 1,024, or on macOS 256.
const MAX_OPEN_FILES: usize = 128;

/// A checkpoint whose header has been read. It needs no device. The [module](super) has an example.
///
/// It keeps its files open, so a later save to the same path does not change what it loads. If a set has more than
/// 64 shares, only some of the files stay open. A later commit to that folder can then make a load fail.
/// A file that is rewritten in place makes a load fail too: a load copies only bytes that it checked.
pub struct Checkpoint<'a> {
    path: PathBuf,
    files: Vec<CheckpointFile<'a>>,
    groups: Vec<GroupInfo>,
    tensors: Vec<TensorInfo>,
    pub(super) group_records: Vec<GroupRecord>,
    /// The contents of each of `tensors`.
    pub(super) contents: Vec<Contents>,
    /// The loss scale of each file.
    loss_scales: Vec<Option<LossScaleRecord>>,
    pub(crate) skipped_steps: u32,
    open_files: usize,
}

/// A group in a [`Checkpoint`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupInfo {
    /// The group's name.
    pub name: String,
    /// The [name](crate::Rule::NAME) of its rule.
    pub rule: String,
    /// The rule's settings, as JSON.
    pub settings: String,
}

/// A tensor in a [`Checkpoint`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The tensor's name.
    pub name: String,
    /// The name of its group.
    pub group: String,
    /// The number of elements in the whole tensor, also if the file is one share.
    pub len: usize,
    /// The tensor's shape, if it was given one before it was saved.
    pub shape: Option<Vec<usize>>,
    /// What Muon took for the tensor's matrices, if the tensor had blocks or more than two axes.
    pub layout: Option<MatrixLayout>,
    /// The number of steps that the tensor has taken.
    pub step: u32,
    /// The names of its arrays, in alphabetical order.
    pub arrays: Vec<String>,
}

/// Where the arrays of one tensor are.
#[derive(Default)]
pub(super) struct Contents {
    /// `None` in a file of the first release.
    pub holder: Option<Holder>,
    pub has_split_master: bool,
    pub arrays: BTreeMap<String, Vec<FileEntry>>,
    pub clock: Option<ClockRecord>,
    /// Whether the step count comes from a file with some of the tensor's elements.
    has_elements: bool,
}

/// An entry, and the number of the file that has it.
#[derive(Clone)]
pub(super) struct FileEntry {
    pub file: usize,
    pub entry: Entry,
}

impl Checkpoint<'static> {
    /// Opens a file, or a folder with a committed [`ShareSet`](super::ShareSet).
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        named("open", || Self::at(path.as_ref())?.with_sound_metadata())
    }

    pub(crate) fn at(path: &Path) -> Checked<Self> {
        if !path.is_dir() {
            return Self::of_source(path, open_plain(path)?);
        }
        let mut set = SetFiles::committed(path)?;
        loop {
            // A commit by another process deletes the set that the index named a moment ago.
            match (Self::of_set(&set), SetFiles::committed(path)) {
                (Err(_), Ok(newer)) if newer != set => set = newer,
                (outcome, _) => return outcome,
            }
        }
    }

    pub(super) fn of_set(set: &SetFiles) -> Checked<Self> {
        let open = |share: usize| {
            let path = set.path(share);
            let label = set.label(share);
            let opened = CheckpointFile::open(&path, open_plain(&path)?)?;
            // Damage that looked like a disagreement between shares would send the user to the wrong file.
            opened.0.verify_metadata()?;
            match opened.0.label.as_deref().unwrap_or("no share") {
                found if found == label => Ok(opened),
                found => {
                    Err(corrupt(&path, format!("it is stale: it is {found}, and not {label}")))
                }
            }
        };
        let mut checkpoint = Self::of_first(&set.folder, open(0)?);
        let indices = checkpoint
            .tensors
            .iter()
            .enumerate()
            .map(|(index, tensor)| (tensor.name.clone(), index));
        let indices = indices.collect();
        (1..set.count).try_for_each(|share| checkpoint.merge(open(share)?, &indices))?;
        Ok(checkpoint)
    }
}

impl<'a> Checkpoint<'a> {
    /// Reads a checkpoint that runs from the reader's position to its end.
    pub fn from_reader(reader: impl Read + Seek + Send + 'a) -> Result<Self> {
        named("open", || {
            Self::of_source(Path::new("the reader"), Box::new(reader))?.with_sound_metadata()
        })
    }

    /// Reads a checkpoint from memory.
    pub fn from_bytes(bytes: &'a [u8]) -> Result<Self> {
        named("open", || {
            Self::of_source(Path::new("the bytes"), Box::new(Cursor::new(bytes)))?
                .with_sound_metadata()
        })
    }

    fn of_source(path: &Path, source: Box<dyn Source + 'a>) -> Checked<Self> {
        Ok(Self::of_first(path, CheckpointFile::open(path, source)?))
    }

    fn with_sound_metadata(self) -> Checked<Self> {
        self.files.iter().try_for_each(CheckpointFile::verify_metadata).map(|()| self)
    }

    fn of_first(
        path: &Path,
        (file, manifest, tensors): (CheckpointFile<'a>, Manifest, Vec<FileTensor>),
    ) -> Self {
        let groups = manifest.groups.iter().map(|GroupRecord { name, rule, settings, .. }| {
            GroupInfo { name: name.clone(), rule: rule.clone(), settings: settings.to_string() }
        });
        let infos = tensors.iter().map(|FileTensor { record, step, .. }| TensorInfo {
            name: record.name.clone(),
            group: record.group.clone(),
            len: record.total,
            shape: record.shape.clone(),
            layout: record.layout.clone(),
            step: *step,
            arrays: Vec::new(),
        });
        let mut checkpoint = Self {
            path: path.into(),
            files: vec![file],
            groups: groups.collect(),
            tensors: infos.collect(),
            group_records: manifest.groups,
            contents: tensors.iter().map(|_| Contents::default()).collect(),
            loss_scales: vec![manifest.loss_scale],
            skipped_steps: manifest.skipped_steps,
            open_files: 1,
        };
        tensors
            .into_iter()
            .enumerate()
            .for_each(|(index, tensor)| checkpoint.take_arrays(index, tensor, 0));
        checkpoint
    }

    fn take_arrays(&mut self, index: usize, tensor: FileTensor, file: usize) {
        let info = &mut self.tensors[index];
        let contents = &mut self.contents[index];
        let has_elements = tensor.has_elements();
        // A shard with no element of a tensor gets no gradient for it, so its count and its arrays mean nothing.
        if has_elements && !contents.has_elements {
            (*contents, info.step) = (
                Contents { holder: tensor.record.holder, has_elements, ..Contents::default() },
                tensor.step,
            );
        } else if !has_elements && contents.has_elements {
            return;
        }
        contents.has_split_master |= tensor.record.split;
        contents.clock = contents.clock.or(tensor.record.average);
        // One lent share makes the whole master copy doubtful.
        contents.holder =
            contents.holder.filter(|&holder| holder == Holder::Lent).or(tensor.record.holder);
        (info.step, info.shape) =
            (info.step.max(tensor.step), info.shape.take().or(tensor.record.shape));
        for (name, entry) in tensor.arrays {
            let entries = contents.arrays.entry(name).or_default();
            entries.extend((!entry.range.is_empty()).then_some(FileEntry { file, entry }));
        }
        info.arrays = contents.arrays.keys().cloned().collect();
    }

    /// Takes in a further share, which must agree with those before it.
    fn merge(
        &mut self,
        (mut file, manifest, tensors): (CheckpointFile<'a>, Manifest, Vec<FileTensor>),
        indices: &HashMap<String, usize>,
    ) -> Checked {
        let path = &file.path;
        let share = format_args!("in {path:?}, unlike the shares before it,");
        check::same(
            format_args!("{share} the number of groups"),
            manifest.groups.len(),
            self.groups.len(),
        )?;
        let first: HashMap<_, _> =
            self.group_records.iter().map(|group| (&group.name, group)).collect();
        for own in &manifest.groups {
            let text = |group: &GroupRecord| format!("{} {}", group.rule, group.settings);
            let first = first.get(&own.name).map_or("absent".into(), |first| text(first));
            check::same(format_args!("{share} group {:?}", own.name), text(own), first)?;
        }
        check::same(
            format_args!("{share} the number of tensors"),
            tensors.len(),
            self.tensors.len(),
        )?;
        for tensor in tensors {
            let record = &tensor.record;
            let name = &tensor.record.name;
            let unexpected = || ErrorKind::Unexpected { name: format!("{share} tensor {name:?}") };
            let index = *indices.get(name).ok_or_else(unexpected)?;
            let first = &self.tensors[index];
            check::same(format_args!("{share} the length of {name:?}"), record.total, first.len)?;
            check::same(
                format_args!("{share} the group of {name:?}"),
                &record.group,
                &first.group,
            )?;
            if let (Some(own), Some(first)) = (&record.shape, &first.shape) {
                check::same(format_args!("{share} the shape of {name:?}"), own, first)?;
            }
            if tensor.has_elements() && self.contents[index].has_elements {
                check::same(
                    format_args!("{share} the step count of {name:?}"),
                    tensor.step,
                    first.step,
                )?;
                let debt = |clock: Option<ClockRecord>| clock.map(ClockRecord::share_owed);
                let name = format_args!("{share} the share that the average of {name:?} owes");
                check::same(name, debt(record.average), debt(self.contents[index].clock))?;
            }
            self.take_arrays(index, tensor, self.files.len());
        }
        self.loss_scales.push(manifest.loss_scale);
        // Half of the open files are left for the shares that a load turns out to need.
        file.source.take_if(|_| self.open_files >= MAX_OPEN_FILES / 2);
        self.open_files += usize::from(file.source.is_some());
        self.files.push(file);
        Ok(())
    }

    /// The format version: 1, or 2 for a checkpoint that is compact or has state for rows, columns or whole tensors.
    pub fn version(&self) -> u32 {
        self.files.iter().map(|file| file.version).fold(0, u32::max)
    }

    /// The parameter groups.
    pub fn groups(&self) -> &[GroupInfo] {
        &self.groups
    }

    /// The tensors, in the order in which they were added.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// The metadata that you saved. For a set of shares, this is the metadata of share 0.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.files[0].user_metadata
    }

    /// The library whose state this was converted from, if any. The converter writes `"torch"`.
    pub fn origin(&self) -> Option<&str> {
        self.files[0].origin.as_deref()
    }

    /// See `adapter::CheckpointExt`.
    pub(crate) fn fingerprint(&self) -> u32 {
        self.files[0].fingerprint
    }

    /// The path of the file or of the folder. For a reader or for bytes, it is the placeholder that error messages
    /// use.
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Reads all of the checkpoint, and compares it with its checksums. Every load does this itself.
    pub fn verify(&mut self) -> Result<()> {
        for file in &mut self.files {
            file.is_verified = false;
        }
        named("verify", || self.verify_files(0..self.files.len()))
    }

    /// Verifies the metadata and the step counts of every file, and the entries of `files`.
    pub(super) fn verify_files(&mut self, files: impl IntoIterator<Item = usize>) -> Checked {
        self.files.iter().try_for_each(CheckpointFile::verify_metadata)?;
        self.files.iter().try_for_each(CheckpointFile::verify_steps)?;
        files.into_iter().try_for_each(|file| self.with_file(file, CheckpointFile::verify_entries))
    }

    /// Runs `task` on a file, which stays open afterwards if there is room. A share's name holds the id of its
    /// set, so a share that is opened again is the same.
    pub(super) fn with_file<T>(
        &mut self,
        index: usize,
        task: impl FnOnce(&mut CheckpointFile<'a>) -> Checked<T>,
    ) -> Checked<T> {
        let file = &mut self.files[index];
        if file.source.is_some() {
            return task(file);
        }
        file.source = Some(open_plain(&file.path)?);
        let outcome = task(file);
        file.source.take_if(|_| self.open_files >= MAX_OPEN_FILES);
        self.open_files += usize::from(file.source.is_some());
        outcome
    }

    /// The dynamic loss scale, which all shares must agree on.
    pub(crate) fn loss_scale(&self) -> Checked<Option<LossScaleRecord>> {
        for (file, &own) in self.files.iter().zip(&self.loss_scales) {
            let name = format_args!("in {:?}, unlike the first share, the loss scale", file.path);
            check::same(name, own, self.loss_scales[0])?;
        }
        Ok(self.loss_scales[0])
    }

    /// The entries that hold `wanted` of an array of tensor number `tensor`, in order. Each element must be in
    /// exactly one entry.
    pub(super) fn entries_over(
        &self,
        tensor: usize,
        array: &str,
        wanted: &Range<usize>,
    ) -> Checked<Vec<FileEntry>> {
        let all = self.contents[tensor].arrays.get(array).into_iter().flatten();
        let mut entries: Vec<_> =
            all.filter(|own| !overlap(&own.entry.range, wanted).is_empty()).cloned().collect();
        entries.sort_by_key(|own| own.entry.range.start);
        // Each share has a copy of a tensor's one number.
        entries
            .dedup_by(|own, first| [own, first].iter().all(|of| of.entry.extent == Extent::Tensor));
        let name = |at| {
            format!("element {at} of the checkpoint's {array} of {:?}", self.tensors[tensor].name)
        };
        let mut next = wanted.start;
        for range in entries.iter().map(|own| overlap(&own.entry.range, wanted)) {
            if range.start < next {
                return Err(ErrorKind::Duplicate { name: name(range.start) });
            }
            next = if range.start == next { range.end } else { break };
        }
        if next < wanted.end { Err(ErrorKind::Missing { name: name(next) }) } else { Ok(entries) }
    }

    /// Checks that the checkpoint would load into an optimizer that holds whole tensors.
    pub(super) fn check_whole(&self) -> Checked {
        self.loss_scale()?;
        for (index, (tensor, contents)) in self.tensors.iter().zip(&self.contents).enumerate() {
            // A compact share of owned weights has a master copy beside them, and any other share has none.
            let is_optional =
                |array: &str| array == MASTER && contents.holder == Some(Holder::Owned);
            for (array, entries) in contents.arrays.iter().filter(|(array, _)| !is_optional(array))
            {
                let uncut = entries.first().filter(|first| first.entry.extent != Extent::Element);
                self.entries_over(
                    index,
                    array,
                    &uncut.map_or(0..tensor.len, |first| first.entry.range.clone()),
                )?;
            }
        }
        Ok(())
    }
}

impl FileTensor {
    /// Files of the first release do not say where a shard ends, so in them a shard with no array at all counts as
    /// empty.
    fn has_elements(&self) -> bool {
        self.record.len.is_some_and(|len| len > 0)
            || self.arrays.values().any(|entry| !entry.range.is_empty())
    }
}

impl fmt::Debug for Checkpoint<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint")
            .field("path", &self.path)
            .field("version", &self.version())
            .field("tensors", &self.tensors.len())
            .finish_non_exhaustive()
    }
}
