//! The [portable product](crate::matrix::cores), with the asynchronous copies that NVIDIA's cards have
//! from Ampere on. The operands reach shared memory with no stay in registers, several steps ahead.

use cubecl::prelude::*;

use crate::matrix::cores::operand::Operand;
use crate::matrix::cores::tile::Tile;
use crate::matrix::cores::tiling::Tiling;
use crate::matrix::fragments::{Halves, LANES, Singles};
use crate::matrix::nvidia::ptx;
use crate::matrix::product::{Product, Turned};

/// The addresses of an operand's stages and of its buffer.
#[derive(CubeType)]
struct Route {
    to: u32,
    from: u64,
}

#[cube]
impl Route {
    fn new(stages: &[Halves], data: &[Halves]) -> Route {
        Route {
            to: ptx::shared_address::<Halves>(&stages[0]),
            from: ptx::global_address::<Halves>(&data[0], false),
        }
    }

    /// Starts to copy this unit's vectors for `step` to `stage`. The terms past the last become 0.
    fn copy(&self, operand: &Operand, step: usize, stage: usize, #[comptime] tiling: Tiling) {
        #[unroll]
        for load in 0..comptime!(tiling.loads()) {
            let to = self.to + 16 * operand.destination(stage, load) as u32;
            let from = self.from + 16 * operand.source(step, load) as u64;
            ptx::copy_16(to, from, select(operand.has(step, load), 16u32, 0u32));
        }
    }
}

/// Computes one tile of `product` in each cube. `factors` and `words` are the slab's factors and the step's table.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn multiply_with_copies(
    out: &mut [Halves],
    left: &[Halves],
    right: &[Halves],
    factors: &[u32],
    words: &[u32],
    product: &Product,
    #[comptime] turned: Turned,
    #[comptime] tiling: Tiling,
) {
    let stages = comptime!(tiling.stages);
    let left_stages = Shared::<[Halves]>::new_aligned_slice(
        comptime!(stages * tiling.stage_len(turned.left)),
        128usize,
    );
    let right_stages = Shared::<[Halves]>::new_aligned_slice(
        comptime!(stages * tiling.stage_len(turned.right)),
        128usize,
    );
    let mut exchange =
        Shared::<[Singles]>::new_aligned_slice(comptime!(2 * tiling.units()), 128usize);
    if CUBE_POS < product.jobs {
        let tile = Tile::new(product, factors, words, turned, tiling);
        let of_left = Route::new(left_stages.as_slice(), left);
        let of_right = Route::new(right_stages.as_slice(), right);
        for step in 0..comptime!(stages - 1) {
            of_left.copy(&tile.left, step, step, tiling);
            of_right.copy(&tile.right, step, step, tiling);
            ptx::end_group();
        }
        let sums = tile.begin::<Const<LANES>>(exchange.as_mut_slice(), left, product);
        for step in 0..product.depth.div_ceil(comptime!(tiling.depth)) {
            ptx::wait_for_groups(comptime!(stages - 2));
            // Now this step's stage is full, and every plane is done with the previous step's.
            sync_cube();
            tile.multiply::<Const<LANES>>(
                &sums,
                left_stages.as_slice(),
                right_stages.as_slice(),
                step % stages,
            );
            // Here the assembler can place the copies among the last matrix instructions.
            let ahead = step + comptime!(stages - 1);
            of_left.copy(&tile.left, ahead, ahead % stages, tiling);
            of_right.copy(&tile.right, ahead, ahead % stages, tiling);
            ptx::end_group();
        }
        ptx::wait_for_groups(0usize);
        tile.store(out, exchange.as_mut_slice(), &sums, product);
    }
}
