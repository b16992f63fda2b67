//! A [product](super) in f32, for any shape and any GPU.
//!
//! A cube stages `DEPTH` terms of its tile's two operands at a time in shared memory. Each unit keeps
//! a small square of sums in registers. While it multiplies, the loads of the next terms are in flight.

use cubecl::prelude::*;

use crate::matrix::product::{Place, Product, TERMS_IN_A_SUM, Turned};

const DEPTH: usize = 16;
const LANES: usize = 4;

type Singles = Vector<f32, Const<LANES>>;

/// How a cube shares out its tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PlainTiling {
    /// The units along each side of the tile: a power of two, up to 16.
    pub side: usize,
    /// The vectors along each side of a unit's square.
    pub vectors: usize,
    /// Whether a sum is begun anew after [`TERMS_IN_A_SUM`].
    pub is_long: bool,
}

impl PlainTiling {
    pub fn units(self) -> usize {
        self.side * self.side
    }

    /// The rows and the columns of a tile.
    pub fn size(self) -> usize {
        self.quarter() * LANES
    }

    /// The vectors along a side of the tile.
    fn quarter(self) -> usize {
        self.side * self.vectors
    }

    /// The vectors from one term of a stage to the next. One more spreads a column over the banks.
    fn pitch(self) -> usize {
        self.quarter() + 1
    }

    /// The vectors of a stage that each unit loads.
    fn loads(self) -> usize {
        DEPTH * self.vectors / self.side
    }

    /// The vectors of sums that each unit keeps.
    fn sums(self) -> usize {
        self.vectors * self.vectors * LANES
    }

    pub fn shared_bytes(self) -> usize {
        2 * DEPTH * self.pitch() * LANES * size_of::<f32>()
    }
}

/// One of the two matrices that a tile is computed from. A stage holds it term by term. The lanes
/// of a vector are four of the operand's rows, which lie a quarter of the tile apart, so that
/// neighbouring vectors have neighbouring rows.
#[derive(CubeType)]
struct Operand {
    origin: usize,
    /// The first of the operand's rows that the tile needs, and the number of its rows.
    first: usize,
    extent: usize,
    depth: usize,
    #[cube(comptime)]
    is_turned: bool,
    #[cube(comptime)]
    tiling: PlainTiling,
}

#[cube]
impl Operand {
    /// The term and the vector of this unit's load number `load`. Neighbouring units read
    /// neighbouring elements.
    fn place_of(&self, #[comptime] load: usize) -> (usize, usize) {
        let index = UNIT_POS as usize + comptime!(load * self.tiling.units());
        let vectors = comptime!(self.tiling.quarter());
        if comptime!(self.is_turned) {
            (index / vectors, index % vectors)
        } else {
            (index % DEPTH, index / DEPTH)
        }
    }

    /// Starts to load the terms from `start` on. Past an end, the last row or term repeats.
    fn fetch(&self, loaded: &mut Array<Singles>, data: &[f32], start: usize) {
        #[unroll]
        for load in 0..comptime!(self.tiling.loads()) {
            let (term, vector) = self.place_of(load);
            let along = min(start + term, self.depth - 1);
            let mut value = Singles::zeroed();
            #[unroll]
            for lane in 0..LANES {
                let row = min(
                    self.first + vector + comptime!(lane * self.tiling.quarter()),
                    self.extent - 1,
                );
                let place = if comptime!(self.is_turned) {
                    along * self.extent + row
                } else {
                    row * self.depth + along
                };
                value.insert(lane, data[self.origin + place]);
            }
            loaded[load] = value;
        }
    }

    /// Writes what was fetched from `start` on. The terms past the last become 0.
    fn stage(&self, stage: &mut [Singles], loaded: &Array<Singles>, start: usize) {
        #[unroll]
        for load in 0..comptime!(self.tiling.loads()) {
            let (term, vector) = self.place_of(load);
            stage[term * comptime!(self.tiling.pitch()) + vector] =
                select(start + term < self.depth, loaded[load], Singles::zeroed());
        }
    }
}

/// This unit's row and column among the cube's units. Neighbours take turns in two rows. Each unit
/// then shares both operands with a unit beside it, and shared memory serves the two together.
#[cube]
fn place_of_unit(#[comptime] side: usize) -> (usize, usize) {
    let unit = UNIT_POS as usize;
    (unit / (2 * side) * 2 + unit % 2, unit / 2 % side)
}

/// Adds one stage's terms to this unit's sums. The unit's vectors lie `side` vectors apart, so that
/// neighbouring units read neighbouring vectors.
#[cube]
fn multiply_stage(
    sums: &mut Array<Singles>,
    left: &[Singles],
    right: &[Singles],
    #[comptime] tiling: PlainTiling,
) {
    let side = comptime!(tiling.side);
    let vectors = comptime!(tiling.vectors);
    let (y, x) = place_of_unit(side);
    #[unroll]
    for term in 0..DEPTH {
        let first = term * comptime!(tiling.pitch());
        let mut columns = Sequence::<Singles>::new();
        #[unroll]
        for across in 0..vectors {
            columns.push(right[first + x + comptime!(across * side)]);
        }
        #[unroll]
        for down in 0..vectors {
            let rows = left[first + y + comptime!(down * side)];
            #[unroll]
            for lane in 0..LANES {
                #[unroll]
                for across in 0..vectors {
                    let sum = comptime!((down * LANES + lane) * vectors + across);
                    sums[sum] = fma(Singles::new(rows.extract(lane)), columns[across], sums[sum]);
                }
            }
        }
    }
}

