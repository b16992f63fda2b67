//! The memory of the gradients that wait for a step, to detect a backward pass that writes one over another.

use std::collections::BTreeMap;
use std::ops::Range;

use cubestep::Buffer;

/// A union of ranges of memory. It maps each range's space and first byte to its end, and no two ranges overlap.
#[derive(Default)]
pub(super) struct Occupied(BTreeMap<(usize, usize), usize>);

impl Occupied {
    pub fn overlaps(&self, buffer: &Buffer) -> bool {
        let (space, bytes) = buffer.place();
        self.last_within(space, &bytes).is_some()
    }

    pub fn add(&mut self, buffer: &Buffer) {
        let (space, mut bytes) = buffer.place();
        while let Some(other) = self.last_within(space, &bytes) {
            self.0.remove(&(space, other.start));
            bytes = bytes.start.min(other.start)..bytes.end.max(other.end);
        }
        if !bytes.is_empty() {
            self.0.insert((space, bytes.start), bytes.end);
        }
    }

    /// The last range that overlaps `bytes`.
    fn last_within(&self, space: usize, bytes: &Range<usize>) -> Option<Range<usize>> {
        let (&(_, start), &end) = self.0.range((space, 0)..(space, bytes.end)).next_back()?;
        (end > bytes.start && !bytes.is_empty()).then_some(start..end)
    }
}
