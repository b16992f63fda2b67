//! Allocations as arrays of 32-bit words, which every backend can bind.

use std::ops::Range;

use cubecl::prelude::*;

use crate::tile::address::{address_in, prefetch, slot_at};
use crate::tile::slots::Slots;
use crate::tile::walk::Team;

/// How a kernel finds the allocations of an argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reach {
    /// Each allocation is bound.
    Slots,
    /// No allocation is bound. The [table](crate::tile::table) has their addresses.
    Addresses { is_atomic: bool },
}

/// The allocations of one argument, as 32-bit words. At least one of the two lists is empty.
#[derive(CubeType, CubeLaunch)]
pub struct Words {
    plain: Slots<u32>,
    /// For 16-bit arrays that are written, and in which a word may have two writers.
    atomic: Slots<Atomic<u32>>,
    #[cube(comptime)]
    reach: Reach,
}

#[cube]
impl Words {
    /// The number of bound allocations.
    pub fn count(&self) -> comptime_type!(usize) {
        comptime!(self.plain.len() + self.atomic.len())
    }

    /// These allocations, for code that uses only the one that a record of `table` calls `slot`.
    pub fn for_slot(&self, slot: u32, table: &[u32]) -> Words {
        if comptime!(self.reach == Reach::Slots) {
            self.same()
        } else {
            self.at(address_in(table, slot as usize))
        }
    }

    /// These allocations, and after them one for each of the `chosen` items that `addresses` has.
    #[allow(unused_variables, reason = "only the expansion reads them")]
    pub fn and_at(&self, addresses: &Sequence<u64>, #[comptime] chosen: Range<usize>) -> Words {
        intrinsic!(|scope| {
            let mut plain = Sequence::<Box<[u32]>>::__expand_new(scope);
            let bound = self.plain.iter_cloned();
            let given = addresses.iter_cloned().take(chosen.end).skip(chosen.start);
            let given: Vec<_> = given.flat_map(|address| slot_at::<u32>(scope, address)).collect();
            bound.chain(given).for_each(|slot| plain.__expand_push_method(scope, slot));
            WordsExpand { plain, atomic: self.atomic.clone_unchecked(), reach: self.reach }
        })
    }

    /// Asks the CPU for the cache line of a word.
    #[allow(unused_variables, reason = "only the expansion reads them")]
    pub fn prefetch(&self, slot: usize, index: usize) {
        intrinsic!(|scope| {
            if self.atomic.len() == 0 {
                prefetch(scope, self.plain.__expand_index_method(scope, slot), index);
            }
        })
    }

    fn same(&self) -> Words {
        intrinsic!(|_| WordsExpand {
            plain: self.plain.clone_unchecked(),
            atomic: self.atomic.clone_unchecked(),
            reach: self.reach,
        })
    }

    /// The allocation at `address` alone, in slot 0.
    #[allow(unused_variables, reason = "only the expansion reads the address")]
    fn at(&self, address: u64) -> Words {
        intrinsic!(|scope| {
            let mut words = WordsExpand {
                plain: self.plain.clone_unchecked(),
                atomic: self.atomic.clone_unchecked(),
                reach: Reach::Slots,
            };
            match self.reach {
                Reach::Addresses { is_atomic: true } => words.atomic = slot_at(scope, address),
                _ => words.plain = slot_at(scope, address),
            }
            words
        })
    }

    /// Word `index` of an allocation. In every function of this file, `slot` must be a compile-time constant.
    pub fn word(&self, slot: usize, index: usize) -> u32 {
        if comptime!(self.atomic.len() == 0) {
            self.plain.index(slot)[index]
        } else {
            self.atomic.index(slot)[index].load()
        }
    }

    pub fn set_word(&mut self, slot: usize, index: usize, word: u32) {
        if comptime!(self.atomic.len() == 0) {
            self.plain.index_mut(slot)[index] = word;
        } else {
            self.atomic.index_mut(slot)[index].store(word);
        }
    }

    /// Sets 16-bit element `index` to the upper half of `bits`. Its neighbour's bits are left alone.
    pub fn set_half(&mut self, slot: usize, index: usize, bits: u32) {
        let shift = (index % 2) as u32 * 16;
        let old = self.word(slot, index / 2);
        let change = (((old >> shift) ^ (bits >> 16)) & 0xffff) << shift;
        if comptime!(self.atomic.len() == 0) {
            self.plain.index_mut(slot)[index / 2] = old ^ change;
        } else {
            self.atomic.index_mut(slot)[index / 2].fetch_xor(change);
        }
    }
}

/// Vector number `index` of an allocation.
#[cube]
pub fn load_vector<N: Size>(
    words: &Words,
    slot: usize,
    index: usize,
    #[comptime] team: Team,
) -> Vector<u32, N> {
    if comptime!(team.vector_access && words.atomic.len() == 0) {
        words.plain.index(slot).as_vectorized().with_vector_size::<N>()[index]
    } else {
        let lanes = N::value();
        load_run::<N>(words, slot, index * lanes)
    }
}

/// The words of an allocation from `first` on, which need no alignment. LLVM makes one load of them.
#[cube]
pub fn load_run<N: Size>(words: &Words, slot: usize, first: usize) -> Vector<u32, N> {
    let mut vector = Vector::<u32, N>::zeroed();
    #[unroll]
    for lane in 0..N::value() {
        vector.insert(lane, words.word(slot, first + lane));
    }
    vector
}

#[cube]
pub fn store_vector<N: Size>(
    words: &mut Words,
    slot: usize,
    index: usize,
    vector: Vector<u32, N>,
    #[comptime] team: Team,
) {
    if comptime!(team.vector_access && words.atomic.len() == 0) {
        words.plain.index_mut(slot).as_vectorized_mut().with_vector_size_mut::<N>()[index] = vector;
    } else {
        let lanes = N::value();
        store_run::<N>(words, slot, index * lanes, vector);
    }
}

#[cube]
pub fn store_run<N: Size>(words: &mut Words, slot: usize, first: usize, vector: Vector<u32, N>) {
    #[unroll]
    for lane in 0..N::value() {
        words.set_word(slot, first + lane, vector.extract(lane));
    }
}
