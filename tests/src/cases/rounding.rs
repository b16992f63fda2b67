//! What rounding must keep: small updates, slow decays, second moments, and its own bits.

use anyhow::Result;
use cubestep::{AdamW, Buffer, DType, Device, Optimizer, Options, Parameter, Rounding, Sgd, TILE};

use super::choices::{Choice, HALF, LEAST, MASTER, PLAIN, for_each};
use super::model::same_state;
use super::smallest;
use crate::compare::{expect, relatively_close, same_bits};
use crate::data::uniform;
use crate::halves::{HALVES, rounded, spacing};
use crate::oracle::{Tensor, widen};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    ten_thousand_small_updates_add_up,
    f16_rounds_stochastically_where_it_is_subnormal_too,
    weights_are_the_nearest_to_their_master,
    a_slow_decay_does_not_stall,
    a_second_moment_never_rounds_to_zero,
    narrow_state_keeps_the_arithmetic_of_f32,
    the_bits_do_not_depend_on_the_launch,
    the_bits_depend_on_the_seed_the_tensor_and_the_step,
];

fn mean(values: &[f32]) -> f32 {
    (widen(values).iter().sum::<f64>() / values.len() as f64) as f32
}

/// The weights after `steps` steps of SGD that each add `updates` to `start`.
fn pushed(
    device: &Device,
    choice: Choice,
    start: f32,
    updates: &[f32],
    steps: u32,
) -> Result<Vec<f32>> {
    let rule = Sgd::new().lr(1.0).maximize(true);
    let mut optimizer = Optimizer::new(device, rule, Options::new().precision(choice.precision()))?;
    optimizer.add([Parameter::owned("w", &vec![start; updates.len()]).dtype(choice.weights)])?;
    let recording = optimizer.record([&Buffer::from_slice(device, updates)?])?;
    (0..steps).try_for_each(|_| optimizer.replay(&recording))?;
    Ok(optimizer.weights("w")?.read_f32()?)
}

fn ten_thousand_small_updates_add_up(device: &Device) -> Result<()> {
    let update = spacing(DType::Bf16) / 100.0;
    for choice in [MASTER, HALF] {
        let weights = pushed(device, choice, 1.0, &[update as f32; TILE], 10_000)?;
        relatively_close("the distance", &[mean(&weights) - 1.0], &[10_000.0 * update], 0.01)?;
        if choice.rounding == Rounding::Stochastic {
            // Independent draws make each weight's count of jumps binomial.
            let jumps = weights.iter().map(|w| ((w - mean(&weights)) * 128.0).powi(2));
            relatively_close("the variance", &[mean(&jumps.collect::<Vec<_>>())], &[99.0], 0.12)?;
        }
    }
    Ok(())
}

fn f16_rounds_stochastically_where_it_is_subnormal_too(device: &Device) -> Result<()> {
    let choice = Choice { weights: DType::F16, ..HALF };
    for (start, update) in [(-1.5, 2f32.powi(-10) / 100.0), (0.0, 2f32.powi(-24) / 100.0)] {
        let weights = pushed(device, choice, start, &vec![update; 32 * TILE], 200)?;
        relatively_close(
            "the distance",
            &[mean(&weights) - start],
            &[200.0 * f64::from(update)],
            0.01,
        )?;
    }
    Ok(())
}

fn weights_are_the_nearest_to_their_master(device: &Device) -> Result<()> {
    // Every fraction's edge and tie, at the exponents where f16 is subnormal, normal and infinite.
    let near = |bits: u32| {
        [0, 1, 0xfff, 0x1000, 0x1001, 0x1fff].map(|low| f32::from_bits(bits << 13 | low))
    };
    let mut values: Vec<_> = (100 << 10..145 << 10).flat_map(near).collect();
    values.iter_mut().step_by(7).for_each(|value| *value = -*value);
    values.extend([
        f32::MAX,
        f32::INFINITY,
        f32::NAN,
        f32::from_bits(0x7fff_ffff),
        f32::from_bits(u32::MAX),
    ]);
    for weights in HALVES {
        let got = pushed(device, Choice { weights, ..MASTER }, 0.0, &values, 1)?;
        relatively_close("the weights", &got, &widen(&rounded(weights, &values)), 0.0)?;
    }
    let nans = [0x7fc0_0000, 0x7fff_ffff, u32::MAX].map(f32::from_bits);
    let unbounded = [[f32::INFINITY, f32::NEG_INFINITY, 0.0], nans].concat();
    HALVES.into_iter().try_for_each(|weights| {
        let got = pushed(device, Choice { weights, ..HALF }, 0.0, &unbounded, 1)?;
        relatively_close("the weights", &got, &widen(&unbounded), 0.0)
    })
}

