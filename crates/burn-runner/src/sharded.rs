//! The demo's network, data-parallel. Rank 0 also checks the first steps against an optimizer that has all the digits.

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::prelude::*;
use cubestep::DType;
use cubestep_burn::cubestep_mpi::Transport;
use cubestep_burn::cubestep_mpi::mpi::{self, topology::SimpleCommunicator, traits::*};
use cubestep_burn::{AdamW, OptimizerConfig, Options, Selector};
use cubestep_examples::demo::{digits, is_shown, status};
use cubestep_tests::compare::{close, refused, same_bits};
use cubestep_tests::oracle::widen;

use crate::digits::{Network, batch, check_accuracy};
use crate::suite::{parameters, values};

/// The steps that rank 0 checks.
const COMPARED: u32 = 3;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=64))]
    ranks: u32,
    #[arg(long, default_value_t = 100)]
    steps: u32,
    /// Send gradients and weights by NCCL, on the backend cuda
    #[arg(long)]
    nccl: bool,
    /// Be one of the ranks that `mpirun` has started
    #[arg(long, hide = true)]
    as_rank: bool,
}

pub fn run(device: &Device, args: &Args) -> Result<()> {
    if !args.as_rank {
        let again: Vec<OsString> =
            std::env::args_os().skip(1).chain(["--as-rank".into()]).collect();
        let status = cubestep_tests::ranks::mpirun(args.ranks, &again)?
            .status()
            .context("mpirun did not start")?;
        ensure!(status.success(), "mpirun ended with {status}");
        return Ok(());
    }
    let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled)
        .context("MPI has been started already")?;
    if let Err(error) = train(&universe.world(), device, args) {
        // The others may be waiting for this rank.
        eprintln!("error: {error:#}");
        universe.world().abort(1);
    }
    Ok(())
}

fn train(world: &SimpleCommunicator, device: &Device, args: &Args) -> Result<()> {
    let (own, count) = (world.rank() as usize, world.size() as usize);
    ensure!(count == args.ranks as usize, "the world's size is {count}, not {}", args.ranks);
    let (train, test) = digits()?;
    let train = &train[..train.len() / count * count];
    let (ours, all, test) = (
        batch(&train[own * train.len() / count..][..train.len() / count], device),
        batch(train, device),
        batch(&test, device),
    );
    let cross_entropy = CrossEntropyLossConfig::new().init(device);
    let loss_of = |model: &Network, (pixels, labels): &(Tensor<2>, Tensor<1, Int>), step| {
        let forward = if step <= COMPARED { Network::forward_in_f32 } else { Network::forward };
        cross_entropy.forward(forward(model, pixels.clone()), labels.clone())
    };
    let outputs = |model: &Network| values(&model.forward_in_f32(test.0.clone()));

    let rule = AdamW::new().eps(1e-4);
    let config = OptimizerConfig::new(rule).options(Options::new().max_grad_norm(1.0)).group_by(
        "biases",
        rule.weight_decay(0.0),
        Selector::RankBelow(2),
    );
    let (mut model, transport) = (
        Network::new(device),
        if args.nccl { Transport::Nccl(DType::F32) } else { Transport::Host },
    );
    let mut optim =
        config.clone().init_sharded(&mut model, world, |config| config.transport(transport))?;
    // Its first step in place gives this clone weights of its own.
    let (mut whole, mut plain) = (model.clone(), config.init(&model)?);

    for step in 1..=args.steps {
        if own == 0 && step <= COMPARED {
            let grads = loss_of(&whole, &all, step).backward();
            plain.step_in_place(0.02, &mut whole, grads)?;
        }
        let loss = loss_of(&model, &ours, step);
        let report = optim.step(0.02, &mut model, loss.backward())?;
        if own == 0 && step == COMPARED {
            close("the outputs", &outputs(&model), &widen(&outputs(&whole)), 1e-3)?;
        }
        if own == 0 && is_shown(step) {
            println!("{}", status(step, loss.into_scalar(), &report));
        }
    }

    // The last rank's mistake is an error on all.
    let mut given = if own + 1 == count { Network::new(device) } else { model.clone() };
    let grads = loss_of(&given, &ours, args.steps).backward();
    refused(optim.step(0.02, &mut given, grads), "is new or has been replaced")?;
    let got = parameters(&model).concat();
    let mut of_first = got.clone();
    world.process_at_rank(0).broadcast_into(&mut of_first[..]);
    same_bits("the weights", &got, &of_first)?;
    if own == 0 { check_accuracy(model.forward(test.0), test.1) } else { Ok(()) }
}
