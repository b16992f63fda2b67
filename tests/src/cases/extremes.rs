//! Steps at the ends of the range of f32, and where a narrow type meets an offset.

use anyhow::{Context, Result};
use cubestep::packed::{Column, Input, Settings};
use cubestep::{
    AdamW, Buffer, DType, Device, LossScale, MomentType, Optimizer, Options, Parameter, Precision,
    Rounding, SaveOptions, Sgd, packed_adam_run,
};

use super::model::{adamw_on, same_state};
use crate::compare::{equal, expect, relatively_close, same_bits};
use crate::data::uniform;
use crate::oracle::{Tensor, sumsq};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    narrow_tensors_measure_an_f32_gradient_at_any_offset,
    a_gradient_that_overflows_when_it_is_scaled_is_skipped,
    a_huge_gradient_that_clipping_rescues_is_applied,
    finite_gradients_whose_norm_overflows_are_applied,
    narrow_moments_never_overshoot,
    the_neighbours_of_a_spike_move_again,
    the_coarse_grid_does_not_enlarge_the_mean_step,
    a_run_resumes_with_its_bits_after_a_spike,
    stochastic_rounding_saturates,
    a_small_decay_holds_on_average,
    packed_adam_shows_a_broken_weight_when_huge_is_off,
];

const NARROW: [MomentType; 2] = [MomentType::Bf16, MomentType::Block8];

fn with_moments(moments: MomentType) -> Options {
    Options::new().precision(Precision::new().moments(moments).f32_below(0))
}

fn narrow_tensors_measure_an_f32_gradient_at_any_offset(device: &Device) -> Result<()> {
    const LEN: usize = 8192;
    for (dtype, moments) in [(DType::Bf16, MomentType::F32), (DType::F32, MomentType::Block8)] {
        let options = with_moments(moments).skip_nonfinite();
        let mut optimizer = adamw_on(device, options, [Parameter::zeros("w", LEN).dtype(dtype)])?;
        for offset in [0, 1, 4, 8, 12, 16, 20] {
            let mut values = [vec![1e3; offset], uniform(1, LEN), vec![1e3; 20]].concat();
            optimizer.step([&Buffer::from_slice(device, &values)?.slice(offset..offset + LEN)?])?;
            let want = [sumsq(&values[offset..offset + LEN]).sqrt()];
            relatively_close("the norm", optimizer.report()?.norm.as_slice(), &want, 2e-6)?;
            values[offset + LEN - 1] = f32::NAN;
            optimizer.step([&Buffer::from_slice(device, &values)?.slice(offset..offset + LEN)?])?;
            equal("skipped", optimizer.report()?.skipped, true)?;
        }
    }
    Ok(())
}

/// The weights after one step of SGD from 0 with a rate of 1, and its report.
fn descended(
    device: &Device,
    options: Options,
    grad_scale: f64,
    grad: &[f32],
) -> Result<(Vec<f32>, cubestep::Report)> {
    let mut optimizer = Optimizer::new(device, Sgd::new().lr(1.0).maximize(true), options)?;
    optimizer.add([Parameter::zeros("w", grad.len())])?;
    optimizer.set_grad_scale(grad_scale)?;
    optimizer.step([&Buffer::from_slice(device, grad)?])?;
    Ok((optimizer.read("w", "weights", ..)?, optimizer.report()?))
}

fn tiny_scale() -> Options {
    Options::new().loss_scale(LossScale::Fixed(2f64.powi(-24)))
}

fn a_gradient_that_overflows_when_it_is_scaled_is_skipped(device: &Device) -> Result<()> {
    let skipping = Options::new().skip_nonfinite();
    let unclipped = tiny_scale().max_grad_norm(f64::INFINITY);
    for (options, scale, large) in [
        (tiny_scale(), 1.0, 1e32),
        (unclipped, 1.0, -1e32),
        (skipping, -1e30, 1e10),
        (tiny_scale(), 1e38, 1.0),
    ] {
        let (weights, report) = descended(device, options, scale, &[0.0, large, 0.0])?;
        same_bits("the weights", &weights, &[0.0; 3])?;
        equal("skipped", report.skipped, true)?;
        equal("the list of tensors that are not finite", report.nonfinite, vec!["w".into()])?;
    }
    Ok(())
}

fn a_huge_gradient_that_clipping_rescues_is_applied(device: &Device) -> Result<()> {
    for (options, scale, large) in
        [(tiny_scale(), 1.0, 1e32), (tiny_scale(), 1e38, 1.0), (Options::new(), 1.0, 3e38)]
    {
        for max_norm in [1.0, 1e-6] {
            let (weights, report) =
                descended(device, options.max_grad_norm(max_norm), scale, &[large; 10_000])?;
            equal("skipped", report.skipped, false)?;
            relatively_close("the weights", &weights, &[max_norm / 100.0; 10_000], 3e-6)?;
        }
    }
    Ok(())
}

