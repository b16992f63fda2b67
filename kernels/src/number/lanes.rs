//! Values that hold for a whole block, in vectors that have the lanes of one block or of several.
//!
//! A vector of a GPU has the four lanes of one block. A vector of the CPU has four blocks side by side. A value
//! for each of a vector's blocks is a [`Sequence`] of scalars.

use cubecl::prelude::*;

/// The lanes that a block has in each of its rows.
pub const BLOCK_LANES: usize = 4;

/// Which of a vector's neighbouring elements each lane holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LaneOrder {
    InMemory,
    /// The even elements, and then the odd ones. A CPU splits and joins words of two elements with no shuffle.
    EvensFirst,
}

impl LaneOrder {
    pub fn element(self, lane: usize, lanes: usize) -> usize {
        match self {
            Self::InMemory => lane,
            Self::EvensFirst => 2 * lane % lanes + 2 * lane / lanes,
        }
    }
}

/// A vector in which each block's lanes have that block's value.
#[cube]
pub fn per_lane<N: Size>(values: &Sequence<u32>) -> Vector<u32, N> {
    let (lanes, mut vector) = (N::value(), Vector::<u32, N>::new(values[0]));
    let each = comptime!(lanes / values.len());
    #[unroll]
    for lane in each..lanes {
        vector.insert(lane, values[comptime!(lane / each)]);
    }
    vector
}

/// The largest lane of each block, or else the smallest.
#[cube]
pub fn per_block<N: Size>(vector: Vector<u32, N>, #[comptime] is_largest: bool) -> Sequence<u32> {
    let lanes = N::value();
    let mut best = vector;
    #[unroll]
    for round in 0..comptime!(BLOCK_LANES.ilog2() as usize) {
        let mut partners = best;
        #[unroll]
        for lane in 0..lanes {
            partners.insert(lane, best.extract(comptime!(lane ^ (1 << round))));
        }
        best = if comptime!(is_largest) { max(best, partners) } else { min(best, partners) };
    }
    let mut values = Sequence::<u32>::new();
    #[unroll]
    for block in 0..comptime!(lanes / BLOCK_LANES) {
        values.push(best.extract(comptime!(block * BLOCK_LANES)));
    }
    values
}
