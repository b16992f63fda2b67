//! Cases that need a GPU with 48 GiB, and 64-bit indices.

use anyhow::Result;
use cubestep::{AdamW, Buffer, Device, ErrorKind, Moments, Optimizer, Options, Parameter, Step};

use super::muon::products::check_long_sum;
use crate::compare::{close, expect, relatively_close, same_bits};
use crate::data::uniform;
use crate::oracle::{self, Tensor};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    every_operation_works_past_two_to_the_31_elements,
    an_optimizer_works_past_two_to_the_31_elements,
    offsets_work_past_two_to_the_32_elements,
    the_device_outlives_running_out_of_memory,
    muons_sums_do_not_drift_over_millions_of_terms,
];

const LEN: usize = (1 << 31) + 5003;
const TAIL: usize = 10_000;

/// `value` everywhere but in the last elements, which straddle 2^31 and are `tail`.
fn with_tail(device: &Device, value: f32, tail: &[f32]) -> Result<Buffer> {
    let buffer = Buffer::filled(device, LEN, value)?;
    buffer.slice(LEN - TAIL..)?.write(tail)?;
    Ok(buffer)
}

/// The first element, one in the middle, and the tail.
fn sample(buffer: &Buffer) -> Result<Vec<f32>> {
    let ranges = [0..1, LEN / 2..LEN / 2 + 1, LEN - TAIL..LEN];
    let pieces = ranges.map(|range| buffer.slice(range)?.read());
    Ok(pieces.into_iter().collect::<cubestep::Result<Vec<_>>>()?.concat())
}

fn every_operation_works_past_two_to_the_31_elements(device: &Device) -> Result<()> {
    let tail: Vec<_> = uniform(2, TAIL).iter().map(|x| x * 1000.0).collect();
    let weights = with_tail(device, 0.5, &uniform(1, TAIL))?;
    let grad = with_tail(device, 0.7, &tail)?;
    let (w, g) = (sample(&weights)?, sample(&grad)?);
    let moments = Moments::new(Buffer::zeros(device, LEN)?, Buffer::zeros(device, LEN)?);

    let norm = Buffer::zeros(device, 1)?;
    cubestep::norm(&grad, &norm)?;
    let want = (LEN - TAIL) as f64 * oracle::sumsq(&[0.7]) + oracle::sumsq(&tail);
    relatively_close("the norm", &norm.read()?, &[want.sqrt()], 2e-6)?;

    let (da, db) = (&moments.exp_avg, &moments.exp_avg_sq);
    cubestep::divide(&weights, &grad, da)?;
    relatively_close("y", &sample(da)?, &oracle::divide(&w, &g), 2e-6)?;
    cubestep::divide_backward(&weights, &grad, &weights, da, db)?;
    relatively_close("db", &sample(db)?, &oracle::divide_backward(&w, &g, &w).1, 2e-6)?;

    da.fill(0.0f32)?;
    db.fill(0.0f32)?;
    cubestep::adamw(&AdamW::new(), &Step::number(1), &weights, &grad, &moments)?;
    let mut want = Tensor::new(&w);
    want.advance(&AdamW::new().into(), &g, 1.0);
    close("weights", &sample(&weights)?, &want.weights, 1e-6)?;
    relatively_close("exp_avg", &sample(&moments.exp_avg)?, &want.exp_avg, 1e-6)?;
    relatively_close("exp_avg_sq", &sample(&moments.exp_avg_sq)?, &want.exp_avg_sq, 1e-6)
}

fn an_optimizer_works_past_two_to_the_31_elements(device: &Device) -> Result<()> {
    let weights = with_tail(device, 0.5, &uniform(1, TAIL))?;
    let grad = with_tail(device, 0.7, &uniform(2, TAIL))?;
    let (w, g) = (sample(&weights)?, sample(&grad)?);
    let mut optimizer = Optimizer::new(device, AdamW::new(), Options::new().max_grad_norm(100.0))?;
    optimizer.add([Parameter::adopted("large", &weights), Parameter::owned("after", &w)])?;
    optimizer.step([&grad, &Buffer::from_slice(device, &g)?])?;

    let sum =
        (LEN - TAIL) as f64 * oracle::sumsq(&[0.7]) + oracle::sumsq(&g[2..]) + oracle::sumsq(&g);
    let mut want = Tensor::new(&w);
    want.advance(&AdamW::new().into(), &g, oracle::clip_factor(sum.sqrt(), 100.0));
    close("weights", &sample(&weights)?, &want.weights, 1e-6)?;
    close("exp_avg", &optimizer.read("large", "exp_avg", LEN - TAIL..)?, &want.exp_avg[2..], 5e-6)?;
    close("the next exp_avg", &optimizer.read("after", "exp_avg", ..)?, &want.exp_avg, 5e-6)
}

fn offsets_work_past_two_to_the_32_elements(device: &Device) -> Result<()> {
    let slab = Buffer::filled(device, (1 << 32) + 8, 2.0f32)?;
    let end = slab.slice(1 << 32..)?;
    cubestep::sumsq(&end.slice(..3)?, &end.slice(3..4)?)?;
    cubestep::divide(&end.slice(2..4)?, &end.slice(..2)?, &end.slice(5..7)?)?;
    same_bits("the end", &end.read()?, &[2.0, 2.0, 2.0, 12.0, 2.0, 1.0, 6.0, 2.0])?;
    same_bits("the start", &slab.slice(..8)?.read()?, &[2.0; 8])
}

fn the_device_outlives_running_out_of_memory(device: &Device) -> Result<()> {
    let len = device.max_buffer_bytes() as usize / 8;
    let held: cubestep::Result<Vec<_>> = (0..64).map(|_| Buffer::zeros(device, len)).collect();
    let kind = held.as_ref().map_err(|error| error.kind());
    expect(matches!(kind, Err(ErrorKind::OutOfMemory { .. })), || {
        format!("the result is {held:?}")
    })?;
    same_bits("a later quotient", &cubestep::divide_run(device, &[6.0], &[2.0])?, &[3.0])
}

fn muons_sums_do_not_drift_over_millions_of_terms(device: &Device) -> Result<()> {
    check_long_sum(device, [2, 23_000_000])?;
    check_long_sum(device, [8, 11_500_000])?;
    check_long_sum(device, [64, 1 << 18])
}
