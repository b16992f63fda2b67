//! Buffers and operations in f16 and bf16.

use anyhow::Result;
use cubestep::half::{bf16, f16};
use cubestep::{AdamW, Buffer, DType, Device, Moments, Step};

use super::{Fence, Fenced};
use crate::compare::{close, equal, refused, relatively_close, same_bits};
use crate::data::{divisors, for_all, lengths, offsets, uniform};
use crate::halves::{HALVES, rounded, spacing};
use crate::oracle::{self, Tensor};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    every_number_divides_to_the_nearest,
    division_at_any_offset_leaves_its_neighbours,
    two_outputs_may_share_a_word,
    sums_of_squares_take_halves,
    adamw_takes_a_half_gradient,
    an_allocation_may_end_within_a_word,
];

/// Division by a power of two is exact in f32, so this sees the conversions alone: ties, subnormal
/// numbers and overflow among them.
fn every_number_divides_to_the_nearest(device: &Device) -> Result<()> {
    let all = || 0..=u16::MAX;
    let f16s: Vec<_> = all().map(|bits| f16::from_bits(bits).to_f32()).collect();
    // A device may flush a subnormal f32.
    let bf16s = all().map(|bits| bf16::from_bits(bits).to_f32()).filter(|x| x.abs() > 1e-30);
    for (dtype, a) in [(DType::F16, f16s), (DType::Bf16, bf16s.chain([0.0, f32::NAN]).collect())] {
        for divisor in [1.0, -8.0, 1024.0, 0.25] {
            let [a_buffer, b, y] =
                [&a, &vec![divisor; a.len()], &a].map(|x| Buffer::from_f32(device, dtype, x));
            let y = y?;
            cubestep::divide(&a_buffer?, &b?, &y)?;
            let want = rounded(dtype, &a.iter().map(|a| a / divisor).collect::<Vec<_>>());
            relatively_close("y", &y.read_f32()?, &oracle::widen(&want), 0.0)?;
        }
    }
    let (a, b) = ([3.0, -1.0].map(bf16::from_f32), [2.0, 8.0].map(bf16::from_f32));
    equal("y", cubestep::divide_run(device, &a, &b)?, [1.5, -0.125].map(bf16::from_f32).into())?;
    refused(cubestep::divide_run(device, &[1u32], &[1]), "divide: a holds u32")
}

fn division_at_any_offset_leaves_its_neighbours(device: &Device) -> Result<()> {
    for dtype in HALVES {
        for_all(16, (lengths(), offsets::<5>()), |(len, offsets)| {
            let x = [1, 2, 3].map(|seed| rounded(dtype, &divisors(seed, len)));
            let place = |i: usize, fence| Fenced::of(device, dtype, fence, &x[i % 3], offsets[i]);
            let [a, b, dy] = [0, 1, 2].map(|i| place(i, Fence::Nan));
            let (da, db) = (place(3, Fence::Finite)?, place(4, Fence::Finite)?);
            cubestep::divide_backward(&a?.view, &b?.view, &dy?.view, &da.view, &db.view)?;
            let want = oracle::divide_backward(&x[0], &x[1], &x[2]);
            relatively_close("da", &da.read()?, &want.0, spacing(dtype) / 2.0)?;
            relatively_close("db", &db.read()?, &want.1, spacing(dtype) / 2.0)?;
            match dtype {
                DType::F16 => da.view.fill(f16::PI),
                _ => da.view.fill(bf16::PI),
            }?;
            same_bits("the filled view", &da.read()?, &vec![3.140625; len])
        })?;
    }
    Ok(())
}

fn two_outputs_may_share_a_word(device: &Device) -> Result<()> {
    let len = 5001;
    let x = Buffer::from_f32(
        device,
        DType::Bf16,
        &[[2.0; 5001], [f32::NAN; 5001], [f32::NAN; 5001]].concat(),
    )?;
    let [two, da, db] = [0, 1, 2].map(|third| x.slice(third * len..(third + 1) * len));
    let two = two?;
    cubestep::divide_backward(&two, &two, &two, &da?, &db?)?;
    same_bits("the buffer", &x.read_f32()?, &[[2.0; 5001], [1.0; 5001], [-1.0; 5001]].concat())?;
    refused(cubestep::divide(&two, &Buffer::zeros(device, len)?, &two), "b holds f32, not bf16")
}

fn sums_of_squares_take_halves(device: &Device) -> Result<()> {
    let out = Buffer::zeros(device, 3)?;
    for dtype in HALVES {
        for_all(12, (lengths(), 0..40usize), |(len, offset)| {
            let x = rounded(dtype, &uniform(1, len));
            cubestep::sumsq(&Fenced::of(device, dtype, Fence::Nan, &x, offset)?.view, &out)?;
            relatively_close("the sums", &out.read()?, &oracle::block_sums(&x, 3), 2e-6)
        })?;
    }
    // The squares leave the range of their own type, and of f32.
    let norms = [
        cubestep::sumsq_run(device, &[f16::MAX; 10_000], 1)?.norm,
        cubestep::sumsq_run(device, &[f16::MIN_POSITIVE_SUBNORMAL; 10_000], 1)?.norm,
        cubestep::sumsq_run(device, &[bf16::from_f32(2f32.powi(100)); 10_000], 1)?.norm,
        cubestep::sumsq_run(device, &[f16::ONE, f16::INFINITY], 1)?.norm,
    ];
    let want = [65_504.0, 2f64.powi(-24), 2f64.powi(100), f64::INFINITY].map(|x| 100.0 * x);
    relatively_close("the norms", &norms, &want, 2e-6)
}

fn adamw_takes_a_half_gradient(device: &Device) -> Result<()> {
    let settings = AdamW::new().lr(0.1);
    let step = Step::number(1);
    for_all(8, (lengths(), offsets::<2>()), |(len, [own, other])| {
        let start = uniform(1, len);
        let grad = rounded(DType::Bf16, &uniform(2, len));
        let weights = Fenced::new(device, &start, own)?;
        let zeros = || Fenced::new(device, &vec![0.0; len], own);
        let m = zeros()?;
        let v = zeros()?;
        let half = Fenced::of(device, DType::Bf16, Fence::Nan, &grad, other)?;
        let moments = Moments::new(m.view.clone(), v.view.clone());
        cubestep::adamw(&settings, &step, &weights.view, &half.view, &moments)?;
        let mut want = Tensor::new(&start);
        want.advance(&settings.into(), &grad, 1.0);
        close("weights", &weights.read()?, &want.weights, 2e-6)?;
        close("exp_avg", &m.read()?, &want.exp_avg, 2e-6)?;
        close("exp_avg_sq", &v.read()?, &want.exp_avg_sq, 2e-6)?;
        refused(
            cubestep::adamw(&settings, &step, &half.view, &weights.view, &moments),
            "weights holds bf16",
        )
    })
}

fn an_allocation_may_end_within_a_word(device: &Device) -> Result<()> {
    let adopt = |values: [f32; 3]| {
        let handle =
            device.client().create_from_slice(bytemuck::cast_slice(&values.map(f16::from_f32)));
        Buffer::adopt(device, handle, DType::F16, &[3], &[1])
    };
    let y = adopt([0.0; 3])?;
    cubestep::divide(&adopt([1.0, 2.0, 3.0])?, &adopt([2.0; 3])?, &y)?;
    same_bits("y", &y.read_f32()?, &[0.5, 1.0, 1.5])
}
