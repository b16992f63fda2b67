//! Sums of squares and norms.

use anyhow::Result;
use cubestep::{Buffer, Device, sumsq_run};

use super::{Fenced, smallest};
use crate::compare::{relatively_close, same_bits};
use crate::data::{for_all, lengths, uniform};
use crate::oracle::{self, block_sums};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    blocks_are_within_1e_5_and_repeat_their_bits,
    any_length_offset_and_blocks_match_the_oracle,
    small_integers_are_exact,
    the_norm_is_right_at_every_magnitude,
    a_large_sum_that_fits_is_finite,
    a_small_sum_that_fits_is_not_zero,
    the_norm_does_not_drift_on_a_long_input,
    non_finite_input_gives_a_non_finite_norm,
    more_blocks_than_one_axis_of_a_grid_work,
    the_helper_splits_what_no_buffer_holds,
];

fn norm_of(x: &Buffer) -> Result<Vec<f32>> {
    let out = Buffer::filled(x.device(), 1, f32::NAN)?;
    cubestep::norm(x, &out)?;
    Ok(out.read()?)
}

fn blocks_are_within_1e_5_and_repeat_their_bits(device: &Device) -> Result<()> {
    let values = uniform(1, 100_003);
    let x = Buffer::from_slice(device, &values)?;
    for blocks in [1, 7, 64] {
        let run = || -> Result<Vec<f32>> {
            let out = Fenced::new(device, &vec![0.0; blocks], 5)?;
            cubestep::sumsq(&x, &out.view)?;
            out.read()
        };
        let first = run()?;
        let want = block_sums(&values, blocks);
        relatively_close("the blocks", &first, &want, 1e-5)?;
        same_bits("the second run", &run()?, &first)?;

        let host = sumsq_run(device, &values, blocks)?;
        let total = oracle::sumsq(&values);
        relatively_close("the helper's blocks", &host.blocks, &want, 1e-5)?;
        relatively_close("total and norm", &[host.total, host.norm], &[total, total.sqrt()], 2e-6)?;
    }
    Ok(())
}

fn sum_is(device: &Device, values: [f32; 2], want: f64) -> Result<()> {
    let out = Buffer::zeros(device, 1)?;
    cubestep::sumsq(&Buffer::from_slice(device, &values)?, &out)?;
    relatively_close("the sum", &out.read()?, &[want], 2e-6)
}

/// A compiler that multiplies the two scales first gives infinity.
fn a_large_sum_that_fits_is_finite(device: &Device) -> Result<()> {
    sum_is(device, [3e12, 4e12], 2.5e25)
}

/// A compiler that multiplies the two scales first gives 0.
fn a_small_sum_that_fits_is_not_zero(device: &Device) -> Result<()> {
    sum_is(device, [3e-16, 4e-16], 2.5e-31)
}

fn any_length_offset_and_blocks_match_the_oracle(device: &Device) -> Result<()> {
    for_all(48, (lengths(), 0..40usize, 1..12usize), |(len, offset, blocks)| {
        let values = uniform(2, len);
        let x = Fenced::read_only(device, &values, offset)?;
        let out = Fenced::new(device, &vec![-1.0; blocks], offset / 3)?;
        cubestep::sumsq(&x.view, &out.view)?;
        relatively_close("the blocks", &out.read()?, &block_sums(&values, blocks), 2e-6)?;
        relatively_close("the norm", &norm_of(&x.view)?, &[oracle::sumsq(&values).sqrt()], 2e-6)
    })
}

fn small_integers_are_exact(device: &Device) -> Result<()> {
    let buffer = Buffer::from_slice(device, &[1.0f32, 2.0, 3.0, 0.0])?;
    cubestep::sumsq(&buffer.slice(..3)?, &buffer.slice(3..)?)?;
    same_bits("the buffer", &buffer.read()?, &[1.0, 2.0, 3.0, 14.0])
}

fn the_norm_is_right_at_every_magnitude(device: &Device) -> Result<()> {
    // Each input spans 2^6, so that some straddle each threshold.
    for exponent in (-120..=118).step_by(2) {
        let scale = |(i, x): (usize, &f32)| (x + 2.0) * 2f32.powi(exponent + i as i32 % 5);
        let values: Vec<_> = uniform(3, 37).iter().enumerate().map(scale).collect();
        let got = norm_of(&Buffer::from_slice(device, &values)?)?;
        let name = format!("the norm at 2^{exponent}");
        relatively_close(&name, &got, &[oracle::sumsq(&values).sqrt()], 2e-6)?;
    }
    let mixed = [1e-30, 3e30, 1.0, -4e30];
    relatively_close("the norm", &norm_of(&Buffer::from_slice(device, &mixed)?)?, &[5e30], 2e-6)
}

fn the_norm_does_not_drift_on_a_long_input(device: &Device) -> Result<()> {
    let len = 30_000_001;
    for value in [0.7f32, 1.000_000_1, 1e-20, 4e15] {
        let got = norm_of(&Buffer::filled(device, len, value)?)?;
        relatively_close("the norm", &got, &[f64::from(value) * (len as f64).sqrt()], 2e-6)?;
    }
    Ok(())
}

fn non_finite_input_gives_a_non_finite_norm(device: &Device) -> Result<()> {
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        for index in [0, 4999, 8999] {
            let mut values = uniform(4, 9000);
            values[index] = bad;
            let got = norm_of(&Buffer::from_slice(device, &values)?)?;
            relatively_close("the norm", &got, &[bad.abs().into()], 0.0)?;
        }
    }
    Ok(())
}

fn more_blocks_than_one_axis_of_a_grid_work(device: &Device) -> Result<()> {
    let values = uniform(5, 140_001);
    let got = sumsq_run(device, &values, 70_001)?;
    relatively_close("the blocks", &got.blocks, &block_sums(&values, 70_001), 2e-6)
}

fn the_helper_splits_what_no_buffer_holds(device: &Device) -> Result<()> {
    let values = uniform(6, 50_001);
    for blocks in [1, 2, 7, 9000, 60_000] {
        let got = sumsq_run(&smallest(device)?, &values, blocks)?;
        relatively_close("the blocks", &got.blocks, &block_sums(&values, blocks), 2e-6)?;
        relatively_close("the norm", &[got.norm], &[oracle::sumsq(&values).sqrt()], 2e-6)?;
    }
    Ok(())
}
