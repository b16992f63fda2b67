//! Allocations as arrays of 32-bit words, which every backend can bind.

use cubecl::prelude::*;

use crate::tile::slots::{Slots, pointer_to};
use crate::tile::walk::Team;

/// The allocations of one argument, as 32-bit words. One of the two lists is empty.
#[derive(CubeType, CubeLaunch)]
pub struct Words {
    plain: Slots<u32>,
    /// For 16-bit arrays that are written, and in which a word may have two writers.
    atomic: Slots<Atomic<u32>>,
}

#[cube]
impl Words {
    /// The number of allocations.
    pub fn count(&self) -> comptime_type!(usize) {
        comptime!(self.plain.len() + self.atomic.len())
    }

    /// These allocations, for code that uses only the one in `slot`.
    ///
    /// Where the team has pointers, the result has that allocation alone. So the kernel has one `switch` over the slots,
    /// and not one for each load and store, which takes many times as long to compile.
    #[allow(unused_variables, reason = "only the expansion reads them")]
    pub fn for_slot(&self, slot: u32, #[comptime] team: Team) -> Words {
        intrinsic!(|scope| {
            let plain = match team.pointers && self.plain.len() > 1 {
                true => pointer_to(scope, &self.plain, slot),
                false => self.plain.clone_unchecked(),
            };
            WordsExpand { plain, atomic: self.atomic.clone_unchecked() }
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
