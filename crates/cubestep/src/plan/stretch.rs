//! How a pass over arrays that live on the host is cut up, so that the device needs only a *window* of them.
//!
//! A *stretch* is the tiles of one launch. The window has a buffer for each array in each of [`TURNS`] stretches, so
//! that one stretch can arrive and another leave while the device works on a third.

use std::ops::Range;

use cubestep_kernels::tile::walk::TILE;

use super::limits::Limits;
use super::slab::LINE;
use super::span::{overlap, pieces};
use crate::check;
use crate::error::Checked;
use crate::tensor::state::{Role, StateSpec};

pub(crate) const TURNS: usize = 3;
/// A buffer of the window begins with a cache line of its array, so this much of it may go unused.
const SLACK_BYTES: usize = 2 * LINE * size_of::<f32>();
const LEAST_BYTES: usize = TILE * size_of::<f32>() + SLACK_BYTES;
/// The widest gap between two segments of one stretch. Copying a gap there and back costs less than another stretch.
const MAX_GAP: usize = 16 * TILE;

/// Where a segment lies in its batch and in its slab.
#[derive(Clone, Debug)]
pub(crate) struct SegmentPlace {
    pub tiles: Range<usize>,
    pub positions: Range<usize>,
    /// The index of position 0 in each kind of array.
    pub state: usize,
    pub master: usize,
    pub average: usize,
}

impl SegmentPlace {
    /// The elements of the buffer of `spec` that hold some `tiles` of the batch.
    fn range_in(&self, spec: &StateSpec, tiles: &Range<usize>) -> Range<usize> {
        let origin = match spec.role {
            Role::Master => self.master,
            Role::Average => self.average,
            Role::Rule | Role::Weights => self.state,
        };
        let covered =
            (tiles.start - self.tiles.start) * TILE..(tiles.end - self.tiles.start) * TILE;
        let positions = overlap(&covered, &self.positions);
        let index = |position| origin + spec.storage.buffer_len(position);
        index(positions.start)..index(positions.end)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Stretch {
    pub tiles: Range<usize>,
    /// The elements that it needs of each array's buffer.
    pub ranges: Vec<Range<usize>>,
}

impl Stretch {
    /// The element of array number `array` with which that array's window begins.
    pub fn first_in_window(&self, array: usize) -> usize {
        self.ranges[array].start / LINE * LINE
    }

    fn can_take(&self, next: &Self, specs: &[StateSpec], buffer_bytes: usize) -> bool {
        specs.iter().enumerate().all(|(array, spec)| {
            let gap = next.ranges[array].start.checked_sub(self.ranges[array].end);
            let len = next.ranges[array].end.saturating_sub(self.first_in_window(array));
            gap.is_some_and(|gap| gap <= MAX_GAP)
                && len * spec.storage.dtype().size() <= buffer_bytes
        })
    }
}

/// Cuts some `tiles` of a batch so that each stretch of each array of `specs` fits `buffer_bytes`.
pub(crate) fn stretches(
    places: &[SegmentPlace],
    tiles: &Range<usize>,
    specs: &[StateSpec],
    buffer_bytes: usize,
) -> Vec<Stretch> {
    let tile_bytes = specs.iter().map(|spec| spec.storage.bytes(TILE)).max().unwrap_or(1);
    let most_tiles = (buffer_bytes - SLACK_BYTES) / tile_bytes;
    let mut list = Vec::<Stretch>::new();
    for place in places {
        let own = overlap(&place.tiles, tiles);
        for piece in pieces(own.len(), most_tiles) {
            let tiles = own.start + piece.start..own.start + piece.end;
            let ranges = specs.iter().map(|spec| place.range_in(spec, &tiles)).collect();
            let next = Stretch { tiles, ranges };
            match list.last_mut().filter(|last| last.can_take(&next, specs, buffer_bytes)) {
                Some(last) => {
                    last.tiles.end = next.tiles.end;
                    for (range, more) in last.ranges.iter_mut().zip(next.ranges) {
                        range.end = more.end;
                    }
                }
                None => list.push(next),
            }
        }
    }
    list
}

/// What the tensors with arrays on the host need of the window.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WindowPlan {
    /// The most such arrays that one tensor has.
    arrays: usize,
    elements: usize,
}

/// The buffers of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WindowSize {
    pub arrays: usize,
    pub buffer_bytes: usize,
}

impl WindowSize {
    pub fn bytes(self) -> u64 {
        (TURNS * self.arrays) as u64 * self.buffer_bytes as u64
    }
}

impl WindowPlan {
    /// Counts a part of `len` elements that has `arrays` arrays on the host.
    pub fn add(&mut self, arrays: usize, len: usize) {
        if arrays > 0 {
            self.arrays = self.arrays.max(arrays);
            self.elements = self.elements.saturating_add(len + LINE);
        }
    }

    /// The window, if one is needed. It has at most `most_bytes`, and no more than about twice what the arrays fill.
    pub fn size(&self, most_bytes: u64, limits: &Limits) -> Checked<Option<WindowSize>> {
        if self.arrays == 0 {
            return Ok(None);
        }
        let least = WindowSize { arrays: self.arrays, buffer_bytes: LEAST_BYTES }.bytes();
        let expected = format!("at least {least} for {} arrays", self.arrays);
        check::setting("host_window", most_bytes as f64, most_bytes >= least, &expected)?;
        let share = most_bytes / (TURNS * self.arrays) as u64;
        let filled = (4 * self.elements as u64 + LEAST_BYTES as u64).next_power_of_two();
        let buffer_bytes = share.min(filled).min(limits.max_buffer_bytes) as usize;
        let buffer_bytes = buffer_bytes / SLACK_BYTES * SLACK_BYTES;
        Ok(Some(WindowSize { arrays: self.arrays, buffer_bytes }))
    }
}

#[cfg(test)]
mod tests {
    use cubestep_kernels::number::blocks::Code;

    use super::*;
    use crate::tensor::state::Storage;

    #[test]
    fn stretches_cover_each_tile_once_and_fit_the_window() {
        let specs = [
            StateSpec::new("m", Role::Rule, Storage::Block8(Code::Signed)),
            StateSpec::new("master", Role::Master, Storage::Remainder8),
            StateSpec::new("average", Role::Average, Storage::F32),
        ];
        let mut places = Vec::new();
        let mut tiles = 0;
        let mut ends = [0usize; 3];
        for len in [5, 100, TILE, 3 * TILE + 1, 7, 1 << 24, 1] {
            let [state, master, average] = ends.map(|end| end.next_multiple_of(LINE));
            let own = tiles..tiles + len.div_ceil(TILE);
            tiles = own.end;
            let place = SegmentPlace { tiles: own, positions: 0..len, state, master, average };
            ends = specs.map(|spec| place.range_in(&spec, &place.tiles).end);
            places.push(place);
        }
        for buffer_bytes in [LEAST_BYTES, 100_000, 1 << 30] {
            let list = stretches(&places, &(0..tiles), &specs, buffer_bytes);
            assert!(list.iter().flat_map(|stretch| stretch.tiles.clone()).eq(0..tiles));
            for stretch in &list {
                assert!(4 * (stretch.ranges[2].end - stretch.first_in_window(2)) <= buffer_bytes);
            }
            assert_eq!(list.len() == 1, buffer_bytes == 1 << 30);
        }
    }
}
