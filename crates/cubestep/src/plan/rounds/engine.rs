//! Which kernel iterates a kind of matrix, and in which tiles.

use cubestep_kernels::matrix::cores::tiling::Tiling;
use cubestep_kernels::matrix::fragments::FRAGMENT;
use cubestep_kernels::matrix::plain::PlainTiling;
use cubestep_kernels::matrix::product::TERMS_IN_A_SUM;
use cubestep_kernels::matrix::resident::{self, Piece};

use super::layout::MatrixKind;
use crate::plan::limits::Limits;

/// The most terms that matrix instructions add up in one sum. They take 16 terms at a time, and
/// round towards zero, which loses up to a thousandth of such a sum.
const LONGEST_ON_CORES: usize = 16 * TERMS_IN_A_SUM;

/// The longest matrix that one cube iterates alone.
const LONGEST_RESIDENT: usize = 1 << 15;

/// See [`cubestep_kernels::matrix`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IterationKernel {
    Resident(Piece),
    #[cfg(feature = "nvidia")]
    Hopper,
    /// A launch for each product.
    EachProduct,
}

impl MatrixKind {
    pub fn engine(&self, limits: &Limits) -> IterationKernel {
        let side = self.short_side().next_multiple_of(FRAGMENT);
        let piece = Piece { side, is_tall: self.rows > self.columns };
        if !self.halves {
            return IterationKernel::EachProduct;
        }
        if side <= 2 * FRAGMENT {
            let fits =
                piece.shared_bytes() <= limits.shared_bytes && resident::UNITS <= limits.max_units;
            let is_resident = fits && self.long_side() <= LONGEST_RESIDENT;
            return if is_resident {
                IterationKernel::Resident(piece)
            } else {
                IterationKernel::EachProduct
            };
        }
        #[cfg(feature = "nvidia")]
        if limits.nvidia == Some(crate::plan::limits::Nvidia::Hopper)
            && self.long_side() <= LONGEST_ON_CORES
        {
            return IterationKernel::Hopper;
        }
        IterationKernel::EachProduct
    }
}

/// The tiles for results of `rows` by `columns` with `depth` terms, on each kind of device.
impl Limits {
    pub fn tiling_on_cores(&self, rows: usize, columns: usize, depth: usize) -> Tiling {
        let is_long = depth > LONGEST_ON_CORES;
        let lanes = self.halves_in_a_vector;
        let tiling = |size, down, across, depth| Tiling {
            size,
            down,
            across,
            depth,
            stages: 2,
            lanes,
            is_long,
        };
        // Measured on an H100. A tiny result has only one tile, which must keep many loads in flight.
        let best: &[_] = match (rows.min(columns), rows.max(columns)) {
            (_, ..=32) => &[tiling(32, 2, 2, 128)],
            (..=32, _) => &[tiling(32, 1, 1, 32)],
            (..=64, _) => &[],
            _ if is_long => &[],
            _ => &[tiling(128, 2, 4, 32)],
        };
        let fitting = best.iter().find(|tiling| tiling.shared_bytes() <= self.shared_bytes);
        fitting.copied().unwrap_or(tiling(64, 2, 2, 32))
    }

    /// `None` unless the device has asynchronous copies, and they pay.
    #[cfg(feature = "nvidia")]
    pub fn tiling_with_copies(&self, rows: usize, columns: usize, depth: usize) -> Option<Tiling> {
        let pays = self.nvidia.is_some() && rows.min(columns) > 64 && depth <= LONGEST_ON_CORES;
        let lanes = cubestep_kernels::matrix::fragments::LANES;
        let tiling = |across, depth, stages| Tiling {
            size: 128,
            down: 2,
            across,
            depth,
            stages,
            lanes,
            is_long: false,
        };
        // A processor needs eight planes: those of two cubes, if its shared memory holds two.
        let in_pairs = [tiling(2, 64, 3), tiling(2, 32, 3)];
        let fitting = in_pairs.into_iter().find(|own| 2 * own.shared_bytes() <= self.shared_bytes);
        pays.then(|| fitting.unwrap_or(tiling(4, 32, 3)))
    }

    pub fn plain_tiling(&self, rows: usize, columns: usize, depth: usize) -> PlainTiling {
        let side = 1 << (self.max_units.min(256).ilog2() / 2);
        let small = PlainTiling { side, vectors: 1, is_long: depth > 2 * TERMS_IN_A_SUM };
        let large = PlainTiling { vectors: 2, ..small };
        // A small result would leave most of a large tile empty.
        let pays = rows.min(columns) > 2 * large.size() && !small.is_long;
        if pays && large.shared_bytes() <= self.shared_bytes { large } else { small }
    }

    /// The vectors across a patch of the CPU's kernel. Only AVX-512 has registers for four.
    pub fn vectors_in_a_patch(&self, columns: usize) -> usize {
        if self.has_wide_registers && columns > 32 { 4 } else { 1 }
    }
}
