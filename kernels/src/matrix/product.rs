//! What a product is, and how its tiles are numbered.

use cubecl::prelude::*;

use crate::rules::surveyed::muon::{WORK_SCALE, k};
use crate::step::layout::factor;
use crate::tile::table::{field, word};

/// Each matrix of a stack begins at a multiple of this many elements.
pub const ALIGNMENT: usize = 32;

/// One long sum in f32 drifts. So a kernel for long sides begins a new sum after this many terms,
/// and adds those sums up.
pub const TERMS_IN_A_SUM: usize = 1 << 14;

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

/// The tensors that the matrices of a stack belong to.
#[derive(CubeType, CubeLaunch)]
pub struct Owners {
    /// The first tensor's record in the step's table. The other tensors' records follow.
    pub first_record: usize,
    /// The matrices that each tensor has in the stack.
    pub matrices_each: usize,
    /// The words that each tensor has among the slab's factors.
    pub factors_each: usize,
}

/// A product is `scale * (A * B + of_left * A + of_diagonal * I)`, so its sums can begin with the
/// last two terms.
#[derive(CubeType)]
pub struct Weights {
    pub scale: f32,
    pub of_left: f32,
    pub of_diagonal: f32,
}

/// A polynomial's `scale` counts as at least this, even if the polynomial has no square.
const LEAST_SCALE: f32 = 1e-20;

#[cube]
impl Owners {
    /// The record of the tensor that `matrix` belongs to.
    pub fn record(&self, matrix: usize) -> usize {
        self.first_record + matrix / self.matrices_each * field::COUNT
    }

    /// Where that tensor's factors begin.
    pub fn factors(&self, words: &[u32], matrix: usize) -> usize {
        word(words, self.record(matrix) + field::PART) * self.factors_each
    }

    /// That tensor's coefficient at `place`.
    pub fn coefficient(&self, factors: &[u32], words: &[u32], matrix: usize, place: usize) -> f32 {
        f32::reinterpret(factors[self.factors(words, matrix) + factor::COUNT + place])
    }

    /// The weights of a product of `matrix`. For the polynomial, they are those of the triple of that
    /// number, for a square as it is stored. Otherwise they are `scale` alone.
    pub fn weights(
        &self,
        factors: &[u32],
        words: &[u32],
        matrix: usize,
        is_polynomial: bool,
        triple: usize,
        scale: f32,
    ) -> Weights {
        let mut scale = scale;
        let mut of_left = 0.0f32;
        let mut of_diagonal = 0.0f32;
        if is_polynomial {
            let first = self.factors(words, matrix) + factor::COUNT + k::COUNT + 3 * triple;
            let of_square = f32::reinterpret(factors[first + 2]) / (WORK_SCALE * WORK_SCALE);
            scale = select(of_square.abs() < LEAST_SCALE, LEAST_SCALE, of_square);
            of_left = f32::reinterpret(factors[first + 1]) / WORK_SCALE / scale;
            of_diagonal = f32::reinterpret(factors[first]) / scale;
        }
        Weights { scale, of_left, of_diagonal }
    }
}

/// One product, for each matrix of a stack.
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
    /// The scale of its [`Weights`], unless the product is the polynomial.
    pub scale: f32,
    /// Not 0 for the polynomial, which has the triple of the number `triple`.
    pub polynomial: u32,
    pub triple: usize,
    pub owners: Owners,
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
    pub weights: Weights,
}

/// The row and the column of tile number `tile`, in a grid of `down` by `across` tiles.
///
/// The shorter side goes round first, so that neighbouring cubes share their piece of the larger
/// operand.
#[cube]
pub fn tile_in_grid(tile: usize, down: usize, across: usize) -> (usize, usize) {
    (
        select(down < across, tile % down, tile / across),
        select(down < across, tile / down, tile % across),
    )
}

/// The row that tile number `tile` lies in, if row `y` has `y + 1` tiles.
#[cube]
pub fn row_in_triangle(tile: usize) -> usize {
    // The root may be off by one.
    let mut y = ((2 * tile) as f32).sqrt() as usize;
    y -= select(y * (y + 1) / 2 > tile, 1, 0);
    y + select((y + 1) * (y + 2) / 2 <= tile, 1, 0)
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
        let matrix = job / self.tiles;
        let tile = job % self.tiles;
        let (mut y, mut x) =
            tile_in_grid(tile, self.rows.div_ceil(size), self.columns.div_ceil(size));
        if self.symmetric != 0 {
            y = row_in_triangle(tile);
            x = tile - y * (y + 1) / 2;
        }
        Place {
            row: y * size,
            column: x * size,
            left: matrix * stride(self.rows, self.depth),
            right: matrix * stride(self.columns, self.depth),
            out: matrix * stride(self.rows, self.columns),
            weights: self.owners.weights(
                factors,
                words,
                matrix,
                self.polynomial != 0,
                self.triple,
                self.scale,
            ),
        }
    }
}

/// A whole stack, for a kernel that runs a whole program.
#[derive(CubeType, CubeLaunch)]
pub struct Stack {
    /// The shorter and the longer side of each matrix.
    pub short: usize,
    pub long: usize,
    pub count: usize,
    pub owners: Owners,
}
