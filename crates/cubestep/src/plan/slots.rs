//! How a launch's argument reaches its allocations: in slots, each of which binds one, or by their addresses.

use cubestep_kernels::tile::address::ADDRESS_WORDS;
use rustc_hash::FxHashMap;

/// The allocations of one argument of a launch.
#[derive(Debug)]
pub(crate) enum Slots {
    Bound(SlotList),
    /// Any number of allocations, whose addresses are in the table.
    Addressed,
}

impl Slots {
    /// Whether each of `allocations` has a slot, or can get one.
    pub fn has_room(&self, allocations: &[usize]) -> bool {
        match self {
            Self::Bound(list) => list.has_room(allocations),
            Self::Addressed => true,
        }
    }

    /// Gives `allocation` a slot if it has none, and returns what a record calls that slot.
    pub fn take(&mut self, allocation: usize, addressed: &mut Addressed) -> usize {
        match self {
            Self::Bound(list) => list.bind(allocation),
            Self::Addressed => addressed.word_of(allocation),
        }
    }
}

/// The allocations whose addresses a step's table has.
#[derive(Debug)]
pub(crate) struct Addressed {
    /// The word of the table at which the first address begins.
    pub first_word: usize,
    /// In the order of their addresses.
    pub allocations: Vec<usize>,
    positions: FxHashMap<usize, usize>,
}

impl Addressed {
    pub fn from_word(first_word: usize) -> Self {
        Self { first_word, allocations: Vec::new(), positions: FxHashMap::default() }
    }

    fn word_of(&mut self, allocation: usize) -> usize {
        let position = *self.positions.entry(allocation).or_insert_with(|| {
            self.allocations.push(allocation);
            self.allocations.len() - 1
        });
        self.first_word + ADDRESS_WORDS * position
    }

    /// The word that follows the last address.
    pub fn end_word(&self) -> usize {
        self.first_word + ADDRESS_WORDS * self.allocations.len()
    }
}

/// The allocations that an argument binds.
#[derive(Debug)]
pub(crate) struct SlotList {
    bound: Vec<usize>,
    len: usize,
}

impl SlotList {
    pub fn new(len: usize) -> Self {
        Self { bound: Vec::new(), len }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Each slot's allocation, or `None` for padding.
    pub fn iter(&self) -> impl Iterator<Item = Option<usize>> {
        (0..self.len).map(|slot| self.bound.get(slot).copied())
    }

    fn has_room(&self, allocations: &[usize]) -> bool {
        let is_new = |&(index, allocation): &(usize, &usize)| {
            self.find(*allocation) == self.bound.len() && !allocations[..index].contains(allocation)
        };
        let with_all = |new: usize| self.bound.len() + new <= self.len;
        with_all(allocations.len())
            || with_all(allocations.iter().enumerate().filter(is_new).count())
    }

    /// The slot of `allocation`, which is the next one if it has none yet.
    fn find(&self, allocation: usize) -> usize {
        self.bound.iter().rposition(|&bound| bound == allocation).unwrap_or(self.bound.len())
    }

    fn bind(&mut self, allocation: usize) -> usize {
        let slot = self.find(allocation);
        self.bound.extend((slot == self.bound.len()).then_some(allocation));
        slot
    }
}

/// Each count of slots is a kernel variant of its own, so only a few counts are used.
fn padded(count: usize) -> usize {
    if count == 0 { 0 } else { count.next_power_of_two().min(count.next_multiple_of(16)) }
}

/// The slots of two arguments, in each launch for `segments` segments that have these numbers of `allocations`. The
/// slab has `parts` parts, and the two arguments may have `room` slots between them.
///
/// The counts are the same for any set of more than a quarter of the parts, so a changing set compiles nothing.
pub(crate) fn slot_counts(
    allocations: [usize; 2],
    segments: usize,
    parts: usize,
    room: usize,
) -> [usize; 2] {
    let mut expected = parts;
    while expected / 4 >= segments {
        expected /= 4;
    }
    // Allocations that each hold about one tensor come and go with their tensors.
    let are_apart = allocations.map(|count| count > 1 && 2 * count > segments);
    let needs = [0, 1].map(|list| match are_apart[list] {
        true => expected * allocations[list].div_ceil(segments),
        false => allocations[list],
    });
    let mut counts = needs.map(|need| padded(need.min(room)));
    while counts[0] + counts[1] > room {
        let larger = usize::from(counts[1] > counts[0]);
        counts[larger] -= (counts[larger] / 2).min(16);
    }
    // Padding costs the host as much as any binding, so the launches get equal shares.
    let launches = [0, 1].map(|list| needs[list].div_ceil(counts[list].max(1)));
    [0, 1].map(|list| match are_apart[list] {
        true => padded(needs[list].div_ceil(launches[0].max(launches[1])).max(2)).min(counts[list]),
        false => counts[list],
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_large_set_of_a_slabs_parts_has_the_same_slots() {
        for segments in 113..=448 {
            assert_eq!(slot_counts([1, segments], segments, 448, 268), [1, 224]);
            assert_eq!(slot_counts([segments, segments], segments, 448, 268), [112, 112]);
            assert_eq!(slot_counts([1, 1], segments, 448, 268), [1, 1]);
        }
    }

    #[test]
    fn a_small_set_has_little_padding() {
        for segments in 2..200 {
            let [_, slots] = slot_counts([1, segments], segments, 100_000, 268);
            assert!(slots <= 8 * segments, "{segments} segments have {slots} slots");
        }
    }
}
