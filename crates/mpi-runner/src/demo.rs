//! The demo, data-parallel: each rank has some of the digits, and some of the optimizer's state.

use anyhow::Result;
use cubestep::Buffer;
use cubestep_examples::demo::network::{self, NAMES};
use cubestep_examples::demo::{self, GROUPS, Outcome, Run, STEPS};
use cubestep_mpi::mpi::collective::SystemOperation;
use cubestep_mpi::mpi::traits::*;
use cubestep_mpi::{Config, Tensor};

use crate::Rank;

pub fn run(&Rank { ref world, own, count, ref device, transport }: &Rank, run: Run) -> Result<()> {
    let (train, test) = demo::digits()?;
    let ours = &train[train.len() * own / count..train.len() * (own + 1) / count];
    // The optimizer takes the mean over the ranks, whose numbers of digits may differ by one.
    let weight = (ours.len() * count) as f32 / train.len() as f32;
    let upload = |tensors: network::Weights| -> Result<Vec<_>, _> {
        tensors.iter().map(|values| Buffer::from_f32(device, run.choice.dtype(), values)).collect()
    };

    let (weights, [rule, for_biases]) =
        (upload(network::initial_weights(run.seed))?, demo::adamw());
    let tensors = NAMES
        .iter()
        .zip(&weights)
        .map(|(name, weights)| Tensor::new(name, weights).group(demo::group_of(name)));
    let config =
        Config::new(rule).options(run.options()).group(GROUPS[1], for_biases).transport(transport);
    let mut optimizer = config.init(world, device, tensors)?;
    println!(
        "rank {own}: {} digits, and {} bytes of state on {device}",
        ours.len(),
        optimizer.local().footprint().state
    );

    let mut loss = f32::NAN;
    for step in 1..=STEPS {
        let (own_loss, mut grads) = network::backward(&demo::download(&weights)?, ours);
        grads.iter_mut().flatten().for_each(|grad| *grad *= weight);
        GROUPS
            .iter()
            .try_for_each(|group| optimizer.set_lr(group, rule.lr * demo::schedule(step)))?;
        let report = optimizer.step(&upload(grads)?)?;
        world.all_reduce_into(
            &(own_loss * weight / count as f32),
            &mut loss,
            SystemOperation::sum(),
        );
        if own == 0 && demo::is_shown(step) {
            println!("{}", demo::status(step, loss, &report));
        }
    }
    let accuracy = network::accuracy(&demo::download(&weights)?, &test);
    if own == 0 { Outcome { accuracy, loss }.conclude() } else { Ok(()) }
}
