//! Finds cubestep's state in the record of a `Learner`'s optimizer.
//!
//! The state is one cubestep checkpoint, cut into tensors of bytes. Release 0.1.1 wrote it as a
//! single tensor. burn-pack refuses a tensor above 10 GiB and a file above 100 GiB, so this module
//! reads the record's index itself.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use burn_pack::{EXTENSION, FORMAT_VERSION, HEADER_SIZE, Header, aligned_data_section_start};
use serde::Deserialize;

/// The id of the placeholder whose state in the record is cubestep's checkpoint.
pub(crate) const PLACEHOLDER: u64 = u64::from_be_bytes(*b"cubestep");

/// The name of the placeholder's tensor that has piece number `index` of the checkpoint.
pub(crate) fn piece_name(index: usize) -> String {
    if index == 0 { "checkpoint".into() } else { format!("checkpoint.{index}") }
}

/// The pieces in their order. `take` gives the piece of a name, if there is one.
pub(crate) fn take_pieces<T>(mut take: impl FnMut(&str) -> Option<T>) -> Vec<T> {
    (0..).map_while(|index| take(&piece_name(index))).collect()
}

/// The part of a burnpack file's index that says where its tensors are.
#[derive(Deserialize)]
struct Index {
    tensors: BTreeMap<String, Entry>,
}

#[derive(Deserialize)]
struct Entry {
    data_offsets: (u64, u64),
}

/// A record's file, and the ranges of its bytes that together are cubestep's checkpoint.
type Carried = (File, Vec<Range<u64>>);

/// Opens the record at `path`. It returns `None` for a record with no state of cubestep.
pub(crate) fn carried_ranges(path: &Path) -> Result<Option<Carried>, Box<dyn std::error::Error>> {
    // Burn adds the extension when it saves to a path that has none.
    let lacks_extension = path.extension().is_none() && !path.exists();
    let mut file =
        File::open(if lacks_extension { path.with_extension(EXTENSION) } else { path.into() })?;
    let mut header = [0; HEADER_SIZE];
    file.read_exact(&mut header)?;
    let header = Header::from_bytes(&header)?;
    if header.version > FORMAT_VERSION {
        return Err(burn_pack::Error::InvalidVersion.into());
    }
    let index_bytes = io::BufReader::new((&file).take(header.metadata_size.into()));
    let mut index: Index = ciborium::from_reader(index_bytes)?;

    let data_start = aligned_data_section_start(header.metadata_size as usize) as u64;
    let data_len = file.metadata()?.len().saturating_sub(data_start);
    let mut ranges = Vec::new();
    for entry in take_pieces(|name| index.tensors.remove(&format!("{PLACEHOLDER}.{name}"))) {
        let (start, end) = entry.data_offsets;
        if start > end || end > data_len {
            return Err("the file ends before the optimizer's state does".into());
        }
        ranges.push(data_start + start..data_start + end);
    }
    Ok((!ranges.is_empty()).then_some((file, ranges)))
}

/// Reads a range of each of several sources, as if the ranges were one file.
pub(crate) struct Joined<R> {
    parts: Vec<(R, Range<u64>)>,
    /// Where each part ends in the whole.
    ends: Vec<u64>,
    position: u64,
}

impl<R> Joined<R> {
    pub fn new(parts: Vec<(R, Range<u64>)>) -> Self {
        let mut ends = Vec::new();
        let mut end = 0;
        for (_, range) in &parts {
            end += range.end - range.start;
            ends.push(end);
        }
        Self { parts, ends, position: 0 }
    }

    pub fn total_bytes(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }
}

impl<'a> Joined<&'a File> {
    pub fn of_file(file: &'a File, ranges: Vec<Range<u64>>) -> Self {
        Self::new(ranges.into_iter().map(|range| (file, range)).collect())
    }
}

impl<R: Read + Seek> Read for Joined<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let index = self.ends.partition_point(|&end| end <= self.position);
        let Some((source, range)) = self.parts.get_mut(index) else { return Ok(0) };
        let left = self.ends[index] - self.position;
        source.seek(SeekFrom::Start(range.end - left))?;
        let count = source.by_ref().take(left).read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl<R> Seek for Joined<R> {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let position = match target {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.total_bytes().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
