//! Host helpers: upload, the device operation, download.
//!
//! They work in pieces, so their input may be larger than any one buffer.

use cubestep_kernels::ops::sumsq::Sum;
use cubestep_kernels::rules::adam::AdamUpdate;

use super::adam::{CheckedStep, Moments, Step};
use super::divide::divide_into;
use super::sumsq::{block_sums, check_blocks, sum_of_lanes};
use crate::check;
use crate::dtype::{DType, Element};
use crate::error::{Checked, Result, named};
use crate::plan::span::pieces;
use crate::rules::{Adam, AdamW, Rule};
use crate::runtime::Placement::Temporary;
use crate::runtime::{Buffer, Device, block, operand};

/// Elements in a piece, where the device allows as many. It bounds the device memory in use.
const MAX_PIECE: usize = 1 << 27;

/// On the CPU, the copies of so small a piece stay in the cache, and reuse the memory of the last piece. A smaller
/// piece would take less time than waking the runtime's workers does.
const CPU_PIECE: usize = 1 << 18;

fn piece_len(device: &Device) -> usize {
    let limits = device.limits();
    limits.max_piece().min(if limits.is_cpu { CPU_PIECE } else { MAX_PIECE })
}

/// The weights and the moments after a step.
type Stepped = (Vec<f32>, Moments<Vec<f32>>);

/// One [`adamw`](crate::adamw) step on the host's data. It returns the new weights and moments.
pub fn adamw_run(
    device: &Device,
    settings: &AdamW,
    step: &Step,
    weights: &[f32],
    grad: &[f32],
    moments: &Moments<impl AsRef<[f32]>>,
) -> Result<Stepped> {
    named("adamw", || update(device, settings, step, weights, grad, moments))
}

/// One [`adam`](crate::adam) step on the host's data. It returns the new weights and moments.
pub fn adam_run(
    device: &Device,
    settings: &Adam,
    step: &Step,
    weights: &[f32],
    grad: &[f32],
    moments: &Moments<impl AsRef<[f32]>>,
) -> Result<Stepped> {
    named("adam", || update(device, settings, step, weights, grad, moments))
}

fn update(
    device: &Device,
    settings: &impl Rule<Update = AdamUpdate>,
    step: &Step,
    weights: &[f32],
    grad: &[f32],
    moments: &Moments<impl AsRef<[f32]>>,
) -> Checked<Stepped> {
    let update = CheckedStep::new(settings, step, moments)?;
    let mut inputs = vec![("weights", weights), ("grad", grad)];
    inputs.extend(moments.arrays().map(|(name, array)| (name, array.as_ref())));
    let mut outputs = vec![Vec::new(); inputs.len() - 1];
    if device.limits().is_cpu && device.limits().has_addresses {
        check_lengths(&inputs)?;
        inputs.remove(1);
        outputs = inputs.iter().map(|(_, values)| values.to_vec()).collect();
        update.run_in_place(device, &mut outputs, grad)?;
    } else {
        in_pieces(device, &inputs, &mut outputs, |mut buffers| {
            let grad = buffers.remove(1);
            let state = settings.state().iter().copied().zip(&buffers[1..]);
            update.run(&buffers[0], &grad, state)?;
            Ok(buffers)
        })?;
    }
    let mut outputs = outputs.into_iter();
    let mut next = || outputs.next().unwrap_or_default();
    let weights = next();
    let mut new = Moments::new(next(), next());
    new.max_exp_avg_sq = outputs.next();
    Ok((weights, new))
}

/// [`divide`](crate::divide) on the host's data. It returns `a / b`.
pub fn divide_run<T: Element>(device: &Device, a: &[T], b: &[T]) -> Result<Vec<T>> {
    named("divide", || {
        let [y] = divide(device, &[("a", a), ("b", b)])?;
        Ok(y)
    })
}

/// [`divide_backward`](crate::divide_backward) on the host's data. It returns `(da, db)`.
pub fn divide_backward_run<T: Element>(
    device: &Device,
    a: &[T],
    b: &[T],
    dy: &[T],
) -> Result<(Vec<T>, Vec<T>)> {
    named("divide_backward", || Ok(divide(device, &[("a", a), ("b", b), ("dy", dy)])?.into()))
}

