//! One file of a checkpoint: its header is read and checked, and its entries are then read on request.
//!
//! A load reads an entry twice, to check it and to copy it, and the file may be rewritten in
//! between. So entries are read in *chunks*, and a chunk must have the same CRC-32 at every read.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use cubestep_kernels::tile::walk::TILE;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::format::{
    CHECKSUMS_KEY, COMPACT, MANIFEST_KEY, Manifest, ORIGIN_KEY, PORTABLE, SHARE_KEY, TensorRecord,
    USER_PREFIX, VERSION_KEY, check_keys, corrupt, io_error, key, metadata_checksum, of_pytorch,
    storage_of, unversioned,
};
use crate::check;
use crate::error::{Checked, ErrorKind};
use crate::plan::span::pieces;
use crate::tensor::state::{Extent, STEP, Storage};
use crate::tensor::values::Values;

/// A limit that is larger than the header of 100,000 tensors with the longest names, in which every character is
/// escaped.
const MAX_HEADER_BYTES: u64 = 1 << 33;
/// The most elements in a tensor. Below this length, sizes in bytes cannot overflow.
const MAX_LEN: u64 = check::addressable(1 << 48);
/// The bytes in a chunk. Chunks are counted from the start of their entry.
const CHUNK_BYTES: usize = 1 << 17;

pub(super) trait Source: Read + Seek + Send {}
impl<T: Read + Seek + Send> Source for T {}

/// One array of one tensor, as one file has it.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    /// Where its bytes begin in the source.
    position: u64,
    pub storage: Storage,
    pub extent: Extent,
    /// The numbers that it holds, counted from the start of the whole array.
    pub range: Range<usize>,
}

/// A tensor as one file has it.
pub(super) struct FileTensor {
    pub record: TensorRecord,
    pub step: u32,
    pub arrays: BTreeMap<String, Entry>,
}

/// Where the bytes of one entry lie, and the CRC-32 that they must have.
struct Span {
    key: String,
    position: u64,
    len: usize,
    /// `None` in a file with no checksums, as those of the first release are.
    checksum: Option<u32>,
}

impl Span {
    fn check(&self, path: &Path, found: u32) -> Checked {
        if self.checksum.is_none_or(|checksum| checksum == found) {
            return Ok(());
        }
        let (tensor, array) = self.key.rsplit_once('/').unwrap_or_default();
        let reason =
            format!("{array} of tensor {tensor:?} is damaged: it does not match its checksum");
        Err(corrupt(path, reason))
    }
}

pub(super) struct CheckpointFile<'a> {
    pub path: PathBuf,
    /// `None` while the file is closed, to save on file descriptors.
    pub source: Option<Box<dyn Source + 'a>>,
    pub version: u32,
    /// Which share of which set the file is.
    pub label: Option<String>,
    pub origin: Option<String>,
    pub user_metadata: BTreeMap<String, String>,
    /// The CRC-32 of all its metadata, which holds the checksums of its entries.
    pub fingerprint: u32,
    /// Whether every entry has been read, and has matched its checksum.
    pub is_verified: bool,
    /// Where the file begins in the source.
    start: u64,
    /// The entries, in the order of their bytes.
    spans: Vec<Span>,
    /// The CRC-32 of each chunk that has been read, by its position.
    seen: HashMap<u64, u32>,
    is_metadata_damaged: bool,
}

/// Opens a plain file. A named pipe would block, and a device has no end.
pub(super) fn open_plain(path: &Path) -> Checked<Box<dyn Source>> {
    let open = || match fs::metadata(path)?.is_file() {
        true => File::open(path),
        false => Err(io::Error::other("it is not a plain file")),
    };
    Ok(Box::new(open().map_err(io_error(path))?))
}

/// The error for a file with no safetensors header, if its first bytes show what it is.
fn recognise(path: &Path, source: &mut dyn Source, start: u64) -> Option<ErrorKind> {
    let mut first = [0; 4];
    source.seek(SeekFrom::Start(start)).ok()?;
    source.read_exact(&mut first).ok()?;
    of_pytorch(path, &first)
}

fn metadata_of(header: &Metadata) -> BTreeMap<String, String> {
    header.metadata().clone().into_iter().flatten().collect()
}

fn fingerprint_of(metadata: &BTreeMap<String, String>) -> u32 {
    crc32fast::hash(&serde_json::to_vec(metadata).unwrap_or_default())
}

