//! A whole [program](crate::matrix::program) in one launch, with the matrix instructions and the copy engine
//! of NVIDIA's Hopper.
//!
//! A *job* is one tile of one product of one matrix. Each processor has one cube, which takes the
//! next job until none is left. A job waits only for the previous product of its own matrix, so no
//! processor idles at the end of a product. Within a cube, three roles work side by side:
//!
//! - the *loader* takes jobs, and has their operands copied to a ring of stages in shared memory;
//! - two *multipliers* each keep 64 rows of the tile's sums in registers;
//! - two *storers* write the finished rows and their mirror image, while the next tile is summed.
//!
//! A tile's terms are summed in one fixed order, so the bits do not depend on which cube takes it.

mod layout;
mod loader;
mod multipliers;
mod storers;

use cubecl::prelude::*;
use layout::{Cube, MAP_BYTES, Signals};
pub use layout::{SHARED_BYTES, UNITS, tiles_of_largest_product};

use crate::matrix::nvidia::ptx;
use crate::matrix::product::{Stack, stride};
use crate::matrix::program::{BUFFERS, MATRIX_BUFFERS, Program, signal_words};
use crate::tile::slots::Slots;

/// The units of [`prepare_signals()`]: one plane.
pub const PREPARING_UNITS: usize = 32;

/// Writes the copy engine's map of each of `buffers` to `signals`, and zeroes its counters.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn prepare_signals(
    buffers: &mut Slots<u32>,
    signals: &mut [u32],
    stack: &Stack,
    #[comptime] is_tall: bool,
) {
    let words = comptime!(MAP_BYTES as usize / 4);
    let mut maps = Shared::<[u32]>::new_aligned_slice(comptime!(BUFFERS * words), 128usize);
    if stack.count != 0 {
        for index in range_stepped(UNIT_POS as usize, signal_words(stack.count), PREPARING_UNITS) {
            signals[index] = 0;
        }
        #[unroll]
        for buffer in 0..BUFFERS {
            maps[comptime!(buffer * words) + UNIT_POS as usize] = 0;
        }
        sync_cube();
        let own = Signals::at(ptx::global_address::<u32>(&signals[0], true));
        let first_map = ptx::shared_address::<u32>(&maps[0]);
        #[unroll]
        for buffer in 0..BUFFERS {
            let other_side =
                if comptime!(buffer < MATRIX_BUFFERS) { stack.long } else { stack.short };
            let rows = if comptime!(is_tall) { other_side } else { stack.short };
            let columns = if comptime!(is_tall) { stack.short } else { other_side };
            let map = first_map + comptime!(buffer as u32 * MAP_BYTES);
            let address = ptx::global_address::<u32>(&buffers.index(buffer)[0], true);
            if UNIT_POS == 0 {
                ptx::describe_stack(
                    map,
                    address,
                    columns as u32,
                    rows as u32,
                    stack.count as u32,
                    2 * columns as u64,
                    2 * stride(rows, columns) as u64,
                );
            }
            sync_plane();
            ptx::publish_map(own.map(comptime!(buffer as u32).runtime()), map);
        }
    }
}

/// Runs `program` on the `stack` in `buffers`, after [`prepare_signals()`]. `factors` and `words`
/// are the slab's factors and the step's table.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn iterate_on_hopper(
    buffers: &mut Slots<u32>,
    signals: &mut [u32],
    factors: &[u32],
    words: &[u32],
    stack: &Stack,
    #[comptime] program: Program,
) {
    // All roles share one allocation, since CubeCL cannot see when raw addresses are in use.
    let mut shared = Shared::<[u32]>::new_aligned_slice(comptime!(SHARED_BYTES / 4), 1024usize);
    if stack.count != 0 {
        // The maps hold these addresses already. Taking them tells CubeCL which buffers are written.
        #[unroll]
        for buffer in 0..BUFFERS {
            ptx::global_address::<u32>(&buffers.index(buffer)[0], true);
        }
        let cube = Cube {
            base: ptx::shared_address::<u32>(&shared[0]),
            signals: Signals::at(ptx::global_address::<u32>(&signals[0], true)),
            short: stack.short as u32,
            long: stack.long as u32,
            program,
        };
        if UNIT_POS == 0 {
            cube.make_barriers();
        }
        sync_cube();
        // The broadcast tells the assembler that a plane never diverges here.
        let plane = plane_broadcast(UNIT_POS / 32, 0u32);
        if plane < layout::LOADER {
            multipliers::run(shared.as_mut_slice(), &cube, plane / 4);
        } else if plane > layout::LOADER {
            storers::run(shared.as_slice(), &cube, plane - layout::LOADER - 1);
        } else if UNIT_POS % 32 == 0 {
            loader::run(shared.as_mut_slice(), &cube, factors, words, stack);
        }
    }
}
