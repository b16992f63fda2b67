//! Where an operand's vectors lie in its matrix and in its stages. A *step* takes one stage's terms.

use cubecl::cmma::{Matrix, MatrixIdent};
use cubecl::prelude::*;
use half::f16;

use crate::matrix::cores::tiling::Tiling;
use crate::matrix::fragments::{FRAGMENT, fragment_at};

/// One of the two matrices that a tile is computed from. All of its indices count vectors.
#[derive(CubeType)]
pub struct Operand {
    /// Where each of this unit's loads begins, before its terms are counted.
    starts: Sequence<usize>,
    /// The row and the vector of a stage that this unit's first load goes to.
    y: usize,
    x: usize,
    /// The vectors in one of the matrix's rows, as it is stored.
    pitch: usize,
    /// The terms, or if the operand is not turned, the vectors of terms.
    depth: usize,
    #[cube(comptime)]
    is_turned: bool,
    #[cube(comptime)]
    tiling: Tiling,
}

#[cube]
impl Operand {
    /// The rows from `first` on of a matrix with `extent` rows. Past its end the last row repeats, and is not stored.
    pub fn new(
        origin: usize,
        first: usize,
        extent: usize,
        depth: usize,
        #[comptime] is_turned: bool,
        #[comptime] tiling: Tiling,
    ) -> Operand {
        let lanes = comptime!(tiling.lanes);
        let vectors = comptime!(tiling.vectors(is_turned));
        let mut y = UNIT_POS as usize / vectors;
        let x = UNIT_POS as usize % vectors;
        if comptime!(vectors * lanes == 32 && tiling.units() / vectors >= 8) {
            // Two such rows are written at a time. They miss each other's banks if they lie four apart.
            y = y / 8 * 8 + y % 2 * 4 + y / 2 % 4;
        }
        let pitch = (if comptime!(is_turned) { extent } else { depth }) / lanes;
        let mut starts = Sequence::<usize>::new();
        #[unroll]
        for load in 0..comptime!(tiling.loads()) {
            if comptime!(is_turned) {
                starts.push(origin / lanes + min(first / lanes + x, pitch - 1));
            } else {
                let row = first + comptime!(load * tiling.units() / vectors) + y;
                starts.push(origin / lanes + min(row, extent - 1) * pitch);
            }
        }
        let depth = if comptime!(is_turned) { depth } else { pitch };
        Operand { starts, y, x, pitch, depth, is_turned, tiling }
    }

    /// How far along the terms this unit's load number `load` lies, in step number `step`.
    fn along(&self, step: usize, #[comptime] load: usize) -> usize {
        let vectors = comptime!(self.tiling.vectors(self.is_turned));
        if comptime!(self.is_turned) {
            step * comptime!(self.tiling.depth)
                + comptime!(load * self.tiling.units() / vectors)
                + self.y
        } else {
            step * vectors + self.x
        }
    }

    /// Whether this unit's load number `load` for `step` lies before the end of the terms.
    pub fn has(&self, step: usize, #[comptime] load: usize) -> bool {
        self.along(step, load) < self.depth
    }

    /// The vector of the matrix that this load reads. Past the end the last term repeats.
    pub fn source(&self, step: usize, #[comptime] load: usize) -> usize {
        let along = min(self.along(step, load), self.depth - 1);
        self.starts[load] + if comptime!(self.is_turned) { along * self.pitch } else { along }
    }

    /// The vector of the stages that it goes to, if `stage` is the stage for its step.
    pub fn destination(&self, stage: usize, #[comptime] load: usize) -> usize {
        let pitch = comptime!(self.tiling.pitch(self.is_turned));
        let rows_apart = comptime!(self.tiling.units() / self.tiling.vectors(self.is_turned));
        stage * comptime!(self.tiling.stage_len(self.is_turned))
            + self.y * pitch
            + self.x
            + comptime!(load * rows_apart * pitch)
    }

    /// Fragment number `row` of the tile's side, at fragment number `term` of `stage`.
    pub fn fragment<N: Size>(
        &self,
        shared: &[Vector<f16, N>],
        stage: usize,
        row: usize,
        #[comptime] term: usize,
        #[comptime] ident: MatrixIdent,
    ) -> Matrix<f16> {
        let pitch = comptime!(self.tiling.pitch(self.is_turned));
        let down = comptime!(FRAGMENT * pitch);
        let across = comptime!(FRAGMENT / self.tiling.lanes);
        let within = if comptime!(self.is_turned) {
            term * down + row * across
        } else {
            row * down + term * across
        };
        let first = stage * comptime!(self.tiling.stage_len(self.is_turned)) + within;
        fragment_at::<N>(
            shared,
            first,
            pitch,
            ident,
            comptime!(self.is_turned == (ident == MatrixIdent::A)),
        )
    }
}
