//! A [product](super) in f16, with the matrix instructions of any GPU.
//!
//! A cube computes a square tile, and each of its planes some [fragments](super::fragments). The
//! operands pass through registers into two stages of shared memory: while the planes multiply one
//! stage, the loads for the other are in flight.

pub mod operand;
pub mod tile;
pub mod tiling;

use cubecl::cmma::MatrixLayout;
use cubecl::prelude::*;
use half::f16;
use operand::Operand;
use tile::Tile;
use tiling::Tiling;

use crate::matrix::fragments::{Halves, Singles, Sums, set_sums, sums_of_unit};
use crate::matrix::product::{Product, TERMS_IN_A_SUM, Turned};

/// Starts to load this unit's vectors for `step`.
#[cube]
fn fetch<N: Size>(
    loaded: &mut Array<Vector<f16, N>>,
    operand: &Operand,
    data: &[Vector<f16, N>],
    step: usize,
    #[comptime] tiling: Tiling,
) {
    #[unroll]
    for load in 0..comptime!(tiling.loads()) {
        loaded[load] = data[operand.source(step, load)];
    }
}

/// Writes what was fetched for `step` to its stage. With `ends`, the terms past the last become 0.
#[cube]
fn stage<N: Size>(
    stages: &mut [Vector<f16, N>],
    operand: &Operand,
    loaded: &Array<Vector<f16, N>>,
    step: usize,
    #[comptime] ends: bool,
    #[comptime] tiling: Tiling,
) {
    #[unroll]
    for load in 0..comptime!(tiling.loads()) {
        let mut value = loaded[load];
        if comptime!(ends) {
            value = select(operand.has(step, load), value, Vector::zeroed());
        }
        stages[operand.destination(step % 2, load)] = value;
    }
}

/// Computes one tile of `product` in each cube. `factors` and `words` are the slab's factors and the step's table.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn multiply_on_cores<N: Size>(
    out: &mut [Halves],
    left: &[Vector<f16, N>],
    right: &[Vector<f16, N>],
    factors: &[u32],
    words: &[u32],
    product: &Product,
    #[comptime] turned: Turned,
    #[comptime] tiling: Tiling,
) {
    let left_len = comptime!(2 * tiling.stage_len(turned.left));
    let right_len = comptime!(2 * tiling.stage_len(turned.right));
    let mut left_stages = Shared::<[Vector<f16, N>]>::new_aligned_slice(left_len, 128usize);
    let mut right_stages = Shared::<[Vector<f16, N>]>::new_aligned_slice(right_len, 128usize);
    let mut exchange =
        Shared::<[Singles]>::new_aligned_slice(comptime!(2 * tiling.units()), 128usize);
    if CUBE_POS < product.jobs {
        let tile = Tile::new(product, factors, words, turned, tiling);
        let mut sums = tile.begin::<N>(exchange.as_mut_slice(), left, product);
        let kept = comptime!(if tiling.is_long { tiling.high() * tiling.wide() } else { 0 });
        let mut earlier_sums = Array::<Sums>::new(comptime!(kept.max(1)));
        #[unroll]
        for index in 0..kept {
            earlier_sums[index] = Sums::zeroed();
        }

        let mut of_left = Array::<Vector<f16, N>>::new(comptime!(tiling.loads()));
        let mut of_right = Array::<Vector<f16, N>>::new(comptime!(tiling.loads()));
        fetch::<N>(&mut of_left, &tile.left, left, 0, tiling);
        fetch::<N>(&mut of_right, &tile.right, right, 0, tiling);
        for step in 0..product.depth.div_ceil(comptime!(tiling.depth)) {
            // Zeros in one operand are enough to drop a term.
            if (step + 1) * comptime!(tiling.depth) <= product.depth {
                stage::<N>(left_stages.as_mut_slice(), &tile.left, &of_left, step, false, tiling);
            } else {
                stage::<N>(left_stages.as_mut_slice(), &tile.left, &of_left, step, true, tiling);
            }
            stage::<N>(right_stages.as_mut_slice(), &tile.right, &of_right, step, false, tiling);
            // After the barrier, a compiler would move these loads down to their first use.
            fetch::<N>(&mut of_left, &tile.left, left, step + 1, tiling);
            fetch::<N>(&mut of_right, &tile.right, right, step + 1, tiling);
            sync_cube();
            tile.multiply::<N>(&sums, left_stages.as_slice(), right_stages.as_slice(), step % 2);
            #[unroll]
            for index in 0..kept {
                if (step + 1) % comptime!(TERMS_IN_A_SUM / tiling.depth) == 0 {
                    earlier_sums[index] += sums_of_unit(
                        exchange.as_mut_slice(),
                        sums.index(index),
                        MatrixLayout::RowMajor,
                    );
                    cmma::fill(sums.index_mut(index), 0.0f32);
                }
            }
        }
        #[unroll]
        for index in 0..kept {
            let latest =
                sums_of_unit(exchange.as_mut_slice(), sums.index(index), MatrixLayout::RowMajor);
            set_sums(exchange.as_mut_slice(), sums.index_mut(index), earlier_sums[index] + latest);
        }
        tile.store(out, exchange.as_mut_slice(), &sums, product);
    }
}