fn divide<T: Element, const N: usize>(
    device: &Device,
    inputs: &[(&str, &[T])],
) -> Checked<[Vec<T>; N]> {
    fn unnamed(buffers: &[Buffer]) -> Vec<operand::Named<'_>> {
        buffers.iter().map(|buffer| ("a piece", buffer)).collect()
    }
    let mut outputs = [const { Vec::new() }; N];
    in_pieces(device, inputs, &mut outputs, |buffers| {
        let results =
            (0..N).map(|_| Buffer::allocate(device, T::DTYPE, buffers[0].len(), Temporary));
        let results = results.collect::<Checked<Vec<_>>>()?;
        divide_into(&unnamed(&results), &unnamed(&buffers))?;
        Ok(results)
    })?;
    Ok(outputs)
}

/// The one length of all `inputs`.
fn check_lengths<T>(inputs: &[(&str, &[T])]) -> Checked<usize> {
    let (first, len) = (inputs[0].0, inputs[0].1.len());
    inputs.iter().try_for_each(|(name, values)| check::length(name, values.len(), first, len))?;
    Ok(len)
}

/// Runs an element-wise `operation`, which returns a buffer for each of `outputs`.
fn in_pieces<T: Element>(
    device: &Device,
    inputs: &[(&str, &[T])],
    outputs: &mut [Vec<T>],
    operation: impl Fn(Vec<Buffer>) -> Checked<Vec<Buffer>> + Sync,
) -> Checked {
    let len = check_lengths(inputs)?;
    check::float_type(inputs[0].0, T::DTYPE)?;
    outputs.fill_with(|| vec![bytemuck::Zeroable::zeroed(); len]);
    pieces(len, piece_len(device)).try_for_each(|piece| {
        let mut run = || {
            let uploads = inputs
                .iter()
                .map(|(_, values)| Buffer::upload(device, &values[piece.clone()], Temporary));
            let results = operation(uploads.collect::<Checked<_>>()?)?;
            let mut pairs = results.iter().zip(&mut *outputs);
            pairs
                .try_for_each(|(result, output)| block(result.copy_to(&mut output[piece.clone()]))?)
        };
        // On the device's own thread, a small piece is spared a dozen handovers between threads.
        if device.limits().is_cpu { device.exclusive(|_| run()) } else { run() }
    })
}

/// What [`sumsq_run`] returns.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sumsq {
    /// The sum of all squares.
    pub total: f32,
    /// Its square root, which is right even where `total` overflows or underflows.
    pub norm: f32,
    /// The sum of each block's squares.
    pub blocks: Vec<f32>,
}

/// [`sumsq`](crate::sumsq) and [`norm`](crate::norm) on the host's data, in `blocks` blocks.
pub fn sumsq_run<T: Element>(device: &Device, x: &[T], blocks: usize) -> Result<Sumsq> {
    named("sumsq", || {
        check::float_type("x", T::DTYPE)?;
        check_blocks(blocks)?;
        let block_len = x.len().div_ceil(blocks).max(1);
        let limit = piece_len(device);
        // A piece is several whole blocks, or a part of one. A block's partial sums take up to 8 f32.
        let together = (limit / block_len.max(8)).max(1);
        let mut sums = vec![0.0; blocks];
        for (x, sums) in x.chunks(together * block_len).zip(sums.chunks_mut(together)) {
            let lanes = Buffer::allocate(device, DType::F32, 4 * sums.len(), Temporary)?;
            for piece in x.chunks(limit) {
                let piece = Buffer::upload(device, piece, Temporary)?;
                block_sums(&piece, block_len.min(limit), &lanes, Sum::Lanes)?;
                for (sum, lanes) in sums.iter_mut().zip(block(lanes.to_vec())??.chunks(4)) {
                    *sum += sum_of_lanes(lanes);
                }
            }
        }
        let total: f64 = sums.iter().sum();
        Ok(Sumsq {
            total: total as f32,
            norm: total.sqrt() as f32,
            blocks: sums.iter().map(|&sum| sum as f32).collect(),
        })
    })
}
