//! A [product](super) in f16, with the matrix instructions of a GPU.
//!
//! A cube computes a square tile, and each of its planes some *fragments* of 16 by 16. The operands pass through two
//! stages of shared memory: while the planes multiply one, the units hold the loads for the other in registers.
//! Every side of every matrix is a multiple of [`LANES`], so a vector lies either within a matrix or outside it.

use cubecl::cmma::{Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

use crate::matrix::product::{Place, Product, Turned};

/// The elements in a vector, and the units in a plane.
pub const LANES: usize = 8;
pub const PLANE: usize = 32;
pub const FRAGMENT: usize = 16;

type Halves = Vector<f16, Const<LANES>>;
type Singles = Vector<f32, Const<4>>;

/// How a cube shares out its tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The rows and the columns of a tile.
    pub size: usize,
    /// The planes along each side.
    pub down: usize,
    pub across: usize,
    /// The terms in a stage.
    pub depth: usize,
}

impl Tiling {
    pub fn units(self) -> usize {
        self.down * self.across * PLANE
    }

    /// The rows of an operand's stage, and the vectors in each.
    fn stage(self, is_turned: bool) -> (usize, usize) {
        if is_turned { (self.depth, self.size / LANES) } else { (self.size, self.depth / LANES) }
    }

    /// The vectors in an operand's stage. One more in each row spreads a column over the banks.
    fn stage_len(self, is_turned: bool) -> usize {
        let (rows, vectors) = self.stage(is_turned);
        rows * (vectors + 1)
    }

    /// The shared memory of a cube, however the operands are stored.
    pub fn shared_bytes(self) -> usize {
        let stage = self.stage_len(true).max(self.stage_len(false)) * LANES * size_of::<f16>();
        4 * stage + self.down * self.across * FRAGMENT * FRAGMENT * size_of::<f32>()
    }
}

/// One of the two matrices that a tile is computed from. All of its indices count vectors.
#[derive(CubeType)]
struct Operand {
    /// Where each of this unit's loads begins, before its terms are counted.
    starts: Sequence<usize>,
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
    fn new(
        origin: usize,
        first: usize,
        extent: usize,
        depth: usize,
        #[comptime] is_turned: bool,
        #[comptime] tiling: Tiling,
    ) -> Operand {
        let (rows, vectors) =
            (comptime!(tiling.stage(is_turned).0), comptime!(tiling.stage(is_turned).1));
        let together = comptime!(tiling.units() / vectors);
        let (y, x) = (UNIT_POS as usize / vectors, UNIT_POS as usize % vectors);
        let pitch = (if comptime!(is_turned) { extent } else { depth }) / LANES;
        let mut starts = Sequence::<usize>::new();
        #[unroll]
        for load in 0..comptime!(rows / together) {
            if comptime!(is_turned) {
                starts.push(origin / LANES + min(first / LANES + x, pitch - 1));
            } else {
                starts.push(origin / LANES + min(first + load * together + y, extent - 1) * pitch);
            }
        }
        Operand {
            starts,
            pitch,
            depth: if comptime!(is_turned) { depth } else { pitch },
            is_turned,
            tiling,
        }
    }

    /// How far along the terms this unit's load number `load` lies, in stage number `step`.
    fn along(&self, step: usize, #[comptime] load: usize) -> usize {
        let (rows, vectors) = (
            comptime!(self.tiling.stage(self.is_turned).0),
            comptime!(self.tiling.stage(self.is_turned).1),
        );
        if comptime!(self.is_turned) {
            step * rows
                + comptime!(load * self.tiling.units() / vectors)
                + UNIT_POS as usize / vectors
        } else {
            step * vectors + UNIT_POS as usize % vectors
        }
    }

    fn fetch(&self, data: &[Halves], step: usize) -> Sequence<Halves> {
        let mut loaded = Sequence::<Halves>::new();
        #[unroll]
        for load in 0..self.starts.len() {
            let along = min(self.along(step, load), self.depth - 1);
            loaded.push(
                data[self.starts[load]
                    + if comptime!(self.is_turned) { along * self.pitch } else { along }],
            );
        }
        loaded
    }

