//! One file of a checkpoint: its header is read and checked, and its entries are then read on request.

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
    USER_PREFIX, VERSION_KEY, corrupt, io_error, key, metadata_checksum, storage_of,
};
use crate::check;
use crate::error::{Checked, ErrorKind};
use crate::plan::span::pieces;
use crate::plan::state::{Extent, STEP, Storage};
use crate::plan::values::Values;

/// A limit that is larger than the header of 100,000 tensors with the longest names, in which every character is
/// escaped.
const MAX_HEADER_BYTES: u64 = 1 << 33;
/// The most elements in a tensor. Below this length, sizes in bytes cannot overflow.
const MAX_LEN: u64 = check::addressable(1 << 48);
/// The bytes that are checked at a time.
const VERIFIED_BYTES: usize = 1 << 18;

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

/// The bytes of one entry, and the CRC-32 that they must have.
struct Checksum {
    key: String,
    position: u64,
    len: usize,
    value: u32,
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
    /// The checksums that have still to be verified. Files of the first release have no checksums.
    checksums: Vec<Checksum>,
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

/// The safetensors header, and where the arrays begin. The `safetensors` crate's reader wants the whole file in
/// memory.
fn read_header(path: &Path, source: &mut dyn Source) -> Checked<(Metadata, u64)> {
    let failed = io_error(path);
    let start = source.stream_position().map_err(&failed)?;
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
        let (found, expected) = (format!("{:?}", info.dtype), "F32".into());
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
    record.shape.as_ref().map_or(Ok(()), |shape| check::shape(name, shape, record.total))
}

impl<'a> CheckpointFile<'a> {
    /// Reads the header. It returns the manifest too, with its tensors moved to a list of their own.
    pub fn open(
        path: &Path,
        mut source: Box<dyn Source + 'a>,
    ) -> Checked<(Self, Manifest, Vec<FileTensor>)> {
        let (header, data_start) = read_header(path, &mut *source)?;
        let metadata: BTreeMap<_, _> = header.metadata().clone().into_iter().flatten().collect();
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
            fingerprint: crc32fast::hash(&serde_json::to_vec(&metadata).unwrap_or_default()),
            checksums: Vec::new(),
            is_metadata_damaged: false,
        };
        let entries: BTreeMap<_, _> = header.tensors().into_iter().collect();
        let tensors =
            file.read_tensors(std::mem::take(&mut manifest.tensors), &entries, data_start)?;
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
            file.checksums.extend(entries.into_iter().zip(&values[1..]).map(
                |((key, info), &value)| {
                    let (start, end) = info.data_offsets;
                    Checksum { key, position: data_start + start as u64, len: end - start, value }
                },
            ));
            file.checksums.sort_by_key(|checksum| checksum.position);
        }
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
        let (mut tensors, mut indices) = (Vec::new(), HashMap::new());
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
            self.read_at(position(info), &mut bytes)?;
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

    fn read_at(&mut self, position: u64, out: &mut [u8]) -> Checked {
        let source = match &mut self.source {
            Some(source) => source,
            closed => closed.insert(open_plain(&self.path)?),
        };
        source
            .seek(SeekFrom::Start(position))
            .and_then(|_| source.read_exact(out))
            .map_err(io_error(&self.path))
    }

    /// `range` of an entry. In 8 bits, it must begin at a tile.
    pub fn read(&mut self, entry: &Entry, range: Range<usize>) -> Checked<Values<'static>> {
        let storage = entry.storage;
        let mut bytes = vec![0; storage.bytes(range.len())];
        self.read_at(
            entry.position + storage.bytes(range.start - entry.range.start) as u64,
            &mut bytes,
        )?;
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

    /// Reads every entry, and compares it with its checksum. A second call reads nothing.
    pub fn verify_entries(&mut self) -> Checked {
        let (checksums, mut buffer) =
            (std::mem::take(&mut self.checksums), vec![0; VERIFIED_BYTES]);
        let outcome = checksums.iter().try_for_each(|Checksum { key, position, len, value }| {
            let mut hasher = crc32fast::Hasher::new();
            for piece in pieces(*len, VERIFIED_BYTES) {
                self.read_at(position + piece.start as u64, &mut buffer[..piece.len()])?;
                hasher.update(&buffer[..piece.len()]);
            }
            if hasher.finalize() == *value {
                return Ok(());
            }
            let (tensor, array) = key.rsplit_once('/').unwrap_or_default();
            Err(corrupt(
                &self.path,
                format!("{array} of tensor {tensor:?} is damaged: it does not match its checksum"),
            ))
        });
        outcome.inspect_err(|_| self.checksums = checksums)
    }
}