/// The row and the first column in the result of this unit's sums number `index`.
#[cube]
fn place_of_sums(place: &Place, index: usize, #[comptime] tiling: PlainTiling) -> (usize, usize) {
    let side = comptime!(tiling.side);
    let vectors = comptime!(tiling.vectors);
    let (y, x) = place_of_unit(side);
    let own_row = index / vectors;
    (
        place.row + own_row / LANES * side + y + own_row % LANES * comptime!(tiling.quarter()),
        place.column + index % vectors * side + x,
    )
}

/// Adds the polynomial's lower powers. With no branch among them, many loads are in flight together.
#[cube]
fn add_lower_powers(
    sums: &mut Array<Singles>,
    left: &[f32],
    product: &Product,
    place: &Place,
    #[comptime] tiling: PlainTiling,
) {
    #[unroll]
    for index in 0..comptime!(tiling.sums()) {
        let (row, first_column) = place_of_sums(place, index, tiling);
        let first = place.left + min(row, product.rows - 1) * product.columns;
        let mut terms = Singles::zeroed();
        #[unroll]
        for lane in 0..LANES {
            let column = first_column + comptime!(lane * tiling.quarter());
            let element = left[first + min(column, product.columns - 1)];
            let diagonal = select(row == column, place.weights.of_diagonal, 0.0f32);
            terms.insert(lane, fma(place.weights.of_left, element, diagonal));
        }
        sums[index] += terms;
    }
}

#[cube]
fn store_sums(
    out: &mut [f32],
    sums: &Array<Singles>,
    product: &Product,
    place: &Place,
    #[comptime] tiling: PlainTiling,
) {
    // In a copy, the sums can be indexed at run time without leaving their registers before.
    let mut results = Array::<Singles>::new(comptime!(tiling.sums()));
    #[unroll]
    for index in 0..comptime!(tiling.sums()) {
        results[index] = Singles::new(place.weights.scale) * sums[index];
    }
    let is_mirrored = product.symmetric != 0;
    for index in 0..comptime!(tiling.sums()) {
        let (row, first_column) = place_of_sums(place, index, tiling);
        let result = results[index];
        #[unroll]
        for lane in 0..LANES {
            let column = first_column + comptime!(lane * tiling.quarter());
            if row < product.rows && column < product.columns && !(is_mirrored && column > row) {
                out[place.out + row * product.columns + column] = result.extract(lane);
                if is_mirrored {
                    out[place.out + column * product.columns + row] = result.extract(lane);
                }
            }
        }
    }
}

#[cube]
fn zeros(#[comptime] len: usize) -> Array<Singles> {
    let mut array = Array::<Singles>::new(len);
    #[unroll]
    for index in 0..len {
        array[index] = Singles::zeroed();
    }
    array
}

/// Computes one tile of `product` in each cube. `factors` and `words` are the slab's factors and the step's table.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn multiply_plainly(
    out: &mut [f32],
    left: &[f32],
    right: &[f32],
    factors: &[u32],
    words: &[u32],
    product: &Product,
    #[comptime] turned: Turned,
    #[comptime] tiling: PlainTiling,
) {
    let mut left_stage = Shared::<[Singles]>::new_slice(comptime!(DEPTH * tiling.pitch()));
    let mut right_stage = Shared::<[Singles]>::new_slice(comptime!(DEPTH * tiling.pitch()));
    if CUBE_POS < product.jobs {
        let place = product.place(CUBE_POS, factors, words, comptime!(tiling.size()));
        let a = Operand {
            origin: place.left,
            first: place.row,
            extent: product.rows,
            depth: product.depth,
            is_turned: comptime!(turned.left),
            tiling,
        };
        let b = Operand {
            origin: place.right,
            first: place.column,
            extent: product.columns,
            depth: product.depth,
            is_turned: comptime!(turned.right),
            tiling,
        };
        let count = comptime!(tiling.sums());
        let mut sums = zeros(count);
        let mut earlier_sums = zeros(comptime!(if tiling.is_long { count } else { 1 }));

        let mut of_left = zeros(comptime!(tiling.loads()));
        let mut of_right = zeros(comptime!(tiling.loads()));
        a.fetch(&mut of_left, left, 0);
        b.fetch(&mut of_right, right, 0);
        for start in range_stepped(0usize, product.depth, DEPTH) {
            let next = start + DEPTH;
            a.stage(left_stage.as_mut_slice(), &of_left, start);
            b.stage(right_stage.as_mut_slice(), &of_right, start);
            // After the barrier, a compiler would move these loads down to their first use.
            a.fetch(&mut of_left, left, next);
            b.fetch(&mut of_right, right, next);
            sync_cube();
            multiply_stage(&mut sums, left_stage.as_slice(), right_stage.as_slice(), tiling);
            sync_cube();
            #[allow(
                clippy::collapsible_if,
                reason = "only the outer one is decided as the kernel is built"
            )]
            if comptime!(tiling.is_long) {
                if next % TERMS_IN_A_SUM == 0 {
                    #[unroll]
                    for index in 0..count {
                        earlier_sums[index] += sums[index];
                        sums[index] = Singles::zeroed();
                    }
                }
            }
        }
        #[unroll]
        for index in 0..comptime!(if tiling.is_long { count } else { 0 }) {
            sums[index] += earlier_sums[index];
        }
        if product.polynomial != 0 {
            add_lower_powers(&mut sums, left, product, &place, tiling);
        }
        store_sums(out, &sums, product, &place, tiling);
    }
}
