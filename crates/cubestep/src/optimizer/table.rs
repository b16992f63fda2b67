//! Plans a step over many tensors. Lengths and limits go in; launches and their table come out.

use std::ops::Range;

use cubecl::prelude::AddressType;
use cubestep_kernels::table::field;

use cubestep_kernels::tile::Formats;

use super::bank::Seat;
use crate::error::Checked;
use crate::limits::{Limits, address_for};
use crate::plan::Span;
use crate::{DType, TILE, check};

/// The bindings of an update beside weights, state and gradients: the plans and the table.
const FIXED_BINDINGS: usize = 2;

/// So many `states`, of which master weights are one, leave room for one slot of weights and one of gradients.
pub(super) fn check_bindings(states: usize, limits: &Limits) -> Checked {
    let room = limits.max_bindings.saturating_sub(FIXED_BINDINGS + 2);
    check::at_most("the number of state arrays", states as u64, room as u64)
}

/// Where an array begins: in which of a list of allocations, and at which element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct At {
    pub allocation: usize,
    pub offset: usize,
    pub dtype: DType,
}

/// What the segments of one launch have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Kind {
    pub bank: usize,
    pub formats: Formats,
    /// Whether the weights may share their first or last word with another array.
    pub ragged: bool,
}

/// A part that has a gradient.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    /// Among all parts.
    pub id: usize,
    pub kind: Kind,
    /// The number of its bank's arrays.
    pub arrays: usize,
    pub seat: Seat,
    pub group_offset: usize,
    pub key: u64,
    /// Of its tensor.
    pub elements: Range<usize>,
    pub weights: At,
    pub grad: At,
}

/// The allocations that one argument of a launch binds.
#[derive(Debug, Default)]
pub(super) struct Slots(Vec<usize>);

impl Slots {
    /// Each number of slots is compiled apart, so there are few. But the host pays for padding as for
    /// any binding, so above 32 they go up in steps of 32.
    fn padded(count: usize) -> usize {
        count.next_power_of_two().min(count.next_multiple_of(32))
    }

    pub fn len(&self) -> usize {
        Self::padded(self.0.len())
    }

    /// Each slot's allocation, or `None` for padding.
    pub fn iter(&self) -> impl Iterator<Item = Option<usize>> {
        (0..self.len()).map(|slot| self.0.get(slot).copied())
    }

    /// The slot of `allocation`, which is the next one if it has none yet.
    fn find(&self, allocation: usize) -> usize {
        self.0.iter().rposition(|&bound| bound == allocation).unwrap_or(self.0.len())
    }

    fn len_with(&self, slot: usize) -> usize {
        Self::padded(self.0.len().max(slot + 1))
    }

    fn bind(&mut self, allocation: usize) -> usize {
        let slot = self.find(allocation);
        self.0.extend((slot == self.0.len()).then_some(allocation));
        slot
    }
}

/// The segments of one launch.
#[derive(Debug)]
pub(super) struct Batch {
    pub kind: Kind,
    /// Its words of the table.
    pub tiles: Range<usize>,
    pub elements: usize,
    pub weights: Slots,
    pub grads: Slots,
}

impl Batch {
    fn has_room(&self, entry: &Entry, limits: &Limits) -> bool {
        let weights = self.weights.len_with(self.weights.find(entry.weights.allocation));
        let grads = self.grads.len_with(self.grads.find(entry.grad.allocation));
        let bindings = FIXED_BINDINGS + entry.arrays + weights + grads;
        self.kind == entry.kind && bindings <= limits.max_bindings
    }
}

/// The parts of one bank whose step count advances.
#[derive(Debug)]
pub(super) struct Roll {
    pub bank: usize,
    /// The first of its words of the table, which are two for each part.
    pub first: usize,
    pub count: usize,
}

#[derive(Debug)]
pub(super) struct Plan {
    pub batches: Vec<Batch>,
    pub rolls: Vec<Roll>,
    /// The tiles' words come first in the table, so they also index the partial sums.
    pub tiles: usize,
    /// The [`Entry::id`] of each part, and its tiles.
    pub tiles_of_parts: Vec<(usize, Range<usize>)>,
    pub address: AddressType,
}

fn span_of(entry: &Entry, limits: &Limits) -> Span {
    let offsets = [entry.weights.offset, entry.grad.offset, entry.seat.state, entry.seat.elements];
    Span::of_update(entry.elements.len(), offsets, &limits.of_launch(entry.kind.formats.narrow()))
}

