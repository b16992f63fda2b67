//! A whole [program](super::program) in one launch, for matrices with a side of at most 32.
//!
//! Such a matrix has so little arithmetic that launches and memory would take all the time. So one
//! cube iterates each matrix. The squares stay in shared memory, in f32. The matrix, which is f16,
//! stays in the cache, and is updated in place. Each plane takes one *piece* of it at a time.

use cubecl::cmma::{Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

use crate::matrix::fragments::{
    FRAGMENT, Halves, LANES, PLANE, Singles, fragment_at, sums_of_unit, zero_sums,
};
use crate::matrix::product::{Stack, stride};
use crate::matrix::program::{Fetched, Form, MATRIX_BUFFERS, Program};
use crate::rules::surveyed::muon::WORK_SCALE;

const PLANES: usize = 8;
/// A cube has a unit for each sum of a fragment.
pub const UNITS: usize = PLANES * PLANE;
/// The vectors of a piece that each unit loads.
const LOADS: usize = 4;

/// The shape of a piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    /// The shorter side, padded to 16 or 32.
    pub side: usize,
    pub is_tall: bool,
}

impl Piece {
    /// How far a piece reaches along the longer side.
    fn len(self) -> usize {
        LOADS * PLANE * LANES / self.side
    }

    fn rows(self) -> usize {
        if self.is_tall { self.len() } else { self.side }
    }

    /// The vectors in a row.
    fn vectors(self) -> usize {
        LOADS * PLANE / self.rows()
    }

    /// The vectors of a plane's stage. One more in each row spreads a column over the banks.
    fn stage_len(self) -> usize {
        self.rows() * (self.vectors() + 1)
    }

    pub fn shared_bytes(self) -> usize {
        let halves = PLANES * self.stage_len() * LANES + self.side * self.side;
        let singles = PLANES * FRAGMENT * FRAGMENT + 4 * self.side * self.side;
        halves * size_of::<f16>() + singles * size_of::<f32>()
    }
}

/// A cube's matrix, as it is stored.
#[derive(CubeType)]
struct Own {
    /// These two count vectors.
    origin: usize,
    pitch: usize,
    rows: usize,
    #[cube(comptime)]
    piece: Piece,
}

#[cube]
impl Own {
    /// The index of vector `x` in row `y` of the piece at `start`, and whether the matrix has it.
    fn find(&self, start: usize, y: usize, x: usize) -> (usize, bool) {
        let row = if comptime!(self.piece.is_tall) { start + y } else { y };
        let vector = if comptime!(self.piece.is_tall) { x } else { start / LANES + x };
        let is_inside = row < self.rows && vector < self.pitch;
        (self.origin + row * self.pitch + vector, is_inside)
    }

    /// Starts to load the piece at `start`, with zeros where the matrix has ended.
    fn fetch(&self, loaded: &mut Array<Halves>, data: &[Halves], start: usize) {
        let vectors = comptime!(self.piece.vectors());
        #[unroll]
        for load in 0..LOADS {
            let index = UNIT_POS as usize % PLANE + comptime!(load * PLANE);
            let (place, is_inside) = self.find(start, index / vectors, index % vectors);
            loaded[load] = Halves::zeroed();
            if is_inside {
                loaded[load] = data[place];
            }
        }
    }

    /// Writes the `loaded` piece at `start` to this plane's stage, and starts to load the plane's next piece.
    fn stage(
        &self,
        stages: &mut [Halves],
        loaded: &mut Array<Halves>,
        data: &[Halves],
        start: usize,
    ) {
        sync_plane();
        #[unroll]
        for load in 0..LOADS {
            let index = UNIT_POS as usize % PLANE + comptime!(load * PLANE);
            stages[self.own_stage() + index + index / comptime!(self.piece.vectors())] =
                loaded[load];
        }
        self.fetch(loaded, data, start + comptime!(PLANES * self.piece.len()));
        sync_plane();
    }

    fn own_stage(&self) -> usize {
        UNIT_POS as usize / PLANE * comptime!(self.piece.stage_len())
    }