fn finite_gradients_whose_norm_overflows_are_applied(device: &Device) -> Result<()> {
    for (scale, large) in [(1.0, 3e38f32), (2.0, 1e38)] {
        let (weights, report) =
            descended(device, Options::new().skip_nonfinite(), scale, &[large; 64])?;
        equal(
            "the norm and the skip",
            (report.norm, report.skipped),
            (Some(f32::INFINITY), false),
        )?;
        same_bits("the weights", &weights, &[scale as f32 * large; 64])?;
    }
    Ok(())
}

fn narrow_moments_never_overshoot(device: &Device) -> Result<()> {
    for moments in NARROW {
        for (eps, grad) in
            [(1e-30, 1e-20f32), (0.0, 1e-19), (1e-38, 1e-25), (1e-8, 3e38), (1e-8, 1e19)]
        {
            let mut optimizer =
                adamw_on(device, with_moments(moments), [Parameter::zeros("w", 1024)])?;
            optimizer.set_group(
                Optimizer::DEFAULT_GROUP,
                AdamW::new().lr(1.0).weight_decay(0.0).eps(eps),
            )?;
            let buffer = Buffer::filled(device, 1024, grad)?;
            (0..10).try_for_each(|_| optimizer.step([&buffer]))?;
            // Exact arithmetic moves a weight by 10 at most.
            let weights = optimizer.read("w", "weights", ..)?;
            let bad = weights.iter().find(|weight| !(-12.0..=0.0).contains(*weight));
            expect(bad.is_none(), || {
                format!("{moments:?} moved a weight to {bad:?} on a gradient of {grad:e}")
            })?;
        }
    }
    Ok(())
}

/// An optimizer with 8-bit moments after a gradient of `spike` in element 0, and of `others` elsewhere.
fn after_a_spike(device: &Device, spike: f32, others: f32) -> Result<Optimizer> {
    let options = with_moments(MomentType::Block8).skip_nonfinite();
    let mut optimizer = adamw_on(device, options, [Parameter::zeros("w", 1030)])?;
    let mut grad = vec![others; 1030];
    (grad[0], grad[1029]) = (spike, -spike);
    optimizer.step([&Buffer::from_slice(device, &grad)?])?;
    Ok(optimizer)
}

fn the_neighbours_of_a_spike_move_again(device: &Device) -> Result<()> {
    let ones = Buffer::filled(device, 1030, 1.0f32)?;
    for (spike, others) in
        [(1e21, 1.0), (1e21, 0.0), (3e38, 1.0), (1e15, 1.0), (1e7, 1.0), (1e7, 0.0)]
    {
        let mut optimizer = after_a_spike(device, spike, others)?;
        (0..100).try_for_each(|_| optimizer.step([&ones]))?;
        // An undisturbed weight has moved by 0.1.
        let weights = optimizer.read("w", "weights", ..)?;
        let slow = weights[1..1029].iter().position(|weight| !(-0.2..-0.05).contains(weight));
        expect(slow.is_none() && weights[0].abs() < 0.2, || {
            format!(
                "after {spike:e} among {others}, the weights are {:?} ({slow:?})",
                &weights[..5]
            )
        })?;
    }
    Ok(())
}

fn the_coarse_grid_does_not_enlarge_the_mean_step(device: &Device) -> Result<()> {
    const LEN: usize = 2048;
    const STEPS: u64 = 200;
    // Each block of 16 has one of these elements.
    let is_spike = |index: usize| index % 1024 < 256 && index.is_multiple_of(4);
    for spread in [0.0, 1.5] {
        let mut narrow =
            adamw_on(device, with_moments(MomentType::Block8), [Parameter::zeros("w", LEN)])?;
        let mut exact = Tensor::new(&[0.0; LEN]);
        let buffer = Buffer::zeros(device, LEN)?;
        for step in 0..STEPS {
            let mut grad: Vec<_> =
                uniform(step, LEN).iter().map(|own| 1.0 + spread * own).collect();
            (0..LEN)
                .filter(|&index| step == 0 && is_spike(index))
                .for_each(|index| grad[index] = 1e8);
            buffer.write(&grad)?;
            narrow.step([&buffer])?;
            exact.advance(&AdamW::new().into(), &grad, 1.0);
        }
        let weights = narrow.read("w", "weights", ..)?;
        let neighbours = || (0..LEN).filter(|&index| !is_spike(index));
        let moved: f64 = neighbours().map(|index| f64::from(weights[index])).sum();
        let ratio = moved / neighbours().map(|index| exact.weights[index]).sum::<f64>();
        expect((0.93..1.0).contains(&ratio), || {
            format!("the mean step is {ratio} times that in f64")
        })?;
    }
    Ok(())
}

