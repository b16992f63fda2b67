//! Training with Burn's `Learner`: its numbers, its checkpoints, its devices, and the runs that must stop.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::ParamGroup;
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::tensor::DeviceKind;
use burn::tensor::distributed::{DistributedConfig, ReduceOperation};
use burn::train::checkpoint::KeepLastNCheckpoints;
use burn::train::{
    ExecutionStrategy, InferenceStep, Learner, LearnerModel, MultiDeviceOptim, SupervisedTraining,
    TrainStep,
};
use cubestep_burn::{AdamW, Config, LossScale, Optimizer, Options, Sgd, WithOptimizer};
use cubestep_tests::compare::{close, equal};

use super::models::{Normed, Small};
use super::{
    Case, all_close, burns_settings, fails, list, resume_in_a_new_process, same_weights, settings,
};

pub const CASES: &[Case] = list![
    a_learner_trains_as_with_burns_adamw,
    a_learner_trains_as_a_loop_does,
    a_learner_resumes_in_a_new_process,
    a_learner_resumes_with_its_programs_settings,
    a_learner_takes_over_the_checkpoint_of_burns_adamw,
    a_loop_takes_over_a_learners_checkpoint,
    a_checkpoint_with_no_state_needs_a_load,
    the_scaler_of_an_earlier_run_scales_by_1,
    a_step_that_cannot_be_right_stops_the_run,
    the_loss_scale_and_the_metrics_follow_each_step,
    a_second_replica_is_refused_before_it_steps,
];

/// A model that the tests' batches fit.
pub trait Learnable:
    LearnerModel + TrainStep<Input = u64, Output = ()> + InferenceStep<Input = u64>
{
}

impl<M: LearnerModel + TrainStep<Input = u64, Output = ()> + InferenceStep<Input = u64>> Learnable
    for M
{
}

struct First;

impl Batcher<u64, u64> for First {
    fn batch(&self, items: Vec<u64>, _: &Device) -> u64 {
        items[0]
    }
}

pub fn training_on<M: Learnable>(
    device: &Device,
    folder: &Path,
    batches: &[u64],
) -> SupervisedTraining<M> {
    let loader = || {
        DataLoaderBuilder::new(First)
            .batch_size(1)
            .set_device(device.clone())
            .build(InMemDataset::new(batches.to_vec()))
    };
    SupervisedTraining::new(folder, loader(), loader())
        .with_application_logger(None)
        .with_checkpointing_strategy(KeepLastNCheckpoints::new(2))
        .with_default_checkpointers()
}

/// Epochs of four batches, with a checkpoint in `folder` after each.
pub fn training<M: Learnable>(
    device: &Device,
    folder: &Path,
    epochs: usize,
) -> SupervisedTraining<M> {
    training_on(device, folder, &[0, 1, 2, 3]).num_epochs(epochs)
}

/// A rate that falls, and another for the head, which no group of the optimizer mirrors.
pub fn scheduler() -> Result<ModuleLrScheduler> {
    let cosine =
        CosineAnnealingLrSchedulerConfig::new(0.01, 8).init().map_err(anyhow::Error::msg)?;
    Ok(cosine.with_group(ParamGroup::from_predicate("head"), 0.02))
}

pub fn plain(model: &impl Module) -> Result<Optimizer> {
    Ok(Config::new(settings()).init(model)?)
}

pub fn clipped(model: &impl Module) -> Result<Optimizer> {
    Ok(Config::new(settings()).options(Options::new().max_grad_norm(0.1)).init(model)?)
}

pub fn run<M: Learnable>(training: SupervisedTraining<M>, learner: Learner<M>) -> Result<M> {
    let result = training.launch(learner);
    ensure!(result.error.is_none(), "the learner failed: {:?}", result.error);
    Ok(result.model)
}

pub fn launch<M: Learnable>(
    training: SupervisedTraining<WithOptimizer<M>>,
    model: M,
    optimizer: impl FnOnce(&M) -> Result<Optimizer>,
) -> Result<WithOptimizer<M>> {
    run(training, optimizer(&model)?.into_learner(model, scheduler()?))
}

