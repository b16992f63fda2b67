//! How one segment is cut up. Lengths and limits go in; nothing here touches a device.

use std::ops::Range;

use cubecl::prelude::AddressType;
use cubestep_kernels::walk::TILE;

use crate::limits::{Limits, address_for};

/// `0..len` in ranges of at most `size`.
pub(crate) fn pieces(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

/// What the ranges share. It begins no sooner than either, even if it is empty.
pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The host's side of [`cubestep_kernels::walk::Span`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: usize,
    pub end: usize,
    pub aligned: bool,
    /// The end of the array that reaches farthest.
    pub reach: usize,
}

impl Span {
    /// The span of `len` elements that begin at `offsets` in their arrays.
    pub fn new(len: usize, offsets: impl IntoIterator<Item = usize>, limits: &Limits) -> Self {
        let (mut shift, mut congruent, mut farthest) = (None, true, 0);
        for offset in offsets {
            congruent &= *shift.get_or_insert(offset % limits.lanes) == offset % limits.lanes;
            farthest = farthest.max(offset);
        }
        let adjacent_lanes = limits.vector_access || limits.narrow;
        let start = shift.filter(|_| congruent && adjacent_lanes).unwrap_or(0);
        Self {
            start,
            end: start + len,
            // Rows that are moved as scalars need no alignment.
            aligned: congruent || !adjacent_lanes,
            reach: farthest + len,
        }
    }

    /// The same for an update. In a narrow one, blocks and noise go by position, so a position is the
    /// element's index.
    pub fn of_update(
        len: usize,
        offsets: impl IntoIterator<Item = usize>,
        limits: &Limits,
    ) -> Self {
        Self::new(len, offsets.into_iter().chain(limits.narrow.then_some(0)), limits)
    }

    /// The index of position 0 in an array where the segment begins at `offset`.
    pub fn origin(&self, offset: usize) -> usize {
        offset - self.start
    }

    pub fn tiles(&self) -> usize {
        if self.start == self.end { 0 } else { self.end.div_ceil(TILE) }
    }

    pub fn address(&self) -> AddressType {
        address_for(self.reach)
    }
}

/// The host's side of [`cubestep_kernels::sumsq::Blocks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Chunks {
    pub in_block: usize,
    pub tiles_each: usize,
}

impl Chunks {
    /// A unit adds one term for each tile of a chunk.
    const MAX_TILES: usize = 64;

    /// Enough chunks to fill a device many times over, and few enough that one team adds them up in
    /// a few microseconds.
    const TARGET: usize = 8192;

    pub fn new(blocks: usize, block_len: usize, limits: &Limits) -> Self {
        // A block that starts off a vector boundary is up to one vector longer.
        let tiles = (block_len + limits.lanes - 1).div_ceil(TILE);
        let tiles_each = (blocks * tiles / Self::TARGET).clamp(1, tiles.min(Self::MAX_TILES));
        Self { in_block: tiles.div_ceil(tiles_each), tiles_each }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::tests::METAL;

    #[test]
    fn offsets_that_agree_modulo_the_width_keep_their_vectors() {
        let span = Span::new(10, [3, 7, 4099], &METAL);
        assert_eq!((span.start, span.end, span.aligned), (3, 13, true));
        assert_eq!(span.origin(4099), 4096);
    }

    #[test]
    fn offsets_that_disagree_run_as_scalars() {
        let span = Span::new(10, [3, 4], &METAL);
        assert_eq!((span.start, span.end, span.aligned), (0, 10, false));
    }

    #[test]
    fn two_to_the_32_elements_take_wide_indices() {
        let span = Span::new(1 << 32, [1], &METAL);
        assert_eq!(span.tiles(), (1 << 20) + 1);
        assert_eq!(span.address(), AddressType::U64);
        assert_eq!(Span::new(1, [1 << 32], &METAL).address(), AddressType::U64);
    }

    #[test]
    fn chunks_cover_a_block_at_any_offset() {
        for block_len in [0, 1, 4093, 4094, 4096, 1 << 28, 1 << 32] {
            let chunks = Chunks::new(3, block_len, &METAL);
            assert!(chunks.in_block * chunks.tiles_each * TILE >= block_len + 3);
            assert!(chunks.tiles_each <= Chunks::MAX_TILES);
        }
    }
}
