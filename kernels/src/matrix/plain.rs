//! A [product](super) in f32, for any shape and any device.
//!
//! A team stages `DEPTH` terms of its tile's two operands at a time. Each unit keeps a small square of sums in
//! registers, whose rows are vectors.

use cubecl::prelude::*;

use crate::matrix::product::{Place, Product, Turned};
use crate::tile::walk::{Team, member, team_jobs};

const DEPTH: usize = 16;

/// The units along each side of a tile, for a team whose units are a power of four.
fn side(team: Team) -> usize {
    team.units.isqrt()
}

/// The rows and the columns of a tile, with vectors of `lanes`.
pub fn tile_size(team: Team, lanes: usize) -> usize {
    side(team) * lanes
}

/// One of the two matrices that a tile is computed from.
#[derive(CubeType)]
struct Operand {
    origin: usize,
    /// The first of the operand's rows that the tile needs, and the number of its rows.
    first: usize,
    extent: usize,
    #[cube(comptime)]
    is_turned: bool,
}

#[cube]
impl Operand {
    /// Fills `stage` with the terms from `start` on, term by term. Terms past `depth` are 0.
    fn stage(
        &self,
        stage: &mut [f32],
        data: &[f32],
        start: usize,
        depth: usize,
        #[comptime] size: usize,
        #[comptime] team: Team,
    ) {
        for index in range_stepped(member(team), comptime!(size * DEPTH), comptime!(team.units)) {
            // Neighbouring units read neighbouring elements.
            let own = if comptime!(self.is_turned) { index % size } else { index / DEPTH };
            let term = if comptime!(self.is_turned) { index / size } else { index % DEPTH };
            let (row, along) =
                (min(self.first + own, self.extent - 1), min(start + term, depth - 1));
            let place = if comptime!(self.is_turned) {
                along * self.extent + row
            } else {
                row * depth + along
            };
            stage[term * pitch(size) + own] =
                select(start + term < depth, data[self.origin + place], 0.0f32);
        }
    }
}

/// The distance between the terms of a stage. The padding spreads a column over the banks.
#[cube]
fn pitch(#[comptime] size: usize) -> usize {
    comptime!(size + 4).runtime()
}

#[cube]
fn barrier(#[comptime] team: Team) {
    if comptime!(!team.solo()) {
        sync_cube();
    }
}

#[cube]
fn multiply_tile<N: Size>(
    out: &mut [f32],
    left: &[f32],
    right: &[f32],
    left_stage: &mut [f32],
    right_stage: &mut [f32],
    product: &Product,
    place: &Place,
    #[comptime] turned: Turned,
    #[comptime] team: Team,
) {
    let lanes = N::value();
    let (units, size) = (comptime!(side(team)), comptime!(tile_size(team, lanes)));
    let (y, x) = (member(team) / units * lanes, member(team) % units * lanes);
    let a = Operand {
        origin: place.left,
        first: place.row,
        extent: product.rows,
        is_turned: comptime!(turned.left),
    };
    let b = Operand {
        origin: place.right,
        first: place.column,
        extent: product.columns,
        is_turned: comptime!(turned.right),
    };
    let mut sums = Array::<Vector<f32, N>>::new(lanes);
    #[unroll]
    for row in 0..lanes {
        sums[row] = Vector::zeroed();
    }
    for start in range_stepped(0usize, product.depth, DEPTH) {
        a.stage(left_stage, left, start, product.depth, size, team);
        b.stage(right_stage, right, start, product.depth, size, team);
        barrier(team);
        for term in 0..DEPTH {
            let mut across = Vector::<f32, N>::zeroed();
            #[unroll]
            for lane in 0..lanes {
                across.insert(lane, right_stage[term * pitch(size) + x + lane]);
            }
            #[unroll]
            for row in 0..lanes {
                sums[row] =
                    fma(Vector::new(left_stage[term * pitch(size) + y + row]), across, sums[row]);
            }
        }
        barrier(team);
    }

    // In a copy, the sums can be indexed at run time without leaving their registers in the loop above.
    let mut results = Array::<f32>::new(comptime!(lanes * lanes));
    #[unroll]
    for index in 0..comptime!(lanes * lanes) {
        results[index] = sums[comptime!(index / lanes)].extract(comptime!(index % lanes));
    }
    for index in 0..comptime!(lanes * lanes) {
        let (row, column) = (place.row + y + index / lanes, place.column + x + index % lanes);
        let is_mirrored = product.symmetric != 0;
        if row < product.rows && column < product.columns && !(is_mirrored && column > row) {
            let (own, mut value) = (row * product.columns + column, place.alpha * results[index]);
            if product.triple != 0 {
                value += place.beta * left[place.left + own]
                    + select(row == column, place.gamma, 0.0f32);
            }
            out[place.out + own] = value;
            if is_mirrored {
                out[place.out + column * product.columns + row] = value;
            }
        }
    }
}

/// Computes each tile of `product`. `factors` and `words` are the slab's factors and the step's table.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn multiply_plainly<N: Size>(
    out: &mut [f32],
    left: &[f32],
    right: &[f32],
    factors: &[u32],
    words: &[u32],
    product: &Product,
    #[comptime] turned: Turned,
    #[comptime] team: Team,
) {
    let lanes = N::value();
    let size = comptime!(tile_size(team, lanes));
    let len = comptime!(DEPTH * (size + 4));
    let (first, end) = team_jobs(product.jobs, team);
    for job in first..end {
        let place = product.place(job, factors, words, size);
        if comptime!(team.solo()) {
            let (mut a, mut b) = (Array::<f32>::new(len), Array::<f32>::new(len));
            multiply_tile::<N>(
                out,
                left,
                right,
                a.as_mut_slice(),
                b.as_mut_slice(),
                product,
                &place,
                turned,
                team,
            );
        } else {
            let (mut a, mut b) = (Shared::<[f32]>::new_slice(len), Shared::<[f32]>::new_slice(len));
            multiply_tile::<N>(
                out,
                left,
                right,
                a.as_mut_slice(),
                b.as_mut_slice(),
                product,
                &place,
                turned,
                team,
            );
        }
    }
}