pub fn launch_burns(training: SupervisedTraining<Small>, model: Small) -> Result<Small> {
    run(training, Learner::new(model, burns_settings().init(), scheduler()?))
}

/// `run` panics with a message that contains `reason`.
pub fn stops<T>(run: impl FnOnce() -> T, reason: &str) -> Result<()> {
    let Err(panic) = catch_unwind(AssertUnwindSafe(run)) else { bail!("the run did not stop") };
    let message = panic.downcast_ref::<String>();
    ensure!(
        message.is_some_and(|message| message.contains(reason)),
        "the run stopped with {message:?}"
    );
    Ok(())
}

/// wgpu has a software GPU as two devices. Where there is a real GPU, this is that GPU again.
fn second_device(device: &Device) -> Result<Device> {
    let is_software = plain(&Small::new(device))?.inner().device().to_string().contains("llvmpipe");
    Ok(if is_software { Device::wgpu(DeviceKind::Cpu).autodiff() } else { device.clone() })
}

/// With accumulation, and with each strategy for two devices.
fn a_learner_trains_as_with_burns_adamw(device: &Device) -> Result<()> {
    let second = second_device(device)?;
    let strategies =
        [None, Some(MultiDeviceOptim::OptimMainDevice), Some(MultiDeviceOptim::OptimSharded)];
    for (strategy, accumulation) in
        strategies.into_iter().flat_map(|strategy| [(strategy, 1), (strategy, 3)])
    {
        let folder = tempfile::tempdir()?;
        let ours = training(device, folder.path(), 2).grads_accumulation(accumulation);
        // Each of two devices takes half of the batches, and a step has the sum of their gradients.
        let (ours, theirs) = match strategy {
            Some(strategy) => (
                ours.with_training_strategy(
                    ExecutionStrategy::multi(vec![device.clone(), second.clone()], strategy).into(),
                ),
                training_on(device, folder.path(), &[0, 2, 1, 3])
                    .num_epochs(2)
                    .grads_accumulation(2 * accumulation),
            ),
            None => (ours, training(device, folder.path(), 2).grads_accumulation(accumulation)),
        };
        let ours = launch(ours, Small::new(device), plain)?;
        let theirs = launch_burns(theirs, Small::new(device))?;
        ensure!(all_close(&ours, &Small::new(device), 1e-2).is_err(), "the weights hardly moved");
        all_close(&ours, &theirs, 1e-5).with_context(|| format!("{strategy:?}, {accumulation}"))?;
    }
    Ok(())
}

fn a_learner_trains_as_a_loop_does(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let trained = launch(training(device, folder.path(), 2), Normed::new(device), clipped)?;
    equal("the step count", trained.optimizer().inner().step_count("conv.weight")?, 8)?;

    let mut scheduler = scheduler()?;
    let mut model = Normed::new(device);
    let mut optim = clipped(&model)?;
    for step in 0..8 {
        let grads = model.grads(step % 4);
        model = optim.step(scheduler.step(), model, grads);
    }
    all_close(&trained.into_model(), &model.valid(), 1e-5)
}

/// Takes the second epoch of the runs that [`a_learner_resumes_in_a_new_process`] stopped, and saves their models.
pub fn resume(device: &Device, folder: &Path) -> Result<()> {
    fn go_on<M: Learnable>(
        device: &Device,
        folder: &Path,
        model: M,
        new: fn(&M) -> Result<Optimizer>,
    ) -> Result<()> {
        Ok(launch(training(device, folder, 2).checkpoint(1), model, new)?
            .save_file(folder.join("resumed.bpk"))?)
    }
    go_on(device, &folder.join("plain"), Small::new(device), plain)?;
    go_on(device, &folder.join("clipped"), Small::new(device), clipped)?;
    go_on(device, &folder.join("normed"), Normed::new(device), clipped)
}

