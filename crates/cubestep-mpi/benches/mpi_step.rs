//! What sharding costs: the step of GPT-2 beside a plain optimizer's, both clipped.

#[path = "../tests/mpi/rank.rs"]
mod rank;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use cubestep::{AdamW, Buffer, Options, Parameter};
use cubestep_mpi::{Config, Tensor};
use cubestep_tests::ranks::mpirun;

use rank::{Rank, RankOptions};

/// Time the sharded step of GPT-2, and a plain optimizer's clipped step
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    options: RankOptions,
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=64))]
    ranks: u32,
    /// `cargo bench` passes this
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if args.options.as_rank.is_some() {
        return args.options.work_as_rank(measure);
    }
    let mut rank_args: Vec<_> = std::env::args_os().skip(1).collect();
    rank_args.push(format!("--as-rank={}", args.ranks).into());
    let status = mpirun(args.ranks, &rank_args)?.status().context("mpirun did not start")?;
    ensure!(status.success(), "mpirun ended with {status}");
    Ok(())
}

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

fn measure(rank: &Rank) -> Result<()> {
    let lengths = cubestep_bench::gpt2();
    let options = Options::new().max_grad_norm(1.0);
    let filled = |value: f32| {
        lengths
            .iter()
            .map(|&len| Buffer::filled(&rank.device, len, value))
            .collect::<Result<Vec<_>, _>>()
    };
    let weights = filled(0.5)?;
    let grads = filled(0.25)?;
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
