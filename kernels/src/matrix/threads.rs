//! A [product](super) in f32, on the threads of a CPU.
//!
//! A thread takes one tile at a time, and copies `SIZE` terms of each operand to memory of its own,
//! which stays in its core's cache. A *patch* of four rows keeps its sums in vector registers while
//! it goes through those terms.

use cubecl::ir::types::ArrayType;
use cubecl::prelude::*;

use crate::matrix::product::{Place, Product, TERMS_IN_A_SUM, Turned};
use crate::tile::walk::{Team, team_jobs};

/// The rows and the columns of a tile, and the terms of a copy.
pub const SIZE: usize = 128;
pub const LANES: usize = 16;
const PATCH_ROWS: usize = 4;

/// The vectors in a row of a tile.
const ROW: usize = SIZE / LANES;
/// The distance between two rows of a copy. A power of two would crowd a column into few sets of
/// the cache.
const PITCH: usize = SIZE + LANES;

type Singles = Vector<f32, Const<LANES>>;

/// An array that holds anything at first. [`Array::new`] zeroes its array with one store, which LLVM
/// takes many minutes to compile if the array is large.
#[cube]
#[allow(unused_variables, reason = "only the expansion reads it")]
fn unwritten<E: CubePrimitive>(#[comptime] len: usize) -> Array<E> {
    intrinsic!(|scope| {
        let array = scope
            .create_local_mut(ArrayType::get(scope.ctx(), E::__expand_as_type(scope), len), None);
        cubecl::frontend::from_raw_parts::<E>(scope, array, 0usize.into(), len.into()).expand.into()
    })
}

/// Some rows and columns of a matrix, as it is stored.
#[derive(CubeType)]
struct Window {
    origin: usize,
    pitch: usize,
    rows: usize,
    columns: usize,
}

/// `terms` terms from `start` on, of the rows of an operand that a tile needs.
#[cube]
fn window(
    origin: usize,
    first: usize,
    extent: usize,
    depth: usize,
    start: usize,
    terms: usize,
    #[comptime] is_turned: bool,
) -> Window {
    let own = min(extent - first, SIZE);
    if comptime!(is_turned) {
        Window { origin: origin + start * extent + first, pitch: extent, rows: terms, columns: own }
    } else {
        Window { origin: origin + first * depth + start, pitch: depth, rows: own, columns: terms }
    }
}

/// The `LANES` elements from `first` on, which need no alignment. LLVM makes one load of them.
#[cube]
fn load_run(data: &[f32], first: usize) -> Singles {
    let mut vector = Singles::zeroed();
    #[unroll]
    for lane in 0..LANES {
        vector.insert(lane, data[first + lane]);
    }
    vector
}

#[cube]
fn store_run(data: &mut [f32], first: usize, vector: Singles) {
    #[unroll]
    for lane in 0..LANES {
        data[first + lane] = vector.extract(lane);
    }
}

/// Copies `window` to the corner of `copy`.
#[cube]
fn copy_window(copy: &mut [f32], data: &[f32], window: &Window) {
    let whole = window.columns / LANES * LANES;
    for row in 0..window.rows {
        let from = window.origin + row * window.pitch;
        for column in range_stepped(0usize, whole, LANES) {
            store_run(copy, row * PITCH + column, load_run(data, from + column));
        }
        for column in whole..window.columns {
            copy[row * PITCH + column] = data[from + column];
        }
    }
}

/// Copies the transpose of `window` to the corner of `copy`. Past its end the last row repeats.
#[cube]
fn copy_transposed(copy: &mut [f32], data: &[f32], window: &Window) {
    for top in range_stepped(0usize, window.rows, PATCH_ROWS) {
        let mut starts = Sequence::<usize>::new();
        #[unroll]
        for row in 0..PATCH_ROWS {
            starts.push(window.origin + min(top + row, window.rows - 1) * window.pitch);
        }
        for column in 0..window.columns {
            #[unroll]
            for row in 0..PATCH_ROWS {
                copy[column * PITCH + top + row] = data[starts[row] + column];
            }
        }
    }
}

/// Adds `terms` terms to the patch whose first sum is in row `top` and vector number `vector`.
/// `right` is turned, so a term's columns are side by side.
#[cube]
fn multiply_patch(
    sums: &mut Array<Singles>,
    left: &[f32],
    right: &[f32],
    top: usize,
    vector: usize,
    terms: usize,
    #[comptime] left_is_turned: bool,
    #[comptime] vectors: usize,
) {
    let mut patch = Array::<Singles>::new(comptime!(PATCH_ROWS * vectors));
    #[unroll]
    for index in 0..comptime!(PATCH_ROWS * vectors) {
        patch[index] = Singles::zeroed();
    }
    for term in 0..terms {
        let mut columns = Sequence::<Singles>::new();
        #[unroll]
        for across in 0..vectors {
            columns.push(load_run(right, term * PITCH + (vector + across) * LANES));
        }
        #[unroll]
        for row in 0..PATCH_ROWS {
            let place = if comptime!(left_is_turned) {
                term * PITCH + top + row
            } else {
                (top + row) * PITCH + term
            };
            let factor = Singles::new(left[place]);
            #[unroll]
            for across in 0..vectors {
                let index = comptime!(row * vectors + across);
                patch[index] = fma(factor, columns[across], patch[index]);
            }
        }
    }
    #[unroll]
    for index in 0..comptime!(PATCH_ROWS * vectors) {
        let row = top + comptime!(index / vectors);
        sums[row * ROW + vector + comptime!(index % vectors)] += patch[index];
    }
}