fn a_learner_resumes_in_a_new_process(device: &Device) -> Result<()> {
    fn stop<M: Learnable>(
        device: &Device,
        folder: &Path,
        model: impl Fn() -> M,
        new: fn(&M) -> Result<Optimizer>,
    ) -> Result<M> {
        launch(training(device, folder, 1), model(), new)?;
        Ok(launch(training(device, tempfile::tempdir()?.path(), 2), model(), new)?.into_model())
    }
    let folder = tempfile::tempdir()?;
    let own = |name: &str| folder.path().join(name);
    let smalls = [
        ("plain", stop(device, &own("plain"), || Small::new(device), plain)?),
        ("clipped", stop(device, &own("clipped"), || Small::new(device), clipped)?),
    ];
    let normed = stop(device, &own("normed"), || Normed::new(device), clipped)?;
    resume_in_a_new_process(device, "learner", folder.path())?;
    for (name, straight) in smalls {
        same_weights(&Small::new(device).try_load_file(own(name).join("resumed.bpk"))?, &straight)?;
    }
    // Each process tunes the kernels of this model's passes anew.
    all_close(&Normed::new(device).try_load_file(own("normed").join("resumed.bpk"))?, &normed, 1e-5)
}

fn a_learner_resumes_with_its_programs_settings(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    launch(training(device, folder.path(), 1), Small::new(device), plain)?;
    let resuming = || training(device, folder.path(), 2).checkpoint(1);
    let resumed = launch(resuming(), Small::new(device), |model| {
        Ok(Config::new(settings().eps(0.5)).init(model)?)
    })?;
    let optim = resumed.optimizer();
    equal(
        "eps and the step count",
        (optim.inner().group::<AdamW>("default")?.eps, optim.inner().step_count("head.bias")?),
        (0.5, 8),
    )?;
    stops(
        || launch(resuming(), Small::new(device), |model| Ok(Config::new(Sgd::new()).init(model)?)),
        "is \"adamw\", not \"sgd\"",
    )
}

fn a_learner_takes_over_the_checkpoint_of_burns_adamw(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let other = tempfile::tempdir()?;
    launch_burns(training(device, folder.path(), 1), Small::new(device))?;
    launch(training(device, folder.path(), 2).checkpoint(1), Small::new(device), plain)?;
    let resumed =
        launch(training(device, folder.path(), 3).checkpoint(2), Small::new(device), plain)?;
    all_close(&resumed, &launch_burns(training(device, other.path(), 3), Small::new(device))?, 1e-5)
}

fn a_loop_takes_over_a_learners_checkpoint(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let trained = launch(training(device, folder.path(), 1), Small::new(device), clipped)?;
    let mut optim = clipped(&Small::new(device))?;
    optim.import_burn(folder.path().join("checkpoint/optim-1.bpk"))?;
    let state = |optim: &Optimizer| {
        let inner = optim.inner();
        anyhow::Ok((inner.step_count("head.bias")?, inner.read("head.bias", "exp_avg", ..)?))
    };
    equal("the state", state(&optim)?, state(&trained.optimizer())?)
}

fn the_scaler_of_an_earlier_run_scales_by_1(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut model = Small::new(device);
    let optim = scaled(&model)?;
    model.scaler = optim.scaler();
    let model = launch(training(device, folder.path(), 1), model, |_| Ok(optim))?.into_model();
    let loss = model.scaler.scale(Tensor::<1>::ones([1], device));
    equal("the scaled loss", loss.into_scalar::<f32>(), 1.0)
}

/// Release 0.1.0 gave its `Learner` an SGD that never stepped, and had users save the state themselves.
fn a_checkpoint_with_no_state_needs_a_load(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let other = tempfile::tempdir()?;
    let file = folder.path().join("optimizer.safetensors");
    let new = || Small::new(device);
    launch(training(device, folder.path(), 1), new(), clipped)?
        .optimizer()
        .inner()
        .save(&file, &Default::default())?;
    SgdConfig::new().init().save(folder.path().join("checkpoint/optim-1.bpk"))?;
    let resuming = || training(device, folder.path(), 2).checkpoint(1);
    stops(|| launch(resuming(), new(), clipped), "has no state")?;

    // A clone of the learner keeps the placeholder's state alive.
    let learner = clipped(&new())?.into_learner(new(), 0.01);
    stops(|| resuming().launch(learner.clone()), "has no state")?;

    let resumed = launch(resuming(), new(), |model| {
        let mut optim = clipped(model)?;
        optim.load(&file)?;
        Ok(optim)
    })?;
    same_weights(&resumed, &launch(training(device, other.path(), 2), new(), clipped)?)?;
    let again = launch(training(device, folder.path(), 3).checkpoint(2), new(), clipped)?;
    equal("the step count", again.optimizer().inner().step_count("head.bias")?, 12)
}