    /// Writes what was fetched for `step` to its stage. With `ends`, the terms past the last become 0.
    fn stage(
        &self,
        shared: &mut [Halves],
        loaded: &Sequence<Halves>,
        step: usize,
        #[comptime] ends: bool,
    ) {
        let vectors = comptime!(self.tiling.stage(self.is_turned).1);
        let (y, x) = (UNIT_POS as usize / vectors, UNIT_POS as usize % vectors);
        let first = step % 2 * comptime!(self.tiling.stage_len(self.is_turned))
            + y * comptime!(vectors + 1)
            + x;
        #[unroll]
        for load in 0..loaded.len() {
            let mut value = loaded[load];
            if comptime!(ends) {
                value = select(self.along(step, load) < self.depth, value, Halves::zeroed());
            }
            shared[first + comptime!(load * self.tiling.units() / vectors * (vectors + 1))] = value;
        }
    }

    /// Fragment number `row` of the tile's side, at fragment number `term` of the stage of `step`.
    fn fragment(
        &self,
        shared: &[Halves],
        step: usize,
        row: usize,
        #[comptime] term: usize,
        #[comptime] ident: MatrixIdent,
    ) -> Matrix<f16> {
        let pitch = comptime!(self.tiling.stage(self.is_turned).1 + 1);
        let (down, across) = (comptime!(FRAGMENT * pitch), comptime!(FRAGMENT / LANES));
        let within = if comptime!(self.is_turned) {
            term * down + row * across
        } else {
            row * down + term * across
        };
        let first = step % 2 * comptime!(self.tiling.stage_len(self.is_turned)) + within;
        let layout = comptime!(match self.is_turned == (ident == MatrixIdent::A) {
            true => MatrixLayout::ColMajor,
            false => MatrixLayout::RowMajor,
        });
        // SAFETY: the load that follows writes all of the fragment.
        let mut fragment =
            unsafe { Matrix::<f16>::uninitialized(ident, FRAGMENT, FRAGMENT, FRAGMENT, layout) };
        let source = &shared[first..first + comptime!(down - pitch + across)];
        cmma::load(&mut fragment, source, comptime!((pitch * LANES) as u32));
        fragment
    }
}

/// Writes one fragment of sums, whose first element goes to `top` and `left_edge`. It passes through this plane's piece
/// of `exchange`, since only the hardware knows which unit holds which sum.
#[cube]
fn store_fragment(
    out: &mut [Halves],
    left: &[Halves],
    exchange: &mut [Singles],
    sums: &Matrix<f32>,
    product: &Product,
    place: &Place,
    top: usize,
    left_edge: usize,
    #[comptime] layout: MatrixLayout,
) {
    let (unit, len) = (UNIT_POS as usize, comptime!(FRAGMENT * FRAGMENT / 4));
    let first = unit / PLANE * len;
    cmma::store(&mut exchange[first..first + len], sums, comptime!(FRAGMENT as u32), layout);
    sync_plane();
    let (low, high) = (exchange[2 * unit], exchange[2 * unit + 1]);
    sync_plane();
    let (row, column) = (top + unit % PLANE / 2, left_edge + unit % 2 * LANES);
    if row < product.rows && column < product.columns {
        let own = (row * product.columns + column) / LANES;
        let mut value = Vector::<f32, Const<LANES>>::zeroed();
        #[unroll]
        for lane in 0..4usize {
            value.insert(lane, place.alpha * low.extract(lane));
            value.insert(comptime!(lane + 4), place.alpha * high.extract(lane));
        }
        if product.triple != 0 {
            value += Vector::new(place.beta)
                * Vector::<f32, Const<LANES>>::cast_from(left[place.left / LANES + own]);
            #[unroll]
            for lane in 0..LANES {
                value.insert(
                    lane,
                    value.extract(lane) + select(row == column + lane, place.gamma, 0.0f32),
                );
            }
        }
        out[place.out / LANES + own] = Halves::cast_from(value);
    }
}

