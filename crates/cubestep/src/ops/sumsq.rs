//! Sums of squares, norms, and the clip factor that follows from a norm.

use cubestep_kernels::squares::{DOWN, LARGE, MIDDLE, SMALL, UP};
use cubestep_kernels::sumsq::{self as kernels, BlocksLaunch, Output};

use crate::error::{Checked, Result, named};
use crate::launch::{self, Launch};
use crate::limits::{Grid, Work, address_for};
use crate::plan::Chunks;
use crate::{Buffer, DType, check};

/// The most blocks that a sum of squares can be cut into.
pub const MAX_BLOCKS: usize = 1 << 20;

/// Writes the sum of squares of each block of `x`: as many blocks as `out` has elements.
///
/// With one element, `out` gets the total. Otherwise each block is a run of
/// `x.len().div_ceil(out.len())` elements, and the last ones are shorter or empty. To let many tensors
/// share one buffer, pass a [slice](Buffer::slice) of it.
///
/// `x` holds f32, f16 or bf16, and `out` f32. The order of the additions is fixed, so a device gives
/// the same bits on every run.
pub fn sumsq(x: &Buffer, out: &Buffer) -> Result<()> {
    named("sumsq", || {
        check_blocks(out.len())?;
        block_sums(x, x.len().div_ceil(out.len()), out, Output::Total)
    })
}

/// Writes the Euclidean norm of `x` to the one element of `out`.
///
/// It is within 2e-6 at any length, even where the squares overflow or underflow f32. The norm of
/// many tensors is the norm of a buffer that holds their norms.
pub fn norm(x: &Buffer, out: &Buffer) -> Result<()> {
    named("norm", || {
        check::scalar("out", out, x.device())?;
        block_sums(x, x.len(), out, Output::Norm)
    })
}

/// Writes `min(1, max_norm / (norm + 1e-6))` to the one element of `out`.
///
/// Give it to [`Step::grad_scale_from`](crate::Step::grad_scale_from) to clip with no wait for the host.
pub fn clip_factor(norm: &Buffer, max_norm: f64, out: &Buffer) -> Result<()> {
    named("clip_factor", || {
        let max_norm = check::limit("max_norm", max_norm)? as f32;
        check::scalar("norm", norm, norm.device())?;
        check::scalar("out", out, norm.device())?;
        check::disjoint(&[("out", out)], &[("norm", norm)])?;
        let grid =
            Grid { cubes: [1; 3], units: 1, address: address_for(norm.offset().max(out.offset())) };
        // SAFETY: the kernel reads the one element of `norm`, and writes the one of `out`.
        let launch = unsafe {
            Launch::new(grid, [Some(out), Some(norm)], (), |mut call| {
                let count = call.jobs(1);
                cubestep_kernels::clip::clip::launch_unchecked(
                    call.client,
                    call.cubes,
                    call.units,
                    call.address,
                    call.args.buffer(),
                    call.args.buffer(),
                    out.offset(),
                    norm.offset(),
                    max_norm,
                    count,
                );
            })
        };
        launch::run(norm.device(), &[launch])
    })
}

pub(crate) fn check_blocks(blocks: usize) -> Checked {
    check::setting("the number of blocks", blocks as f64, blocks > 0, "at least 1")?;
    check::at_most("the number of blocks", blocks as u64, MAX_BLOCKS as u64)
}

fn blocks_in(out: &Buffer, output: Output) -> usize {
    if output == Output::Lanes { out.len() / 4 } else { out.len() }
}

/// Fills `out` with a result for each run of `block_len` elements of `x`.
pub(crate) fn block_sums(x: &Buffer, block_len: usize, out: &Buffer, output: Output) -> Checked {
    let device = x.device();
    check::floats("x", x, device)?;
    check::operand("out", out, device, DType::F32)?;
    check::disjoint(&[("out", out)], &[("x", x)])?;

    let limits = &device.limits().of_launch(x.dtype().size() < 4);
    let blocks = blocks_in(out, output);
    let chunks = Chunks::new(blocks, block_len, limits);
    let count = blocks * chunks.in_block;
    let team = limits.team(Work::Measure);
    let grid = limits.grid(team, count, x.len(), address_for(x.end()));

    device.with_scratch(4 * count, |partials| {
        // SAFETY: the kernel cuts every block off at the end of `x`, and writes `count` partial sums.
        let measure = unsafe {
            Launch::new(grid, [Some(partials), Some(x)], x.dtype(), |mut call| {
                let count = call.jobs(count);
                kernels::measure_one::launch_unchecked(
                    call.client,
                    call.cubes,
                    call.units,
                    call.address,
                    limits.lanes,
                    call.args.buffer(),
                    call.args.words(1),
                    BlocksLaunch::new(
                        x.offset(),
                        x.len(),
                        block_len,
                        chunks.in_block,
                        chunks.tiles_each,
                    ),
                    count,
                    x.dtype().format(),
                    team,
                );
            })
        };
        launch::run(device, &[measure, finish(partials, out, output)])
    })
}

/// The launch that fills `out`, with each block's result from an equal share of `partials`.
pub(crate) fn finish<'a>(partials: &'a Buffer, out: &'a Buffer, output: Output) -> Launch<'a> {
    assert!(partials.offset() == 0 && !out.overlaps(partials));
    let limits = out.device().limits();
    let blocks = blocks_in(out, output);
    let in_block = partials.len() / 4 / blocks;
    let team = limits.team(if blocks == 1 { Work::Reduce } else { Work::Measure });
    let grid = limits.grid(team, blocks, partials.len(), address_for(out.end()));
    // SAFETY: the blocks' shares lie within `partials`, and their results fill `out`.
    unsafe {
        Launch::new(grid, [Some(out), Some(partials)], (output, team), move |mut call| {
            let blocks = call.jobs(blocks);
            kernels::finish::launch_unchecked(
                call.client,
                call.cubes,
                call.units,
                call.address,
                call.args.buffer(),
                call.args.buffer(),
                out.offset(),
                in_block,
                blocks,
                output,
                team,
            );
        })
    }
}

/// The sum of squares that a run of partial sums stands for, which f64 holds without scaling.
pub(crate) fn sum_of_lanes(partials: &[f32]) -> f64 {
    partials.chunks_exact(4).fold(0.0, |sum, lanes| {
        let scaled = |lane: usize, unit: f32| f64::from(lanes[lane]) * f64::from(unit).powi(2);
        sum + scaled(LARGE, UP) + scaled(MIDDLE, 1.0) + scaled(SMALL, DOWN)
    })
}