fn changed(path: &Path) -> ErrorKind {
    corrupt(path, "it has changed since it was opened")
        .advise("wait until nothing writes to it, and then open it and load again")
}

/// The safetensors header at `start`, and where the arrays begin. The `safetensors` crate's reader
/// wants the whole file in memory.
fn read_header(path: &Path, source: &mut dyn Source, start: u64) -> Checked<(Metadata, u64)> {
    let failed = io_error(path);
    let size = source.seek(SeekFrom::End(0)).map_err(&failed)?.saturating_sub(start);
    let truncated =
        |due: u64| corrupt(path, format!("it is truncated: it has {size} bytes, and needs {due}"));
    if size < 8 {
        return Err(truncated(8));
    }
    let mut length = [0; 8];
    source
        .seek(SeekFrom::Start(start))
        .and_then(|_| source.read_exact(&mut length))
        .map_err(&failed)?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err(corrupt(path, "it does not begin as a safetensors file does"));
    }
    if size < 8 + length {
        return Err(truncated(8 + length));
    }
    // The header is parsed as it is read, so a damaged length costs no memory.
    let header: Metadata =
        serde_json::from_reader(BufReader::new(source.take(length))).map_err(|error| {
            if error.is_io() {
                failed(error.into())
            } else {
                corrupt(path, format!("its header: {error}"))
            }
        })?;
    match (8 + length).saturating_add(header.data_len() as u64) {
        due if size < due => Err(truncated(due)),
        due if size > due => {
            Err(corrupt(path, format!("it has {} bytes after its end", size - due)))
        }
        _ => Ok((header, start + 8 + length)),
    }
}

/// Checks the entry `name` of a tensor, whose bytes begin at `position`.
fn entry_of(
    record: &TensorRecord,
    name: &str,
    info: &TensorInfo,
    position: u64,
    version: u32,
) -> Checked<Entry> {
    let what = format_args!("the file's entry {:?}", key(&record.name, name));
    let described = record.arrays.get(name).filter(|_| version >= COMPACT);
    let storage = storage_of(info.dtype, described.and_then(|array| array.code));
    let Some(storage) = storage.filter(|&storage| version >= COMPACT || storage == Storage::F32)
    else {
        let found = format!("{:?}", info.dtype);
        let expected = "F32".into();
        return Err(ErrorKind::Mismatch { name: format!("the type of {what}"), found, expected });
    };
    let bytes = info.data_offsets.1 - info.data_offsets.0;
    let (len, extent) = described
        .map_or((bytes / storage.dtype().size(), Extent::Element), |array| {
            (array.len, array.extent)
        });
    check::at_most(format_args!("the length of {what}"), len as u64, record.total.max(1) as u64)
        .or_else(|_| check::length(what, len, "its tensor", record.total))?;
    check::same(format_args!("the size in bytes of {what}"), bytes, storage.bytes(len))?;
    let range = match extent {
        Extent::Element => {
            check::range(what, record.start..record.start.saturating_add(len), 0..record.total)?
        }
        _ => 0..len,
    };
    if matches!(storage, Storage::Block8(_)) && len > 0 {
        let start = range.start;
        check::setting(
            format_args!("the start of {what}"),
            start as f64,
            start % TILE == 0,
            "a multiple of TILE",
        )?;
    }
    Ok(Entry { position, storage, extent, range })
}

fn check_record(record: &TensorRecord) -> Checked {
    let name = format_args!("the file's tensor {:?}", record.name);
    check::at_most(format_args!("the length of {name}"), record.total as u64, MAX_LEN)?;
    if let Some(clock) = record.average {
        check::share("the share that the file's average owes", clock.owed.into())?;
        check::share("the rate of the file's average", clock.rate.into())?;
    }
    record.shape.as_ref().map_or(Ok(()), |shape| check::shape(name, shape, record.total))
}

