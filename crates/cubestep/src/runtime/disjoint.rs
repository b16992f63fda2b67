//! Finds overlaps among buffers. Memory that a launch writes must not be part of any other argument.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::buffer::Buffer;
use crate::error::{Checked, ErrorKind};

/// Named ranges of memory, none of which overlaps another.
// For each space of `Buffer::place`, it maps a range's first byte to its end and its name.
#[derive(Debug)]
pub struct DisjointRanges<Name = String>(FxHashMap<usize, BTreeMap<usize, (usize, Name)>>);

/// A tensor's name, which is put in quotes only if an error needs it.
pub(crate) struct Quoted<'a>(pub &'a Arc<str>);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

impl<Name> Default for DisjointRanges<Name> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<Name: Display> DisjointRanges<Name> {
    /// Inserts `buffer`, which is known to overlap none of the ranges.
    pub(crate) fn insert(&mut self, name: Name, buffer: &Buffer) {
        let (space, bytes) = buffer.place();
        if !bytes.is_empty() {
            self.0.entry(space).or_default().insert(bytes.start, (bytes.end, name));
        }
    }

    /// Inserts `buffer`, unless it overlaps one of the ranges.
    pub(crate) fn claim(&mut self, name: Name, buffer: &Buffer) -> Checked {
        self.avoid(&name, buffer)?;
        self.insert(name, buffer);
        Ok(())
    }

    /// Checks that `buffer` overlaps none of the ranges.
    pub(crate) fn avoid(&self, name: impl Display, buffer: &Buffer) -> Checked {
        match self.overlapped_by(buffer) {
            Some((_, other)) => {
                Err(ErrorKind::Overlap { name: name.to_string(), other: other.to_string() })
            }
            None => Ok(()),
        }
    }

    /// Inserts `buffer`, and cuts its bytes out of the ranges that it overlaps.
    pub fn cover(&mut self, name: Name, buffer: &Buffer)
    where
        Name: Copy,
    {
        let (space, bytes) = buffer.place();
        while let Some((other, &owner)) = self.overlapped_by(buffer) {
            let ranges = self.0.entry(space).or_default();
            ranges.remove(&other.start);
            let rests = [other.start..bytes.start, bytes.end..other.end];
            for rest in rests.into_iter().filter(|rest| !rest.is_empty()) {
                ranges.insert(rest.start, (rest.end, owner));
            }
        }
        self.insert(name, buffer);
    }

    /// The last range that `buffer` overlaps, and its name.
    pub fn overlapped_by(&self, buffer: &Buffer) -> Option<(Range<usize>, &Name)> {
        let (space, bytes) = buffer.place();
        let (&start, (end, name)) = self.0.get(&space)?.range(..bytes.end).next_back()?;
        (*end > bytes.start && !bytes.is_empty()).then_some((start..*end, name))
    }
}

/// Named ranges of memory that are all known at once, of which none overlaps another. They are quicker to collect than
/// [`DisjointRanges`].
pub(crate) struct SortedRanges<Name>(Vec<NamedRange<Name>>);

struct NamedRange<Name> {
    space: usize,
    bytes: Range<usize>,
    name: Name,
    /// Its position among the buffers as they were given.
    position: usize,
}

impl<Name> NamedRange<Name> {
    fn start(&self) -> (usize, usize) {
        (self.space, self.bytes.start)
    }

    /// Whether the range ends past `byte` of `space`.
    fn passes(&self, space: usize, byte: usize) -> bool {
        self.space == space && self.bytes.end > byte
    }
}

impl<Name: Display> SortedRanges<Name> {
    /// Fails if two of `buffers` overlap.
    pub fn new<'a>(buffers: impl Iterator<Item = (Name, &'a Buffer)>) -> Checked<Self> {
        let buffers = buffers.filter(|(_, buffer)| !buffer.is_empty());
        let ranges = buffers.enumerate().map(|(position, (name, buffer))| {
            let (space, bytes) = buffer.place();
            NamedRange { space, bytes, name, position }
        });
        let mut ranges: Vec<_> = ranges.collect();
        ranges.sort_unstable_by_key(NamedRange::start);
        let mut neighbours = ranges.array_windows::<2>().map(|pair| pair.each_ref());
        if let Some(mut pair) =
            neighbours.find(|[low, high]| low.passes(high.space, high.bytes.start))
        {
            pair.sort_by_key(|range| range.position);
            let [earlier, later] = pair.map(|range| range.name.to_string());
            return Err(ErrorKind::Overlap { name: later, other: earlier });
        }
        Ok(Self(ranges))
    }

    /// Checks that `buffer` overlaps none of the ranges.
    pub fn avoid(&self, name: impl Display, buffer: &Buffer) -> Checked {
        let (space, bytes) = buffer.place();
        let before_end = self.0.partition_point(|range| range.start() < (space, bytes.end));
        match self.0[..before_end].last() {
            Some(other) if other.passes(space, bytes.start) && !bytes.is_empty() => {
                Err(ErrorKind::Overlap { name: name.to_string(), other: other.name.to_string() })
            }
            _ => Ok(()),
        }
    }
}

/// Checks that none of an operation's few `written` buffers overlaps another written buffer, or a `read` buffer.
pub(crate) fn check_disjoint(written: &[(&str, &Buffer)], read: &[(&str, &Buffer)]) -> Checked {
    for (index, (name, buffer)) in written.iter().enumerate() {
        let mut others = written[index + 1..].iter().chain(read);
        if let Some((other, _)) = others.find(|(_, other)| buffer.overlaps(other)) {
            return Err(ErrorKind::Overlap { name: name.to_string(), other: other.to_string() });
        }
    }
    Ok(())
}