fn a_slow_decay_does_not_stall(device: &Device) -> Result<()> {
    const STEPS: i32 = 300;
    let len = 8 * TILE;
    for (choice, beta2) in [(HALF, 0.999), (HALF, 0.9999), (LEAST, 0.999), (LEAST, 0.9999)] {
        let mut optimizer = choice.build(device, Options::new(), &[len])?;
        optimizer.set_group(Optimizer::DEFAULT_GROUP, AdamW::new().betas((0.9, beta2)))?;
        optimizer.write("t0", "exp_avg_sq", 0, &vec![1.25; len])?;
        // In each block, the largest stays where it is, some decay, and some grow.
        let grad: Vec<_> = (0..len).map(|i| [1.125, 0.0, 0.0, 1.5][i % 4]).collect();
        let recording = optimizer.record([&Buffer::from_f32(device, choice.grad, &grad)?])?;
        (0..STEPS).try_for_each(|_| optimizer.replay(&recording))?;
        let v = optimizer.read("t0", "exp_avg_sq", ..)?;
        for lane in [1, 3] {
            let own: Vec<_> = v.iter().skip(lane).step_by(4).copied().collect();
            let change = (f64::from(grad[lane]).powi(2) - 1.25) * (1.0 - beta2.powi(STEPS));
            relatively_close("the change of exp_avg_sq", &[mean(&own) - 1.25], &[change], 0.1)?;
        }
    }
    Ok(())
}

fn a_second_moment_never_rounds_to_zero(device: &Device) -> Result<()> {
    // Neighbours differ by up to 30 decades, some are zero, and some bursts have one sign.
    let sizes = uniform(1, TILE).into_iter().zip(uniform(2, TILE)).enumerate();
    let grad = sizes.map(|(i, (size, sign))| match i % 11 {
        0 => 0.0,
        _ => 10f32.powf(15.0 * size).copysign(if i < 1024 { 1.0 } else { sign }),
    });
    let grad = rounded(DType::Bf16, &grad.collect::<Vec<_>>());
    for choice in [HALF, LEAST] {
        let mut optimizer = choice.build(device, Options::new(), &[TILE])?;
        optimizer.step([&Buffer::from_f32(device, choice.grad, &grad)?])?;
        for _ in 0..3 {
            let [m, v] = ["exp_avg", "exp_avg_sq"].map(|array| optimizer.read("t0", array, ..));
            for ((m, v), g) in m?.into_iter().zip(v?).zip(&grad) {
                // In f32 the ratio is at most 0.1 / sqrt(0.001), or 3.2.
                let sound = (v > 0.0 || *g == 0.0) && m.abs() <= 5.0 * v.sqrt();
                expect(sound, || format!("a gradient of {g:e} left moments of {m:e} and {v:e}"))?;
            }
            optimizer.step([&Buffer::from_f32(device, choice.grad, &[0.0; TILE])?])?;
        }
    }
    Ok(())
}