impl<'a> CheckpointFile<'a> {
    /// Reads the header. It returns the manifest too, with its tensors moved to a list of their own.
    pub fn open(
        path: &Path,
        mut source: Box<dyn Source + 'a>,
    ) -> Checked<(Self, Manifest, Vec<FileTensor>)> {
        let start = source.stream_position().map_err(io_error(path))?;
        let (header, data_start) = read_header(path, &mut *source, start)
            .map_err(|error| recognise(path, &mut *source, start).unwrap_or(error))?;
        let metadata = metadata_of(&header);
        if !metadata.contains_key(VERSION_KEY) {
            return Err(unversioned(path, &metadata));
        }
        let value = |key: &str| {
            metadata.get(key).ok_or_else(|| corrupt(path, format!("its metadata has no {key:?}")))
        };
        let version = match (value(VERSION_KEY)?.parse(), value(VERSION_KEY)?) {
            (Ok(version @ PORTABLE..=COMPACT), _) => version,
            (Ok(found), _) if found > COMPACT => {
                return Err(ErrorKind::NewerVersion {
                    path: path.into(),
                    found,
                    supported: COMPACT,
                });
            }
            (_, text) => return Err(corrupt(path, format!("its format version is {text:?}"))),
        };
        check_keys(path, &metadata)?;
        let mut manifest: Manifest = serde_json::from_str(value(MANIFEST_KEY)?)
            .map_err(|error| corrupt(path, format!("its manifest: {error}")))?;

        let user = metadata.iter().filter_map(|(key, value)| {
            Some((key.strip_prefix(USER_PREFIX)?.into(), value.clone()))
        });
        let mut file = Self {
            path: path.into(),
            source: Some(source),
            version,
            label: metadata.get(SHARE_KEY).cloned(),
            origin: metadata.get(ORIGIN_KEY).cloned(),
            user_metadata: user.collect(),
            fingerprint: fingerprint_of(&metadata),
            is_verified: false,
            start,
            spans: Vec::new(),
            seen: HashMap::new(),
            is_metadata_damaged: false,
        };
        let entries: BTreeMap<_, _> = header.tensors().into_iter().collect();
        let tensors =
            file.read_tensors(std::mem::take(&mut manifest.tensors), &entries, data_start)?;
        for (key, info) in &entries {
            let (first, end) = info.data_offsets;
            let position = data_start + first as u64;
            file.spans.push(Span { key: key.clone(), position, len: end - first, checksum: None });
        }
        if version >= COMPACT || metadata.contains_key(CHECKSUMS_KEY) {
            let text = value(CHECKSUMS_KEY)?;
            let values = text
                .as_bytes()
                .chunks(8)
                .map(|hex| u32::from_str_radix(str::from_utf8(hex).ok()?, 16).ok());
            let values = values
                .collect::<Option<Vec<_>>>()
                .filter(|_| text.len() == 8 * (1 + entries.len()));
            let values =
                values.ok_or_else(|| corrupt(path, "it has not one checksum for each entry"))?;
            file.is_metadata_damaged = values[0] != metadata_checksum(&metadata);
            for (span, &value) in file.spans.iter_mut().zip(&values[1..]) {
                span.checksum = Some(value);
            }
        }
        file.spans.sort_by_key(|span| span.position);
        Ok((file, manifest, tensors))
    }

    /// Finds the tensor that each entry belongs to, and reads the step counts.
    fn read_tensors(
        &mut self,
        records: Vec<TensorRecord>,
        entries: &BTreeMap<String, &TensorInfo>,
        data_start: u64,
    ) -> Checked<Vec<FileTensor>> {
        let position = |info: &TensorInfo| data_start + info.data_offsets.0 as u64;
        let mut tensors = Vec::new();
        let mut indices = HashMap::new();
        for record in records {
            check_record(&record)?;
            if indices.insert(record.name.clone(), tensors.len()).is_some() {
                return Err(ErrorKind::Duplicate {
                    name: format!("the file's tensor {:?}", record.name),
                });
            }
            let key = key(&record.name, STEP);
            let name = format_args!("the file's entry {key:?}");
            let info = check::present(name, entries.get(&key))?;
            check::same(format_args!("the type of {name}"), info.dtype, Dtype::I64)?;
            check::length(name, info.shape.iter().product(), "a step count", 1)?;
            let mut bytes = [0; 8];
            self.read_chunk(position(info), &mut bytes)?;
            let step = i64::from_le_bytes(bytes);
            let step = u32::try_from(step).map_err(|_| {
                corrupt(&self.path, format!("the step count of {:?} is {step}", record.name))
            })?;
            tensors.push(FileTensor { record, step, arrays: BTreeMap::new() });
        }
        for (key, info) in entries {
            let found = key
                .rsplit_once('/')
                .and_then(|(tensor, array)| Some((*indices.get(tensor)?, array)));
            let (index, array) = found.ok_or_else(|| ErrorKind::Unexpected {
                name: format!("the file's entry {key:?}"),
            })?;
            if array != STEP {
                let entry =
                    entry_of(&tensors[index].record, array, info, position(info), self.version)?;
                tensors[index].arrays.insert(array.into(), entry);
            }
        }
        Ok(tensors)
    }