    /// The staged fragment number `short` along the shorter side and `long` along the longer side.
    /// With `short_is_row`, the fragment's rows are along the shorter side.
    fn fragment(
        &self,
        stages: &[Halves],
        #[comptime] short: usize,
        #[comptime] long: usize,
        #[comptime] ident: MatrixIdent,
        #[comptime] short_is_row: bool,
    ) -> Matrix<f16> {
        let is_tall = comptime!(self.piece.is_tall);
        let pitch = comptime!(self.piece.vectors() + 1);
        let down = comptime!(if is_tall { long } else { short });
        let across = comptime!(if is_tall { short } else { long });
        let first =
            self.own_stage() + comptime!(down * FRAGMENT * pitch + across * FRAGMENT / LANES);
        fragment_at::<Const<LANES>>(stages, first, pitch, ident, comptime!(short_is_row == is_tall))
    }
}

/// Writes `X * X^T` to the square that begins at `out`.
#[cube]
fn gram(
    squares: &mut [f32],
    stages: &mut [Halves],
    exchange: &mut [Singles],
    data: &[Halves],
    own: &Own,
    long: usize,
    out: usize,
) {
    let side = comptime!(own.piece.side);
    let len = comptime!(own.piece.len());
    let fragments = comptime!(side / FRAGMENT);
    let unit = UNIT_POS as usize;
    let sums = zero_sums(comptime!(fragments * fragments));
    let mut loaded = Array::<Halves>::new(LOADS);
    own.fetch(&mut loaded, data, unit / PLANE * len);
    // Every plane takes the same number of turns, so that its barriers are in uniform control flow.
    for first in range_stepped(0usize, long, comptime!(PLANES * len)) {
        own.stage(stages, &mut loaded, data, first + unit / PLANE * len);
        #[unroll]
        for term in 0..comptime!(len / FRAGMENT) {
            #[unroll]
            for index in 0..sums.len() {
                let a = own.fragment(
                    &*stages,
                    comptime!(index / fragments),
                    term,
                    MatrixIdent::A,
                    true,
                );
                let b = own.fragment(
                    &*stages,
                    comptime!(index % fragments),
                    term,
                    MatrixIdent::B,
                    false,
                );
                cmma::execute(&a, &b, sums.index(index), sums.index(index));
            }
        }
    }
    let vectors = comptime!(FRAGMENT * FRAGMENT / 4);
    #[unroll]
    for index in 0..sums.len() {
        let first = unit / PLANE * vectors;
        let pitch = comptime!(FRAGMENT as u32);
        cmma::store(
            &mut exchange[first..first + vectors],
            sums.index(index),
            pitch,
            MatrixLayout::RowMajor,
        );
        sync_cube();
        if unit < vectors {
            let mut total = Singles::zeroed();
            #[unroll]
            for plane in 0..PLANES {
                total += exchange[comptime!(plane * vectors) + unit];
            }
            let row = comptime!(index / fragments * FRAGMENT) + unit * 4 / FRAGMENT;
            let column = comptime!(index % fragments * FRAGMENT) + unit * 4 % FRAGMENT;
            #[unroll]
            for lane in 0..4usize {
                squares[out + row * side + column + lane] = total.extract(lane) / WORK_SCALE;
            }
        }
        sync_cube();
    }
}

/// Replaces `X` with `Q * X`, where `Q` is the square that begins at `q`.
#[cube]
fn multiply_back(
    data: &mut [Halves],
    stages: &mut [Halves],
    rounded: &mut [Halves],
    exchange: &mut [Singles],
    squares: &[f32],
    own: &Own,
    long: usize,
    q: usize,
) {
    let side = comptime!(own.piece.side);
    let len = comptime!(own.piece.len());
    let is_tall = comptime!(own.piece.is_tall);
    let fragments = comptime!(side / FRAGMENT);
    let pitch = comptime!(side / LANES);
    let unit = UNIT_POS as usize;
    let mut loaded = Array::<Halves>::new(LOADS);
    own.fetch(&mut loaded, &*data, unit / PLANE * len);
    if unit < comptime!(side * pitch) {
        let mut value = Vector::<f32, Const<LANES>>::zeroed();
        #[unroll]
        for lane in 0..LANES {
            value.insert(lane, squares[q + unit * LANES + lane]);
        }
        rounded[unit] = Halves::cast_from(value);
    }
    sync_cube();
    let mut of_q = Sequence::<Matrix<f16>>::new();
    #[unroll]
    for index in 0..comptime!(fragments * fragments) {
        let first =
            comptime!(index / fragments * FRAGMENT * pitch + index % fragments * FRAGMENT / LANES);
        of_q.push(fragment_at::<Const<LANES>>(
            &*rounded,
            first.runtime(),
            pitch,
            MatrixIdent::A,
            false,
        ));
    }
    let layout = comptime!(if is_tall { MatrixLayout::ColMajor } else { MatrixLayout::RowMajor });
    for first in range_stepped(0usize, long, comptime!(PLANES * len)) {
        let start = first + unit / PLANE * len;
        own.stage(stages, &mut loaded, &*data, start);
        #[unroll]
        for index in 0..comptime!(fragments * len / FRAGMENT) {
            let short = comptime!(index % fragments);
            let along = comptime!(index / fragments);
            let sums = zero_sums(1usize);
            #[unroll]
            for term in 0..fragments {
                let b = own.fragment(&*stages, term, along, MatrixIdent::B, true);
                let a = of_q.index(comptime!(short * fragments + term));
                cmma::execute(a, &b, sums.index(0usize), sums.index(0usize));
            }
            let value = sums_of_unit(exchange, sums.index(0usize), layout);
            let y = comptime!(FRAGMENT * if is_tall { along } else { short }) + unit % PLANE / 2;
            let x = comptime!(2 * if is_tall { short } else { along }) + unit % 2;
            let (place, is_inside) = own.find(start, y, x);
            if is_inside {
                data[place] = Halves::cast_from(value);
            }
        }
    }
    sync_storage();
}

