//! Sums of squares, norms, and the clip factor that follows from a norm.

use cubestep_kernels::ops::clip::clip;
use cubestep_kernels::ops::sumsq::{self as kernels, RunsLaunch, Sum};
use cubestep_kernels::reduce::squares::{DOWN, LARGE, MIDDLE, SMALL, UP};

use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, Result, named};
use crate::plan::limits::{Work, address_for};
use crate::plan::span::Chunks;
use crate::runtime::launch::{self, Binding, Launch, call_kernel};
use crate::runtime::{Buffer, check_disjoint, operand};

/// The most blocks that a sum of squares can be cut into.
const MAX_BLOCKS: usize = 1 << 20;

/// Writes the sum of squares of each block of `x`: as many blocks as `out` has elements.
///
/// With one element, `out` gets the total. Otherwise each block is a run of `x.len().div_ceil(out.len())` elements,
/// and the last blocks are shorter or empty. To let many tensors share one buffer, pass a [slice](Buffer::slice) of
/// it.
///
/// `x` holds f32, f16 or bf16, and `out` f32. The order of the additions is fixed, so a device gives
/// the same bits on every run.
pub fn sumsq(x: &Buffer, out: &Buffer) -> Result<()> {
    named("sumsq", || {
        check_blocks(out.len())?;
        block_sums(x, x.len().div_ceil(out.len()), out, Sum::Total)
    })
}

/// Writes the Euclidean norm of `x` to the one element of `out`.
///
/// The relative error is within 2e-6 at any length, even where the squares overflow or underflow f32. The norm of
/// many tensors is the norm of a buffer that holds their norms.
pub fn norm(x: &Buffer, out: &Buffer) -> Result<()> {
    named("norm", || {
        operand::scalar("out", out, x.device())?;
        block_sums(x, x.len(), out, Sum::Norm)
    })
}

/// Writes `min(1, max_norm / (norm + 1e-6))` to the one element of `out`.
///
/// Give `out` to [`Step::grad_scale_from`](crate::Step::grad_scale_from) to clip with no wait for the host.
pub fn clip_factor(norm: &Buffer, max_norm: f64, out: &Buffer) -> Result<()> {
    named("clip_factor", || {
        let max_norm = check::limit("max_norm", max_norm)? as f32;
        operand::scalar("norm", norm, norm.device())?;
        operand::scalar("out", out, norm.device())?;
        check_disjoint(&[("out", out)], &[("norm", norm)])?;
        let limits = norm.device().limits();
        let address = address_for(norm.offset().max(out.offset()));
        let shape = limits.shape(limits.vectors(false), Work::Scalar, 1, 1, address);
        let bindings = [Binding::writes([out]), Binding::reads([norm])];
        // SAFETY: the kernel reads the one element of `norm`, and writes the one of `out`.
        let launch = unsafe {
            Launch::new(shape, bindings, (), |call, [factor, given], ()| {
                let count = call.jobs(1);
                call_kernel!(
                    call,
                    clip::launch_unchecked,
                    factor.slice(),
                    given.slice(),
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

fn blocks_in(out: &Buffer, kind: Sum) -> usize {
    if kind == Sum::Lanes { out.len() / 4 } else { out.len() }
}

/// Fills `out` with a result for each run of `block_len` elements of `x`.
pub(crate) fn block_sums(x: &Buffer, block_len: usize, out: &Buffer, kind: Sum) -> Checked {
    let device = x.device();
    operand::floats("x", x, device)?;
    operand::typed("out", out, device, DType::F32)?;
    check_disjoint(&[("out", out)], &[("x", x)])?;

    let limits = device.limits();
    let blocks = blocks_in(out, kind);
    let vectors = limits.vectors(x.dtype().size() < 4);
    let chunks = Chunks::new(blocks, block_len, vectors);
    let count = blocks * chunks.in_run;
    let shape = limits.shape(vectors, Work::Measure, count, x.len(), address_for(x.end()));

    device.with_scratch(4 * count, |partials| {
        let bindings = [Binding::updates([partials]), Binding::reads([x])];
        // SAFETY: the kernel cuts every block off at the end of `x`, and writes `count` partial sums.
        let measure = unsafe {
            Launch::new(shape, bindings, x.dtype().format(), |call, [partials, input], format| {
                let count = call.jobs(count);
                call_kernel!(
                    call,
                    kernels::measure_one::launch_unchecked,
                    call.lanes,
                    partials.slice(),
                    input.words(),
                    RunsLaunch::new(
                        x.offset(),
                        x.len(),
                        block_len,
                        chunks.in_run,
                        chunks.tiles_each,
                    ),
                    count,
                    format,
                    call.team,
                );
            })
        };
        launch::run(device, &[measure, finish(partials, out, kind)])
    })
}

/// The launch that fills `out`, with each block's result from an equal share of `partials`.
pub(crate) fn finish<'a>(partials: &'a Buffer, out: &'a Buffer, kind: Sum) -> Launch<'a> {
    assert!(partials.offset() == 0 && !out.overlaps(partials));
    let limits = out.device().limits();
    let blocks = blocks_in(out, kind);
    let in_block = partials.len() / 4 / blocks;
    let work = if blocks == 1 { Work::Reduce } else { Work::Measure };
    let shape =
        limits.shape(limits.vectors(false), work, blocks, partials.len(), address_for(out.end()));
    let bindings = [Binding::writes([out]), Binding::reads([partials])];
    // SAFETY: the blocks' shares lie within `partials`, and their results fill `out`.
    unsafe {
        Launch::new(shape, bindings, kind, move |call, [results, partials], kind| {
            let blocks = call.jobs(blocks);
            call_kernel!(
                call,
                kernels::finish::launch_unchecked,
                results.slice(),
                partials.slice(),
                out.offset(),
                in_block,
                blocks,
                kind,
                call.team,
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