    fn source(&mut self) -> Checked<&mut (dyn Source + 'a)> {
        let source = match &mut self.source {
            Some(source) => source,
            closed => closed.insert(open_plain(&self.path)?),
        };
        Ok(&mut **source)
    }

    /// Fills `out` with the chunk at `position`, and returns the chunk's hash.
    fn read_chunk(&mut self, position: u64, out: &mut [u8]) -> Checked<crc32fast::Hasher> {
        let source = self.source()?;
        let read = source.seek(SeekFrom::Start(position)).and_then(|_| source.read_exact(out));
        read.map_err(io_error(&self.path))?;
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(out);
        let found = hasher.clone().finalize();
        if *self.seen.entry(position).or_insert(found) != found {
            return Err(changed(&self.path));
        }
        Ok(hasher)
    }

    /// `range` of an entry. In 8 bits, it must begin at a tile.
    pub fn read(&mut self, entry: &Entry, range: Range<usize>) -> Checked<Values<'static>> {
        let storage = entry.storage;
        let first = storage.bytes(range.start - entry.range.start);
        let len = storage.bytes(range.len());
        let chunks_start = first / CHUNK_BYTES * CHUNK_BYTES;
        let chunks_end =
            (first + len).next_multiple_of(CHUNK_BYTES).min(storage.bytes(entry.range.len()));
        let mut bytes = vec![0; chunks_end - chunks_start];
        for (index, chunk) in bytes.chunks_mut(CHUNK_BYTES).enumerate() {
            let position = entry.position + (chunks_start + index * CHUNK_BYTES) as u64;
            // After a failure, the next load checks the file again before it copies.
            self.read_chunk(position, chunk).inspect_err(|_| self.is_verified = false)?;
        }
        bytes.drain(..first - chunks_start);
        bytes.truncate(len);
        Ok(Values { storage, len: range.len(), bytes: bytes.into() })
    }

    pub fn verify_metadata(&self) -> Checked {
        match self.is_metadata_damaged {
            true => {
                Err(corrupt(&self.path, "its metadata is damaged: it does not match its checksum"))
            }
            false => Ok(()),
        }
    }

    /// Compares the step counts, as they were read at the opening, with their checksums.
    pub fn verify_steps(&self) -> Checked {
        let is_step = |span: &&Span| span.key.rsplit('/').next() == Some(STEP);
        for span in self.spans.iter().filter(is_step) {
            if let Some(&found) = self.seen.get(&span.position) {
                span.check(&self.path, found)?;
            }
        }
        Ok(())
    }

    /// Reads every entry, and compares it with its checksum, unless the file is already verified.
    pub fn verify_entries(&mut self) -> Checked {
        if self.is_verified {
            return Ok(());
        }
        let mut buffer = vec![0; CHUNK_BYTES];
        for index in 0..self.spans.len() {
            let Span { position, len, .. } = self.spans[index];
            let mut hasher = crc32fast::Hasher::new();
            for piece in pieces(len, CHUNK_BYTES) {
                let chunk = &mut buffer[..piece.len()];
                hasher.combine(&self.read_chunk(position + piece.start as u64, chunk)?);
            }
            self.spans[index].check(&self.path, hasher.finalize())?;
        }
        if self.spans.iter().any(|span| span.checksum.is_none()) {
            self.check_header_is_unchanged()?;
        }
        self.is_verified = true;
        Ok(())
    }

    /// Without checksums, nothing else shows that the entries belong to the header that was read.
    fn check_header_is_unchanged(&mut self) -> Checked {
        let path = self.path.clone();
        let start = self.start;
        let (header, data_start) = read_header(&path, self.source()?, start)?;
        let is_in_place = |span: &Span| {
            let position = |info: &TensorInfo| data_start + info.data_offsets.0 as u64;
            header.info(&span.key).map(position) == Some(span.position)
        };
        let has_same_metadata = fingerprint_of(&metadata_of(&header)) == self.fingerprint;
        if has_same_metadata && self.spans.iter().all(is_in_place) {
            return Ok(());
        }
        Err(changed(&path))
    }
}