/// Such a step has a root and a quotient of its own.
fn narrow_state_keeps_the_arithmetic_of_f32(device: &Device) -> Result<()> {
    let choice = Choice { moments: LEAST.moments, ..PLAIN };
    let mut grad: Vec<_> = uniform(1, 4 * TILE).iter().map(|x| 10f32.powf(16.0 * x)).collect();
    grad.extend([0.0, 1e30]);
    for eps in [0.0, 1e-8, 1.0] {
        let rule = AdamW::new().lr(1.0).eps(eps);
        let mut optimizer =
            Optimizer::new(device, rule, Options::new().precision(choice.precision()))?;
        optimizer.add([Parameter::zeros("w", grad.len())])?;
        optimizer.step([&Buffer::from_slice(device, &grad)?])?;
        let got = optimizer.read("w", "weights", ..)?;
        let mut want = Tensor::new(&vec![0.0; grad.len()]);
        want.advance(&rule.into(), &grad, 1.0);
        relatively_close("weights", &got[..4 * TILE], &want.weights[..4 * TILE], 2e-6)?;
        // Where the square is zero or overflows, the weight all but stays.
        expect(got[4 * TILE..].iter().all(|w| w.abs() < 1e-6), || {
            format!("the last weights are {:?}", &got[4 * TILE..])
        })?;
    }
    Ok(())
}

fn the_bits_do_not_depend_on_the_launch(device: &Device) -> Result<()> {
    let options = Options::new().seed(7);
    let len = 10 * TILE + 5;
    for_each(|choice| {
        let mut whole = choice.build(device, options, &[len, 3])?;
        let mut in_parts = choice.build(&smallest(device)?, options, &[len, 3])?;
        let mut shard = choice.empty(device, options)?;
        let start = uniform(0, len);
        shard.add([Parameter::owned("t0", &start[3 * TILE..])
            .dtype(choice.weights)
            .range_of(3 * TILE, len)])?;
        for optimizer in [&mut whole, &mut in_parts, &mut shard] {
            choice.train(optimizer, 0..3)?;
        }
        same_state(&in_parts, &whole)?;
        ["weights", "exp_avg", "exp_avg_sq"].into_iter().try_for_each(|array| {
            same_bits(array, &shard.read("t0", array, ..)?, &whole.read("t0", array, 3 * TILE..)?)
        })
    })?;

    let mut owned = LEAST.build(device, options, &[len])?;
    let mut adopted = LEAST.empty(device, options)?;
    let weights =
        Buffer::from_f32(device, LEAST.weights, &[&[0.0], &uniform(0, len)[..]].concat())?;
    adopted.add([Parameter::adopted("t0", &weights.slice(1..)?)])?;
    LEAST.train(&mut owned, 0..3)?;
    LEAST.train(&mut adopted, 0..3)?;
    same_state(&adopted, &owned)
}

fn the_bits_depend_on_the_seed_the_tensor_and_the_step(device: &Device) -> Result<()> {
    // Each weight lands halfway between two numbers, so which it takes is one random bit.
    let coins = |seed: u64, name: &str, step: u32| -> Result<Vec<f32>> {
        let options = Options::new().seed(seed).precision(HALF.precision());
        let mut optimizer = Optimizer::new(device, Sgd::new().lr(1.0).maximize(true), options)?;
        optimizer.add([Parameter::owned(name, &[1.0; 4 * TILE]).dtype(DType::Bf16)])?;
        optimizer.set_step_count(name, step)?;
        optimizer.step([&Buffer::filled(device, 4 * TILE, 1.0f32 / 256.0)?])?;
        Ok(optimizer.read(name, "weights", ..)?.iter().map(|w| (w - 1.0) * 256.0 - 1.0).collect())
    };
    let first = coins(0, "a", 0)?;
    let shifted = [1, 2, 4, 256, 1024, TILE].map(|by| [&first[by..], &first[..by]].concat());
    let others = [coins(1, "a", 0)?, coins(1 << 32, "a", 0)?, coins(0, "b", 0)?, coins(0, "a", 1)?];
    for (index, other) in others.iter().chain(&shifted).enumerate() {
        let correlation = mean(&first.iter().zip(other).map(|(a, b)| a * b).collect::<Vec<_>>());
        expect(correlation.abs() < 0.04, || format!("correlation {index} is {correlation}"))?;
    }
    same_bits("a second run", &coins(0, "a", 0)?, &first)
}