/// Where the square in `buffer` begins in shared memory.
#[cube]
fn square_in(buffer: u32, #[comptime] side: usize) -> usize {
    (buffer as usize - MATRIX_BUFFERS) * comptime!(side * side)
}

/// Runs `program` on one matrix of `data` in each cube. `factors` and `words` are the slab's factors
/// and the step's table.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn iterate_in_cubes(
    data: &mut [Halves],
    factors: &[u32],
    words: &[u32],
    stack: &Stack,
    #[comptime] program: Program,
    #[comptime] piece: Piece,
) {
    let side = comptime!(piece.side);
    let mut stages =
        Shared::<[Halves]>::new_aligned_slice(comptime!(PLANES * piece.stage_len()), 128usize);
    let mut rounded =
        Shared::<[Halves]>::new_aligned_slice(comptime!(side * side / LANES), 128usize);
    let mut exchange = Shared::<[Singles]>::new_aligned_slice(comptime!(2 * UNITS), 128usize);
    let mut squares = Shared::<[f32]>::new_slice(comptime!(4 * side * side));
    if CUBE_POS < stack.count {
        let own = Own {
            origin: CUBE_POS * stride(stack.short, stack.long) / LANES,
            pitch: (if comptime!(piece.is_tall) { stack.short } else { stack.long }) / LANES,
            rows: if comptime!(piece.is_tall) { stack.long } else { stack.short },
            piece,
        };
        for index in 0..comptime!(program.instructions().len() as u32) {
            let next = Fetched::at(index, program);
            if next.is(Form::Gram) {
                let out = square_in(next.out(), side);
                gram(
                    squares.as_mut_slice(),
                    stages.as_mut_slice(),
                    exchange.as_mut_slice(),
                    &*data,
                    &own,
                    stack.long,
                    out,
                );
            } else if next.is(Form::Back) {
                let q = square_in(
                    if comptime!(piece.is_tall) { next.right() } else { next.left() },
                    side,
                );
                multiply_back(
                    data,
                    stages.as_mut_slice(),
                    rounded.as_mut_slice(),
                    exchange.as_mut_slice(),
                    squares.as_slice(),
                    &own,
                    stack.long,
                    q,
                );
            } else {
                let weights = stack.owners.weights(
                    factors,
                    words,
                    CUBE_POS,
                    next.is(Form::Polynomial),
                    next.triple() as usize,
                    1.0,
                );
                let left = square_in(next.left(), side);
                let right = square_in(next.right(), side);
                for place in range_stepped(UNIT_POS as usize, comptime!(side * side), UNITS) {
                    let row = place / side;
                    let column = place % side;
                    let mut sum = 0.0f32;
                    #[unroll]
                    for term in 0..side {
                        sum += squares[left + row * side + term]
                            * squares[right + term * side + column];
                    }
                    sum += weights.of_left * squares[left + place]
                        + select(row == column, weights.of_diagonal, 0.0f32);
                    squares[square_in(next.out(), side) + place] = weights.scale * sum;
                }
            }
            sync_cube();
        }
    }
}