/// Writes the tile, whose sums are `results`, to `out`.
#[cube]
fn store_tile(
    out: &mut [f32],
    left: &[f32],
    results: &mut [f32],
    product: &Product,
    place: &Place,
) {
    let rows = min(product.rows - place.row, SIZE);
    let columns = min(product.columns - place.column, SIZE);
    let of_left = place.weights.scale * place.weights.of_left;
    let corner = place.row * product.columns + place.column;
    let is_diagonal = product.symmetric != 0 && place.row == place.column;
    for row in 0..rows {
        let own = corner + row * product.columns;
        let end = select(is_diagonal, row + 1, columns);
        if product.polynomial != 0 {
            for column in 0..end {
                results[row * PITCH + column] += of_left * left[place.left + own + column];
            }
            if is_diagonal {
                results[row * PITCH + row] += place.weights.scale * place.weights.of_diagonal;
            }
        }
        for column in 0..end {
            out[place.out + own + column] = results[row * PITCH + column];
        }
    }
    if product.symmetric != 0 {
        for column in 0..columns {
            let image = place.out + (place.column + column) * product.columns + place.row;
            for row in select(is_diagonal, column + 1, 0)..rows {
                out[image + row] = results[row * PITCH + column];
            }
        }
    }
}

/// Computes each tile of `product`. `factors` and `words` are the slab's factors and the step's table.
/// A patch is `vectors` vectors wide.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn multiply_on_threads(
    out: &mut [f32],
    left: &[f32],
    right: &[f32],
    factors: &[u32],
    words: &[u32],
    product: &Product,
    #[comptime] turned: Turned,
    #[comptime] vectors: usize,
    #[comptime] team: Team,
) {
    let (first_job, end_job) = team_jobs(product.jobs, team);
    let mut left_copy = unwritten::<f32>(comptime!(SIZE * PITCH));
    let mut right_copy = unwritten::<f32>(comptime!(SIZE * PITCH));
    let mut results = unwritten::<f32>(comptime!(SIZE * PITCH));
    let mut sums = unwritten::<Singles>(comptime!(SIZE * ROW));
    if first_job < end_job {
        // A patch at an edge reads past what was copied. Its sums from there are not stored.
        for index in 0..comptime!(SIZE * PITCH) {
            left_copy[index] = 0.0;
            right_copy[index] = 0.0;
        }
    }
    for job in first_job..end_job {
        let place = product.place(job, factors, words, SIZE);
        let rows = min(product.rows - place.row, SIZE);
        let columns = min(product.columns - place.column, SIZE);
        let is_diagonal = product.symmetric != 0 && place.row == place.column;
        for first_term in range_stepped(0usize, product.depth, TERMS_IN_A_SUM) {
            for index in 0..rows.div_ceil(PATCH_ROWS) * PATCH_ROWS * ROW {
                sums[index] = Singles::zeroed();
            }
            let end_term = min(first_term + TERMS_IN_A_SUM, product.depth);
            for start in range_stepped(first_term, end_term, SIZE) {
                let terms = min(end_term - start, SIZE);
                let depth = product.depth;
                let a = window(
                    place.left,
                    place.row,
                    product.rows,
                    depth,
                    start,
                    terms,
                    comptime!(turned.left),
                );
                let b = window(
                    place.right,
                    place.column,
                    product.columns,
                    depth,
                    start,
                    terms,
                    comptime!(turned.right),
                );
                copy_window(left_copy.as_mut_slice(), left, &a);
                if comptime!(turned.right) {
                    copy_window(right_copy.as_mut_slice(), right, &b);
                } else {
                    copy_transposed(right_copy.as_mut_slice(), right, &b);
                }
                for vector in range_stepped(0usize, columns.div_ceil(LANES), vectors) {
                    for top in
                        range_stepped(select(is_diagonal, vector * LANES, 0), rows, PATCH_ROWS)
                    {
                        multiply_patch(
                            &mut sums,
                            left_copy.as_slice(),
                            right_copy.as_slice(),
                            top,
                            vector,
                            terms,
                            comptime!(turned.left),
                            vectors,
                        );
                    }
                }
            }
            for index in 0..rows * ROW {
                let first = index / ROW * PITCH + index % ROW * LANES;
                let mut result = Singles::new(place.weights.scale) * sums[index];
                if first_term != 0 {
                    result += load_run(results.as_slice(), first);
                }
                store_run(results.as_mut_slice(), first, result);
            }
        }
        store_tile(out, left, results.as_mut_slice(), product, &place);
    }
}
