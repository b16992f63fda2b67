//! Plans Muon's iteration: which matrices share the work memory, and the tiles of their products.
//!
//! A *round* is some matrices of one shape, which are iterated together. Rounds take turns in the *work memory*: two
//! buffers for the matrices themselves, and four for the squares of their shorter side.

use cubestep_kernels::matrix::cores::{LANES, Tiling};
use cubestep_kernels::matrix::product::stride;

use super::limits::Limits;
use super::span::pieces;

/// The most bytes in each buffer of matrices, and in each buffer of squares, unless one matrix needs more. Less would
/// leave an H100 with too few tiles of a large model to fill it evenly.
const ROOM: WorkRoom = WorkRoom { matrices: 256 << 20, squares: 64 << 20 };

/// What a group's iteration is made of. Its coefficients are on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Iteration {
    pub steps: usize,
    /// Whether each step has a triple of coefficients of its own.
    pub has_schedule: bool,
    pub outputs_last: bool,
    pub matrix_instructions: bool,
}

/// What the matrices of a round have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct MatrixKind {
    pub rows: usize,
    pub columns: usize,
    /// Whether the iteration runs in f16 on matrix instructions, and not in f32.
    pub halves: bool,
}

/// Bytes in each of the work memory's buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct WorkRoom {
    pub matrices: usize,
    pub squares: usize,
}

impl WorkRoom {
    pub fn max(self, other: Self) -> Self {
        Self {
            matrices: self.matrices.max(other.matrices),
            squares: self.squares.max(other.squares),
        }
    }
}

impl Iteration {
    /// The kind of a tensor of `shape`, which has two or more axes.
    pub fn kind_of(&self, shape: &[usize], limits: &Limits) -> MatrixKind {
        let (rows, columns) = shape.split_at(if self.outputs_last { shape.len() - 1 } else { 1 });
        let [rows, columns] = [rows, columns]
            .map(|axes| axes.iter().fold(1usize, |all, &axis| all.saturating_mul(axis)));
        let fits = rows.is_multiple_of(LANES) && columns.is_multiple_of(LANES);
        MatrixKind {
            rows,
            columns,
            halves: self.matrix_instructions && limits.has_matrix_cores && fits,
        }
    }
}

impl MatrixKind {
    pub fn short_side(&self) -> usize {
        self.rows.min(self.columns)
    }

    /// The elements from one matrix of a round to the next.
    pub fn stride(&self) -> usize {
        stride(self.rows, self.columns)
    }

    fn room_for(&self, count: usize) -> WorkRoom {
        let (size, side) = (if self.halves { 2 } else { 4 }, self.short_side());
        WorkRoom {
            matrices: count * size * self.stride(),
            squares: count * size * stride(side, side),
        }
    }

    /// The matrices in each round, when `count` of them share `room` in as few and as even rounds as can be.
    pub fn in_each_round(&self, count: usize, room: WorkRoom) -> usize {
        let one = self.room_for(1);
        let most = (room.matrices / one.matrices).min(room.squares / one.squares).max(1);
        count.div_ceil(count.div_ceil(most))
    }

    /// The work memory for `count` matrices.
    pub fn room(&self, count: usize, limits: &Limits) -> WorkRoom {
        let most = usize::try_from(limits.max_buffer_bytes).unwrap_or(usize::MAX);
        let room = WorkRoom { matrices: ROOM.matrices.min(most), squares: ROOM.squares.min(most) };
        self.room_for(self.in_each_round(count, room))
    }

    /// The steps of each *run*. A run iterates on the small squares alone, and multiplies the matrix only at its end.
    /// Each step of a run enlarges any eigenvalue that rounding has made negative. In f16, three steps would overshoot
    /// on a matrix of low rank, and could end in NaN.
    pub fn runs(&self, steps: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
        // For a square matrix, runs save no arithmetic.
        let is_oblong = self.rows.max(self.columns) - self.short_side() > self.short_side() / 4;
        pieces(steps, if is_oblong { 2 } else { 1 })
    }
}

/// The tiles for results of `rows` by `columns`.
pub(crate) fn tiling(rows: usize, columns: usize, limits: &Limits) -> Tiling {
    let tiling = |size, down, across, depth| Tiling { size, down, across, depth };
    // Measured on an H200. A tiny result has only one tile, which must keep many loads in flight.
    let best: &[_] = match (rows.min(columns), rows.max(columns)) {
        (_, ..=32) => &[tiling(32, 2, 2, 128)],
        (..=32, _) => &[tiling(32, 1, 1, 32)],
        (..=64, _) => &[],
        _ => &[tiling(128, 2, 4, 64), tiling(128, 2, 4, 32)],
    };
    let fitting = best.iter().find(|tiling| tiling.shared_bytes() <= limits.shared_bytes);
    fitting.copied().unwrap_or(tiling(64, 2, 2, 32))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::limits::tests::METAL;

    const WIDE: MatrixKind = MatrixKind { rows: 2048, columns: 8192, halves: true };

    #[test]
    fn work_memory_is_bounded_unless_one_matrix_needs_more() {
        assert_eq!(WIDE.room(1000, &METAL), ROOM);
        assert_eq!(WIDE.in_each_round(9, ROOM), 5);
        let huge = MatrixKind { rows: 16_384, ..WIDE };
        assert_eq!(huge.room(1000, &METAL), huge.room_for(1));
    }

    #[test]
    fn runs_cover_the_steps() {
        assert!(WIDE.runs(7).eq([0..2, 2..4, 4..6, 6..7]));
        assert!(MatrixKind { rows: 8192, ..WIDE }.runs(2).eq([0..1, 1..2]));
        assert_eq!(WIDE.runs(0).count(), 0);
    }
}