fn a_run_resumes_with_its_bits_after_a_spike(device: &Device) -> Result<()> {
    let grad = Buffer::from_slice(device, &uniform(1, 1030))?;
    for (spike, others) in [(1e21, 1.0), (1e21, 0.0), (3e5, 1.0), (1e7, 0.0)] {
        for form in [SaveOptions::new(), SaveOptions::new().compact()] {
            let mut straight = after_a_spike(device, spike, others)?;
            let mut resumed = after_a_spike(device, 1.0, 1.0)?;
            for _ in 0..3 {
                let bytes = straight.to_bytes(&form)?;
                resumed
                    .restore(&mut cubestep::Checkpoint::from_bytes(&bytes)?, &Default::default())?;
                straight.step([&grad])?;
                resumed.step([&grad])?;
                same_state(&resumed, &straight)
                    .with_context(|| format!("{spike:e} among {others}"))?;
            }
        }
    }
    Ok(())
}

fn stochastic_rounding_saturates(device: &Device) -> Result<()> {
    let largest_bf16 = f32::from_bits(0x7f7f_0000);
    for (dtype, largest, push) in [
        (DType::F16, 65_504.0, 20.0f32),
        (DType::F16, 65_504.0, 1e9),
        (DType::Bf16, largest_bf16, 1e36),
    ] {
        let options = Options::new().precision(Precision::new().rounding(Rounding::Stochastic));
        let mut optimizer = Optimizer::new(device, Sgd::new().lr(1.0).maximize(true), options)?;
        let start = [largest, -largest].repeat(1024);
        optimizer.add([Parameter::owned("w", &start).dtype(dtype)])?;
        optimizer.step([&Buffer::from_slice(device, &[push, -push].repeat(1024))?])?;
        same_bits("the weights", &optimizer.weights("w")?.read_f32()?, &start)?;
    }
    for moments in NARROW {
        let mut optimizer =
            Optimizer::new(device, Sgd::new().lr(0.0).momentum(0.5), with_moments(moments))?;
        optimizer.add([Parameter::zeros("w", 1024)])?;
        optimizer.step([&Buffer::filled(device, 1024, 3.4e38f32)?])?;
        let stepped = optimizer.read("w", "momentum_buffer", ..)?;
        optimizer.write("w", "momentum_buffer", 0, &[f32::MAX; 1024])?;
        for buffer in [stepped, optimizer.read("w", "momentum_buffer", ..)?] {
            relatively_close("the momentum", &buffer, &[3.4e38; 1024], 0.07)?;
        }
    }
    Ok(())
}

fn a_small_decay_holds_on_average(device: &Device) -> Result<()> {
    const LEN: usize = 16_384;
    let rule = AdamW::new().lr(1e-4).weight_decay(1e-4);
    let start: Vec<_> = uniform(0, LEN).iter().map(|x| 0.75 + 0.05 * x).collect();
    let mut optimizer = Optimizer::new(device, rule, Options::new())?;
    let mut undecayed = Tensor::new(&start);
    optimizer.add([Parameter::owned("w", &start)])?;
    for seed in 1..=500 {
        let grad = uniform(seed, LEN);
        optimizer.step([&Buffer::from_slice(device, &grad)?])?;
        undecayed.advance(&rule.weight_decay(0.0).into(), &grad, 1.0);
    }
    let weights = optimizer.read("w", "weights", ..)?;
    let lost: f64 =
        undecayed.weights.iter().zip(weights).map(|(want, got)| want - f64::from(got)).sum();
    relatively_close("the mean decay", &[(lost / LEN as f64) as f32], &[500.0 * 1e-8 * 0.75], 0.02)
}

fn packed_adam_shows_a_broken_weight_when_huge_is_off(device: &Device) -> Result<()> {
    let weights = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1.0];
    let stepped = |settings: Settings, max| -> Result<Vec<f32>> {
        let settings = settings.columns(0..1, Column::new().lr(0.01).min(None).max(max));
        Ok(packed_adam_run(device, &settings, 1, Input::row_major(4, &weights, &[0.0; 4]))?.0)
    };
    let off = Settings::new().huge(None);
    let nan = f64::NAN;
    let infinity = f64::INFINITY;
    relatively_close(
        "with no limit",
        &stepped(off.clone(), None)?,
        &[nan, infinity, -infinity, 1.0],
        0.0,
    )?;
    relatively_close("with a bound", &stepped(off, Some(2.0))?, &[nan, 2.0, -infinity, 1.0], 0.0)?;
    relatively_close("with huge on", &stepped(Settings::new(), None)?, &[0.0, 0.0, 0.0, 1.0], 0.0)
}
