//! How one run of elements is cut into vectors, tiles and chunks.

use std::ops::Range;

use cubestep_kernels::tile::walk::TILE;

use super::limits::{LaunchShape, Limits, Vectors, Work, address_for};

/// `0..len` in ranges of at most `size`.
pub(crate) fn pieces(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

/// The intersection of two ranges. Even if it is empty, it begins at the later of their starts.
pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The host's side of [`cubestep_kernels::tile::walk::Span`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: usize,
    pub end: usize,
    pub aligned: bool,
    /// The end of the array that reaches farthest.
    pub reach: usize,
    vectors: Vectors,
}

impl Span {
    /// The span of `len` elements that begin at `offsets` in their arrays.
    pub fn new(len: usize, offsets: impl IntoIterator<Item = usize>, vectors: Vectors) -> Self {
        let mut shift = None;
        let mut congruent = true;
        let mut farthest = 0;
        for offset in offsets {
            congruent &= *shift.get_or_insert(offset % vectors.lanes) == offset % vectors.lanes;
            farthest = farthest.max(offset);
        }
        let adjacent_lanes = vectors.access || vectors.narrow;
        let start = shift.filter(|_| congruent && adjacent_lanes).unwrap_or(0);
        Self {
            start,
            end: start + len,
            // Rows that are moved as scalars need no alignment.
            aligned: congruent || !adjacent_lanes,
            reach: farthest + len,
            vectors,
        }
    }

    /// As `new`, for an update. In a narrow update, blocks and noise go by position, so a position is the element's
    /// index.
    pub fn of_update(
        len: usize,
        offsets: impl IntoIterator<Item = usize>,
        vectors: Vectors,
    ) -> Self {
        Self::new(len, offsets.into_iter().chain(vectors.narrow.then_some(0)), vectors)
    }

    /// The index of position 0 in an array where the segment begins at `offset`.
    pub fn origin(&self, offset: usize) -> usize {
        offset - self.start
    }

    pub fn tiles(&self) -> usize {
        if self.start == self.end { 0 } else { self.end.div_ceil(TILE) }
    }

    /// The shape of a launch with a job for each tile. `reach` is the end of any further array.
    pub fn shape(&self, limits: &Limits, work: Work, reach: usize) -> LaunchShape {
        let address = address_for(self.reach.max(reach));
        limits.shape(self.vectors, work, self.tiles(), self.end - self.start, address)
    }
}

/// The host's side of [`cubestep_kernels::ops::sumsq::Runs`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Chunks {
    pub in_run: usize,
    pub tiles_each: usize,
}

impl Chunks {
    /// A unit adds one term for each tile of a chunk.
    const MAX_TILES: usize = 64;

    /// Enough chunks to fill a device many times over, and few enough that one team adds them up in
    /// a few microseconds.
    const TARGET: usize = 8192;

    pub fn new(runs: usize, run_len: usize, vectors: Vectors) -> Self {
        // A run that starts off a vector boundary is up to one vector longer.
        let tiles = (run_len + vectors.lanes - 1).div_ceil(TILE);
        let tiles_each = (runs * tiles / Self::TARGET).clamp(1, tiles.min(Self::MAX_TILES));
        Self { in_run: tiles.div_ceil(tiles_each), tiles_each }
    }
}

#[cfg(test)]
mod tests {
    use cubecl::prelude::AddressType;

    use super::*;
    use crate::plan::limits::tests::METAL;

    fn address(span: Span) -> AddressType {
        span.shape(&METAL, Work::Stream, 0).address
    }

    #[test]
    fn offsets_that_agree_modulo_the_width_keep_their_vectors() {
        let span = Span::new(10, [3, 7, 4099], METAL.vectors(false));
        assert_eq!((span.start, span.end, span.aligned), (3, 13, true));
        assert_eq!(span.origin(4099), 4096);
    }

    #[test]
    fn offsets_that_disagree_run_as_scalars() {
        let span = Span::new(10, [3, 4], METAL.vectors(false));
        assert_eq!((span.start, span.end, span.aligned), (0, 10, false));
    }

    #[test]
    fn two_to_the_32_elements_take_wide_indices() {
        let span = Span::new(1 << 32, [1], METAL.vectors(false));
        assert_eq!(span.tiles(), (1 << 20) + 1);
        assert_eq!(address(span), AddressType::U64);
        assert_eq!(address(Span::new(1, [1 << 32], METAL.vectors(false))), AddressType::U64);
    }

    #[test]
    fn chunks_cover_a_run_at_any_offset() {
        for run_len in [0, 1, 4093, 4094, 4096, 1 << 28, 1 << 32] {
            let chunks = Chunks::new(3, run_len, METAL.vectors(false));
            assert!(chunks.in_run * chunks.tiles_each * TILE >= run_len + 3);
            assert!(chunks.tiles_each <= Chunks::MAX_TILES);
        }
    }
}
