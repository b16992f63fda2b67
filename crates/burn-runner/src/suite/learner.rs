//! Training with Burn's `Learner`: its numbers, its checkpoints, and the runs that must stop.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::train::SupervisedTraining;
use burn::train::checkpoint::KeepLastNCheckpoints;
use cubestep_burn::{AdamW, Config, LossScale, Optimizer, Options, Sgd, WithOptimizer};
use cubestep_tests::compare::{equal, same_bits};

use super::models::Mixed;
use super::training::all_close;
use super::{Case, list, parameters};

pub const CASES: &[Case] = list![
    a_learner_trains_as_a_loop_does,
    a_learners_checkpoint_resumes_with_the_same_bits,
    a_checkpoint_with_no_state_needs_a_load,
    a_step_that_cannot_be_right_stops_the_run,
];

struct First;

impl Batcher<u64, u64> for First {
    fn batch(&self, items: Vec<u64>, _: &Device) -> u64 {
        items[0]
    }
}

/// Epochs of four batches, with a checkpoint in `folder` after each.
fn training(
    device: &Device,
    folder: &Path,
    epochs: usize,
) -> SupervisedTraining<WithOptimizer<Mixed>> {
    let loader = || {
        DataLoaderBuilder::new(First)
            .batch_size(1)
            .set_device(device.clone())
            .build(InMemDataset::new((0..4).collect()))
    };
    SupervisedTraining::new(folder, loader(), loader())
        .num_epochs(epochs)
        .with_application_logger(None)
        .with_checkpointing_strategy(KeepLastNCheckpoints::new(2))
        .with_default_checkpointers()
}

fn scheduler() -> Result<ModuleLrScheduler> {
    CosineAnnealingLrSchedulerConfig::new(0.01, 8).init().map_err(anyhow::Error::msg)
}

fn clipped(device: &Device) -> Result<Optimizer> {
    Ok(Config::new(AdamW::new().eps(1e-5))
        .options(Options::new().max_grad_norm(0.1))
        .init(&Mixed::new(device))?)
}

fn launch(
    device: &Device,
    training: SupervisedTraining<WithOptimizer<Mixed>>,
    optim: Optimizer,
) -> Result<WithOptimizer<Mixed>> {
    let result = training.launch(optim.into_learner(Mixed::new(device), scheduler()?));
    ensure!(result.error.is_none(), "the learner failed: {:?}", result.error);
    Ok(result.model)
}

/// `run` panics with a message that contains `reason`.
fn stops<T>(run: impl FnOnce() -> T, reason: &str) -> Result<()> {
    let Err(panic) = catch_unwind(AssertUnwindSafe(run)) else { bail!("the run did not stop") };
    let message = panic.downcast_ref::<String>();
    ensure!(
        message.is_some_and(|message| message.contains(reason)),
        "the run stopped with {message:?}"
    );
    Ok(())
}

fn a_learner_trains_as_a_loop_does(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let trained = launch(device, training(device, folder.path(), 2), clipped(device)?)?;
    equal("the step count", trained.optimizer().inner().step_count("linear.bias")?, 8)?;

    let (mut optim, mut scheduler, mut model) =
        (clipped(device)?, scheduler()?, Mixed::new(device));
    for step in 0..8 {
        let grads = model.grads(step % 4);
        model = optim.step(scheduler.step(), model, grads);
    }
    all_close(&trained.into_model(), &model, 1e-6)
}

fn a_learners_checkpoint_resumes_with_the_same_bits(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let straight = launch(device, training(device, folder.path(), 2), clipped(device)?)?;
    let resuming = || training(device, folder.path(), 2).checkpoint(1);
    let resumed = launch(device, resuming(), clipped(device)?)?;
    equal("the step count", resumed.optimizer().inner().step_count("linear.bias")?, 8)?;
    same_bits("the weights", &parameters(&resumed).concat(), &parameters(&straight).concat())?;

    let other_rule = Config::new(Sgd::new()).init(&Mixed::new(device))?;
    stops(|| launch(device, resuming(), other_rule), "is \"adamw\", not \"sgd\"")
}

/// Release 0.1.0 gave its `Learner` an SGD that never stepped, and had users save the state themselves.
fn a_checkpoint_with_no_state_needs_a_load(device: &Device) -> Result<()> {
    let (folder, other) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let file = folder.path().join("optimizer.safetensors");
    launch(device, training(device, folder.path(), 1), clipped(device)?)?
        .optimizer()
        .save(&file)?;
    SgdConfig::new().init().save(folder.path().join("checkpoint/optim-1.bpk"))?;
    let resuming = || training(device, folder.path(), 2).checkpoint(1);
    stops(|| launch(device, resuming(), clipped(device)?), "has no state")?;

    let mut optim = clipped(device)?;
    optim.load(&file)?;
    let resumed = launch(device, resuming(), optim)?;
    let straight = launch(device, training(device, other.path(), 2), clipped(device)?)?;
    same_bits("the weights", &parameters(&resumed).concat(), &parameters(&straight).concat())?;
    let again = launch(device, training(device, folder.path(), 3).checkpoint(2), clipped(device)?)?;
    equal("the step count", again.optimizer().inner().step_count("linear.bias")?, 12)
}

fn a_step_that_cannot_be_right_stops_the_run(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let learner = clipped(device)?.into_learner(Mixed::new(device), -1.0);
    stops(|| training(device, folder.path(), 1).launch(learner), "lr")?;
    let scaled = Config::new(AdamW::new()).options(Options::new().loss_scale(LossScale::Dynamic));
    let scaled = scaled.init(&Mixed::new(device))?;
    stops(|| launch(device, training(device, folder.path(), 1), scaled), "dynamic loss scale")
}