fn scaled(model: &Small) -> Result<Optimizer> {
    Ok(Config::new(settings())
        .options(Options::new().loss_scale(LossScale::Dynamic))
        .init(model)?)
}

fn a_step_that_cannot_be_right_stops_the_run(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    // The run's only step is also its last.
    let learner = clipped(&Small::new(device))?.into_learner(Small::new(device), -1.0);
    stops(|| training_on(device, folder.path(), &[0]).launch(learner), "lr")?;
    stops(
        || launch(training(device, folder.path(), 1), Small::new(device), scaled),
        "not multiplied by this optimizer's loss scale",
    )
}

/// The value of each batch in the log of a metric of the first epoch.
fn logged(folder: &Path, metric: &str) -> Result<Vec<Option<f32>>> {
    let log = std::fs::read_to_string(folder.join(format!("train/epoch-1/{metric}.log")))?;
    Ok(log.lines().map(|line| line.strip_suffix(",1")?.parse().ok()).collect())
}

fn the_loss_scale_and_the_metrics_follow_each_step(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut model = Small::new(device);
    fails(plain(&model)?.gradient_norm_metric(), "measure nothing")?;
    let optim = scaled(&model)?;
    let batches = [0, 1, Small::OVERFLOW, 2, 3, 4];
    model.scaler = optim.scaler();
    let training = training_on(device, folder.path(), &batches)
        .grads_accumulation(2)
        .metric_train_numeric(optim.gradient_norm_metric()?)
        .metric_train_numeric(optim.loss_scale_metric()?)
        .metric_train_numeric(optim.skipped_steps_metric()?)
        .summary();
    let trained = launch(training, model, |_| Ok(optim))?;

    // The same steps with no loss scale, of which the second is left out.
    let mut model = Small::new(device);
    let mut scheduler = scheduler()?;
    let mut norms = Vec::new();
    let mut optim =
        Config::new(settings()).options(Options::new().skip_nonfinite()).init(&model)?;
    for pair in batches.chunks(2) {
        let lr = scheduler.step();
        if pair[0] != Small::OVERFLOW {
            let grads = GradientsParams::from_grads(
                (model.loss(pair[0]) + model.loss(pair[1])).backward(),
                &model,
            );
            model = optim.step(lr, model, grads);
            norms.extend(optim.report()?.norm.map(f64::from));
        }
    }
    all_close(&trained, &model, 1e-6)?;
    let values = |metric| {
        logged(folder.path(), metric).map(|log| log.into_iter().flatten().collect::<Vec<_>>())
    };
    close("the norms", &values("Gradient_Norm")?, &norms, 1e-5)?;
    equal("the scales", values("Loss_Scale")?, vec![65_536.0, 32_768.0, 32_768.0])?;
    equal("the skips", values("Skipped_Steps")?, vec![0.0, 1.0, 1.0])
}

fn a_second_replica_is_refused_before_it_steps(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let model = Small::new(device);
    let config = DistributedConfig { all_reduce_op: ReduceOperation::Mean };
    let strategy = ExecutionStrategy::ddp(vec![device.clone(), second_device(device)?], config);
    let learner = plain(&model)?.into_learner(model, 0.01);
    let shared = learner.model();
    stops(
        || {
            training(device, folder.path(), 1)
                .with_training_strategy(strategy.into())
                .launch(learner)
        },
        "distributed data parallel training is not",
    )?;
    equal("the step count", shared.optimizer().inner().step_count("head.bias")?, 0)
}
