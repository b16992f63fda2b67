//! The random bits of stochastic rounding: a function of the tensor's key, the step and the element.

use cubecl::prelude::*;

use crate::number::lanes::{BLOCK_LANES, LaneOrder};

/// The finaliser of MurmurHash3, in which each bit of the result depends on every bit of `x`.
#[cube]
fn mix<N: Size>(x: Vector<u32, N>) -> Vector<u32, N> {
    let x = (x ^ (x >> Vector::new(16))) * Vector::new(0x85eb_ca6bu32);
    let x = (x ^ (x >> Vector::new(13))) * Vector::new(0xc2b2_ae35u32);
    x ^ (x >> Vector::new(16))
}

/// The noise of one tensor in one step.
#[derive(CubeType)]
pub struct Noise {
    key: u32,
    step: u32,
}

#[cube]
impl Noise {
    pub fn new(key_low: u32, key_high: u32, step: u32) -> Noise {
        Noise { key: key_low, step: mix::<Const<1>>(Vector::new(step ^ key_high)).extract(0usize) }
    }

    /// The hash from which block number `block` of the tensor draws all its noise.
    pub fn of_block(&self, block: u32) -> u32 {
        self.of_blocks::<Const<1>>(Vector::new(block)).extract(0usize)
    }

    /// For each lane of a vector, the hash of its block. The vector's first block has the number `first`.
    pub fn of_lanes<N: Size>(&self, first: u32, #[comptime] order: LaneOrder) -> Vector<u32, N> {
        let lanes = N::value();
        if comptime!(lanes <= BLOCK_LANES) {
            Vector::new(self.of_block(first))
        } else {
            let mut later = Vector::<u32, N>::zeroed();
            #[unroll]
            for lane in 0..lanes {
                later.insert(lane, comptime!((order.element(lane, lanes) / BLOCK_LANES) as u32));
            }
            self.of_blocks::<N>(Vector::new(first) + later)
        }
    }

    fn of_blocks<N: Size>(&self, blocks: Vector<u32, N>) -> Vector<u32, N> {
        mix(mix(blocks ^ Vector::new(self.key)) + Vector::new(self.step))
    }
}

/// An odd number for each `index`, by SplitMix64.
fn multiplier(index: usize) -> u32 {
    let x = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    (x >> 32) as u32 | 1
}

/// Row number `index` of the noise of the blocks whose `hashes` are given for each lane. The upper bits are to be used.
///
/// A hash for each lane would take more instructions than the step has time for. An odd multiple of a
/// uniform number is uniform, and the upper bits of different multiples are all but uncorrelated.
#[cube]
pub fn draw<N: Size>(
    hashes: Vector<u32, N>,
    #[comptime] index: usize,
    #[comptime] order: LaneOrder,
) -> Vector<u32, N> {
    let lanes = N::value();
    let mut multipliers = Vector::<u32, N>::zeroed();
    #[unroll]
    for lane in 0..lanes {
        let in_block = comptime!(order.element(lane, lanes) % BLOCK_LANES);
        multipliers.insert(lane, comptime!(multiplier(index * BLOCK_LANES + in_block)));
    }
    hashes * multipliers
}