/// The plan for `entries`, and its table.
pub(super) fn plan(mut entries: Vec<Entry>, limits: &Limits) -> (Plan, Vec<usize>) {
    entries.sort_by_key(|Entry { kind, .. }| (kind.bank, kind.formats.grad as u8, kind.ragged));
    let tiles = entries.iter().map(|entry| span_of(entry, limits).tiles()).sum();
    let mut words = vec![0; tiles];
    let (mut batches, mut tiles_of_parts) = (Vec::<Batch>::new(), Vec::new());
    let (mut next_tile, mut reach) = (0, 0);

    for entry in &entries {
        let span = span_of(entry, limits);
        let own = next_tile..next_tile + span.tiles();
        tiles_of_parts.push((entry.id, own.clone()));
        if own.is_empty() {
            continue;
        }
        let mut batch = batches.pop_if(|batch| batch.has_room(entry, limits)).unwrap_or(Batch {
            kind: entry.kind,
            tiles: own.clone(),
            elements: 0,
            weights: Slots::default(),
            grads: Slots::default(),
        });
        let mut record = [0; field::COUNT];
        record[field::START] = span.start;
        record[field::END] = span.end;
        record[field::ALIGNED] = span.aligned.into();
        record[field::FIRST_TILE] = own.start;
        record[field::PART] = entry.seat.index;
        record[field::WEIGHTS_SLOT] = batch.weights.bind(entry.weights.allocation);
        record[field::WEIGHTS_ORIGIN] = span.origin(entry.weights.offset);
        record[field::GRAD_SLOT] = batch.grads.bind(entry.grad.allocation);
        record[field::GRAD_ORIGIN] = span.origin(entry.grad.offset);
        record[field::STATE_ORIGIN] = span.origin(entry.seat.state);
        record[field::MASTER_ORIGIN] = span.origin(entry.seat.elements);
        record[field::TILES_BEFORE] = entry.elements.start / TILE;
        record[field::KEY_LOW] = entry.key as u32 as usize;
        record[field::KEY_HIGH] = (entry.key >> 32) as usize;
        let place = words.len();
        words[own.clone()].fill(place);
        words.extend(record);

        (next_tile, reach) = (own.end, reach.max(span.reach));
        batch.tiles.end = own.end;
        batch.elements += entry.elements.len();
        batches.push(batch);
    }

    let mut rolls = Vec::new();
    for bank in entries.chunk_by(|a, b| a.kind.bank == b.kind.bank) {
        rolls.push(Roll { bank: bank[0].kind.bank, first: words.len(), count: bank.len() });
        words.extend(bank.iter().flat_map(|entry| [entry.seat.index, entry.group_offset]));
    }
    let plan = Plan {
        batches,
        rolls,
        tiles,
        tiles_of_parts,
        address: address_for(reach.max(words.len())),
    };
    (plan, words)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::tests::METAL;
    use crate::optimizer::precision::Encoding;

    /// `count` tensors of `len` elements in one bank, each array in one slab or in its own allocations.
    fn model(count: usize, len: usize, weights_apart: bool, grads_apart: bool) -> Vec<Entry> {
        let at = |apart: bool, index: usize| At {
            allocation: if apart { index } else { 0 },
            offset: if apart { 0 } else { index * len },
            dtype: DType::F32,
        };
        let formats = Encoding::F32.formats(DType::F32.format());
        let entry = |index| Entry {
            id: index,
            kind: Kind { bank: 0, formats, ragged: false },
            arrays: 2,
            seat: Seat { index, elements: index * len, state: index * len, weights: 0 },
            group_offset: 3,
            key: 0,
            elements: 0..len,
            weights: at(weights_apart, index),
            grad: at(grads_apart, index),
        };
        (0..count).map(entry).collect()
    }

    #[test]
    fn no_launch_passes_the_limit_on_bindings() {
        for max_bindings in [7, 28, 272] {
            for apart in [false, true] {
                let limits = Limits { max_bindings, ..METAL };
                let (plan, _) = plan(model(1000, 5000, apart, true), &limits);
                let mut next = 0;
                for batch in &plan.batches {
                    assert!(
                        FIXED_BINDINGS + 2 + batch.weights.len() + batch.grads.len()
                            <= max_bindings
                    );
                    assert_eq!(batch.tiles.start, next);
                    next = batch.tiles.end;
                }
                assert_eq!(next, 2000);
            }
        }
    }

    #[test]
    fn launches_are_few() {
        let launches =
            |grads_apart, limits| plan(model(448, 100, false, grads_apart), limits).0.batches.len();
        let cuda = Limits { max_bindings: 272, ..METAL };
        assert_eq!(launches(false, &METAL), 1);
        assert_eq!(launches(true, &METAL), 28);
        assert_eq!(launches(true, &cuda), 2);
    }

    #[test]
    fn a_slab_past_two_to_the_32_takes_wide_indices() {
        let (plan, words) = plan(model(3, 1 << 31, false, true), &METAL);
        assert_eq!((plan.address, plan.tiles), (AddressType::U64, (3 << 31) / TILE));
        assert_eq!(words[words[plan.tiles - 1] + field::STATE_ORIGIN], 1 << 32);
    }
}
