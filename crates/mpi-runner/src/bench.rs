//! What sharding costs: the step of GPT-2 beside a plain optimizer's, both clipped.

use std::time::{Duration, Instant};

use anyhow::Result;
use cubestep::{AdamW, Buffer, Options, Parameter};
use cubestep_mpi::{Config, Tensor};

use crate::Rank;

/// The median of five samples. All ranks must take the same number of steps, so that number is fixed.
fn time(rank: &Rank, name: &str, mut step: impl FnMut() -> Result<()>) -> Result<()> {
    let steps = if rank.count == 1 { 40 } else { 1 };
    let mut sample = || {
        let start = Instant::now();
        (0..steps).try_for_each(|_| step())?;
        rank.device.sync()?;
        anyhow::Ok(start.elapsed() / steps)
    };
    sample()?;
    let mut samples = (0..5).map(|_| sample()).collect::<Result<Vec<Duration>>>()?;
    samples.sort();
    if rank.own == 0 {
        println!("gpt2 {name:<22} {:>11.1} µs", samples[2].as_secs_f64() * 1e6);
    }
    Ok(())
}

pub fn run(rank: &Rank) -> Result<()> {
    let (lengths, options) = (cubestep_bench::gpt2(), Options::new().max_grad_norm(1.0));
    let filled = |value: f32| {
        lengths
            .iter()
            .map(|&len| Buffer::filled(&rank.device, len, value))
            .collect::<Result<Vec<_>, _>>()
    };
    let (weights, grads) = (filled(0.5)?, filled(0.25)?);
    let names: Vec<_> = (0..lengths.len()).map(|index| index.to_string()).collect();
    let tensors = || names.iter().zip(&weights);

    let mut plain = cubestep::Optimizer::new(&rank.device, AdamW::new(), options)?;
    plain.add(tensors().map(|(name, weights)| Parameter::adopted(name, weights)))?;
    time(rank, "plain_step", || Ok(plain.step(&grads)?))?;
    time(rank, "plain_step_and_report", || {
        Ok(plain.step(&grads).and_then(|()| plain.report()).map(drop)?)
    })?;
    drop(plain);

    let config = Config::new(AdamW::new()).options(options).transport(rank.transport);
    let mut sharded = config.init(
        &rank.world,
        &rank.device,
        tensors().map(|(name, weights)| Tensor::new(name, weights)),
    )?;
    time(rank, "queue_step", || {
        Ok(sharded.hand_over(names.iter().zip(&grads)).and_then(|()| sharded.queue_step())?)
    })?;
    time(rank, "step", || Ok(sharded.step(&grads).map(drop)?))
}
