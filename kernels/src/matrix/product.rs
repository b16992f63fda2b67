//! What a product is, and how its tiles are numbered.

use cubecl::prelude::*;

use crate::rules::surveyed::muon::WORK_SCALE;
use crate::tile::table::{entry, word};

/// Each matrix of a stack begins at a multiple of this many elements.
pub const ALIGNMENT: usize = 32;

/// The elements from one matrix of a stack to the next.
#[cube]
pub fn stride(rows: usize, columns: usize) -> usize {
    (rows * columns).div_ceil(ALIGNMENT) * ALIGNMENT
}

/// How the two operands are stored. An operand has a row for each row or column of the result, along which the
/// product sums. If it is *turned*, the operand is stored as the transpose of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Turned {
    pub left: bool,
    pub right: bool,
}

#[derive(CubeType, CubeLaunch)]
pub struct Product {
    /// The size of each result, and the number of terms in each of its elements.
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// Not 0 if the result is symmetric.
    pub symmetric: u32,
    /// The tiles of each result, and of the whole stack.
    pub tiles: usize,
    pub jobs: usize,
    /// `alpha`, unless the product is the polynomial.
    pub scale: f32,
    /// For the polynomial `a * I + b * A + c * A * A`, the place of `a` among a part's factors. Otherwise 0.
    pub triple: usize,
    /// The factors that each part has, and the table's entry for the stack's first matrix.
    pub factors: usize,
    pub first_entry: usize,
}

/// One tile of one result.
#[derive(CubeType)]
pub struct Place {
    pub row: usize,
    pub column: usize,
    /// Where the matrix begins in each of the three stacks.
    pub left: usize,
    pub right: usize,
    pub out: usize,
    pub alpha: f32,
    pub beta: f32,
    pub gamma: f32,
}

#[cube]
impl Product {
    /// The tile of `job`, where a tile has `size` rows and columns.
    pub fn place(
        &self,
        job: usize,
        factors: &[u32],
        words: &[u32],
        #[comptime] size: usize,
    ) -> Place {
        let (matrix, tile) = (job / self.tiles, job % self.tiles);
        let (down, across) = (self.rows.div_ceil(size), self.columns.div_ceil(size));
        // The shorter side goes round first, so that neighbouring cubes share their piece of the larger operand.
        let mut y = select(down < across, tile % down, tile / across);
        let mut x = select(down < across, tile / down, tile % across);
        if self.symmetric != 0 {
            // The root may be off by one.
            y = ((2 * tile) as f32).sqrt() as usize;
            y -= select(y * (y + 1) / 2 > tile, 1, 0);
            y += select((y + 1) * (y + 2) / 2 <= tile, 1, 0);
            x = tile - y * (y + 1) / 2;
        }
        let (mut alpha, mut beta, mut gamma) = (self.scale, 0.0f32, 0.0f32);
        if self.triple != 0 {
            let part = word(words, self.first_entry + matrix * entry::COUNT + entry::PART);
            let first = part * self.factors + self.triple;
            gamma = f32::reinterpret(factors[first]);
            beta = f32::reinterpret(factors[first + 1]) / WORK_SCALE;
            alpha = f32::reinterpret(factors[first + 2]) / (WORK_SCALE * WORK_SCALE);
        }
        Place {
            row: y * size,
            column: x * size,
            left: matrix * stride(self.rows, self.depth),
            right: matrix * stride(self.columns, self.depth),
            out: matrix * stride(self.rows, self.columns),
            alpha,
            beta,
            gamma,
        }
    }
}