/// Computes one tile of `product` in each cube. `factors` and `words` are the slab's factors and the step's table.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn multiply_on_cores(
    out: &mut [Halves],
    left: &[Halves],
    right: &[Halves],
    factors: &[u32],
    words: &[u32],
    product: &Product,
    #[comptime] turned: Turned,
    #[comptime] tiling: Tiling,
) {
    let mut left_stages = Shared::<[Halves]>::new_aligned_slice(
        comptime!(2 * tiling.stage_len(turned.left)),
        128usize,
    );
    let mut right_stages = Shared::<[Halves]>::new_aligned_slice(
        comptime!(2 * tiling.stage_len(turned.right)),
        128usize,
    );
    let mut exchange =
        Shared::<[Singles]>::new_aligned_slice(comptime!(2 * tiling.units()), 128usize);
    if CUBE_POS < product.jobs {
        let place = product.place(CUBE_POS, factors, words, comptime!(tiling.size));
        let a = Operand::new(
            place.left,
            place.row,
            product.rows,
            product.depth,
            comptime!(turned.left),
            tiling,
        );
        let b = Operand::new(
            place.right,
            place.column,
            product.columns,
            product.depth,
            comptime!(turned.right),
            tiling,
        );
        let high = comptime!(tiling.size / FRAGMENT / tiling.down);
        let wide = comptime!(tiling.size / FRAGMENT / tiling.across);
        let plane = UNIT_POS as usize / PLANE;
        let (y, x) =
            (plane / comptime!(tiling.across) * high, plane % comptime!(tiling.across) * wide);
        let mut sums = Sequence::<Matrix<f32>>::new();
        #[unroll]
        for _ in 0..comptime!(high * wide) {
            sums.push(Matrix::<f32>::from_value(
                MatrixIdent::Accumulator,
                FRAGMENT,
                FRAGMENT,
                FRAGMENT,
                MatrixLayout::Undefined,
                0.0,
            ));
        }

        // Zeros in one operand are enough to drop a term.
        let (of_left, of_right) = (a.fetch(left, 0), b.fetch(right, 0));
        a.stage(left_stages.as_mut_slice(), &of_left, 0, true);
        b.stage(right_stages.as_mut_slice(), &of_right, 0, false);
        sync_cube();
        for step in 0..product.depth.div_ceil(comptime!(tiling.depth)) {
            let (of_left, of_right) = (a.fetch(left, step + 1), b.fetch(right, step + 1));
            #[unroll]
            for term in 0..comptime!(tiling.depth / FRAGMENT) {
                let mut columns = Sequence::<Matrix<f16>>::new();
                #[unroll]
                for j in 0..wide {
                    columns.push(b.fragment(
                        right_stages.as_slice(),
                        step,
                        x + j,
                        term,
                        MatrixIdent::B,
                    ));
                }
                #[unroll]
                for i in 0..high {
                    let row = a.fragment(left_stages.as_slice(), step, y + i, term, MatrixIdent::A);
                    #[unroll]
                    for j in 0..wide {
                        let sum = sums.index(comptime!(i * wide + j));
                        cmma::execute(&row, columns.index(j), sum, sum);
                    }
                }
            }
            a.stage(left_stages.as_mut_slice(), &of_left, step + 1, true);
            b.stage(right_stages.as_mut_slice(), &of_right, step + 1, false);
            sync_cube();
        }

        #[unroll]
        for index in 0..comptime!(high * wide) {
            let row = place.row + (y + comptime!(index / wide)) * FRAGMENT;
            let column = place.column + (x + comptime!(index % wide)) * FRAGMENT;
            let sum = sums.index(index);
            if product.symmetric == 0 || column <= row {
                store_fragment(
                    out,
                    left,
                    exchange.as_mut_slice(),
                    sum,
                    product,
                    &place,
                    row,
                    column,
                    MatrixLayout::RowMajor,
                );
            }
            if product.symmetric != 0 && column < row {
                store_fragment(
                    out,
                    left,
                    exchange.as_mut_slice(),
                    sum,
                    product,
                    &place,
                    column,
                    row,
                    MatrixLayout::ColMajor,
                );
            }
        }
    }
}
