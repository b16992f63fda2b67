//! A plane's share of a tile: how its sums begin, grow and are stored.

use cubecl::cmma::{Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

use crate::matrix::cores::operand::Operand;
use crate::matrix::cores::tiling::Tiling;
use crate::matrix::fragments::{
    FRAGMENT, Halves, LANES, PLANE, Singles, Sums, set_sums, sums_of_unit, zero_sums,
};
use crate::matrix::product::{Place, Product, Turned};

#[derive(CubeType)]
pub struct Tile {
    place: Place,
    pub left: Operand,
    pub right: Operand,
    /// The row and the column in the result of this plane's first fragment.
    top: usize,
    edge: usize,
    #[cube(comptime)]
    tiling: Tiling,
}

#[cube]
impl Tile {
    /// This cube's tile of `product`.
    pub fn new(
        product: &Product,
        factors: &[u32],
        words: &[u32],
        #[comptime] turned: Turned,
        #[comptime] tiling: Tiling,
    ) -> Tile {
        let place = product.place(CUBE_POS, factors, words, comptime!(tiling.size));
        let left = Operand::new(
            place.left,
            place.row,
            product.rows,
            product.depth,
            comptime!(turned.left),
            tiling,
        );
        let right = Operand::new(
            place.right,
            place.column,
            product.columns,
            product.depth,
            comptime!(turned.right),
            tiling,
        );
        let plane = UNIT_POS as usize / PLANE;
        let top =
            place.row + plane / comptime!(tiling.across) * comptime!(tiling.high() * FRAGMENT);
        let edge =
            place.column + plane % comptime!(tiling.across) * comptime!(tiling.wide() * FRAGMENT);
        Tile { place, left, right, top, edge, tiling }
    }

    /// The row and the column in the result of this plane's fragment number `index`.
    fn corner(&self, #[comptime] index: usize) -> (usize, usize) {
        let wide = comptime!(self.tiling.wide());
        (
            self.top + comptime!(index / wide * FRAGMENT),
            self.edge + comptime!(index % wide * FRAGMENT),
        )
    }

    /// This plane's sums before the first term: zeros, or the polynomial's lower powers.
    pub fn begin<N: Size>(
        &self,
        exchange: &mut [Singles],
        left: &[Vector<f16, N>],
        product: &Product,
    ) -> Sequence<Matrix<f32>> {
        let lanes = comptime!(self.tiling.lanes);
        let parts = comptime!(LANES / lanes);
        let mut sums = zero_sums(comptime!(self.tiling.high() * self.tiling.wide()));
        if product.polynomial != 0 {
            // All loads are in flight together.
            let mut loaded = Sequence::<Vector<f16, N>>::new();
            #[unroll]
            for index in 0..sums.len() {
                let (top, edge) = self.corner(index);
                let (row, column) = place_of_unit(top, edge);
                let own = min(row, product.rows - 1) * product.columns
                    + min(column, product.columns - LANES);
                #[unroll]
                for part in 0..parts {
                    loaded.push(left[(self.place.left + own) / lanes + part]);
                }
            }
            let weights = &self.place.weights;
            #[unroll]
            for index in 0..sums.len() {
                let (top, edge) = self.corner(index);
                let (row, column) = place_of_unit(top, edge);
                let mut value = Sums::zeroed();
                #[unroll]
                for lane in 0..LANES {
                    let element = loaded[comptime!(index * parts + lane / lanes)]
                        .extract(comptime!(lane % lanes));
                    let diagonal = select(row == column + lane, weights.of_diagonal, 0.0f32);
                    value.insert(lane, fma(weights.of_left, f32::cast_from(element), diagonal));
                }
                set_sums(exchange, sums.index_mut(index), value);
            }
        }
        sums
    }

    /// Adds the terms in `stage` of the two operands' stages to `sums`.
    pub fn multiply<N: Size>(
        &self,
        sums: &Sequence<Matrix<f32>>,
        left: &[Vector<f16, N>],
        right: &[Vector<f16, N>],
        stage: usize,
    ) {
        let high = comptime!(self.tiling.high());
        let wide = comptime!(self.tiling.wide());
        let y = (self.top - self.place.row) / FRAGMENT;
        let x = (self.edge - self.place.column) / FRAGMENT;
        #[unroll]
        for term in 0..comptime!(self.tiling.depth / FRAGMENT) {
            let mut columns = Sequence::<Matrix<f16>>::new();
            #[unroll]
            for j in 0..wide {
                columns.push(self.right.fragment::<N>(right, stage, x + j, term, MatrixIdent::B));
            }
            #[unroll]
            for i in 0..high {
                let row = self.left.fragment::<N>(left, stage, y + i, term, MatrixIdent::A);
                #[unroll]
                for j in 0..wide {
                    let sum = sums.index(comptime!(i * wide + j));
                    cmma::execute(&row, columns.index(j), sum, sum);
                }
            }
        }
    }

    pub fn store(
        &self,
        out: &mut [Halves],
        exchange: &mut [Singles],
        sums: &Sequence<Matrix<f32>>,
        product: &Product,
    ) {
        #[unroll]
        for index in 0..sums.len() {
            let (top, edge) = self.corner(index);
            store_fragment(out, exchange, sums.index(index), product, &self.place, top, edge);
        }
    }
}

/// The row and the first column of this unit's [sums](sums_of_unit()) of the fragment at `top` and `edge`.
#[cube]
fn place_of_unit(top: usize, edge: usize) -> (usize, usize) {
    (top + UNIT_POS as usize % PLANE / 2, edge + UNIT_POS as usize % 2 * LANES)
}

/// Writes this unit's `value` of the fragment at `top` and `edge`.
#[cube]
fn store_value(
    out: &mut [Halves],
    value: Sums,
    product: &Product,
    place: &Place,
    top: usize,
    edge: usize,
) {
    let (row, column) = place_of_unit(top, edge);
    if row < product.rows && column < product.columns {
        out[(place.out + row * product.columns + column) / LANES] =
            Halves::cast_from(Sums::new(place.weights.scale) * value);
    }
}

/// Writes one fragment of sums, and for a symmetric result its mirror image.
#[cube]
fn store_fragment(
    out: &mut [Halves],
    exchange: &mut [Singles],
    sums: &Matrix<f32>,
    product: &Product,
    place: &Place,
    top: usize,
    edge: usize,
) {
    if product.symmetric == 0 || edge <= top {
        let mut value = sums_of_unit(exchange, sums, MatrixLayout::RowMajor);
        if product.symmetric != 0 {
            let image = sums_of_unit(exchange, sums, MatrixLayout::ColMajor);
            if edge < top {
                store_value(out, image, product, place, edge, top);
            } else {
                let (row, column) = place_of_unit(top, edge);
                #[unroll]
                for lane in 0..LANES {
                    value.insert(
                        lane,
                        select(column + lane > row, image.extract(lane), value.extract(lane)),
                    );
                }
            }
        }
        store_value(out, value, product, place, top, edge);
    }
}
