//! Training with Burn's `Learner`.

mod carrier;
mod metric;
mod relay;
mod support;

use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock};
use std::thread::ThreadId;

use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor, Param};
use burn::optim::{GradientsParams, ModuleOptimizer, MultiGradientsParams};
use burn::tensor::{Device, Tensor};
use burn::train::{InferenceStep, Learner, LearnerModel, TrainOutput, TrainStep};
use cubestep::LossScale;

use crate::error::{Error, Result};
use crate::optimizer::{Optimizer, SummaryLog};
use crate::tensors::locked;
use crate::walk;
use carrier::Carrier;
pub use metric::OptimizerMetric;
use relay::Relay;
use support::or_stop;

/// A model that a `Learner` steps with cubestep's [`Optimizer`]. It has the model's own paths and record.
#[derive(Clone)]
pub struct WithOptimizer<M> {
    model: M,
    run: Arc<Run>,
}

/// What all clones of the model share.
struct Run {
    optimizer: Arc<Mutex<Optimizer>>,
    carrier: Carrier,
    relay: Relay,
    log: Arc<SummaryLog>,
    /// The thread of the one replica that distributed data parallel training may have.
    replica: OnceLock<ThreadId>,
    scale_check: Once,
}

impl Optimizer {
    /// A `Learner` that trains `model` with this optimizer.
    ///
    /// The learner's own checkpoints hold this optimizer's state. A learner's hooks cannot return an error, so the
    /// run panics with it if a step fails, or if the state cannot be read or restored. Burn itself reports a file that it
    /// cannot write, in the result's `error`.
    pub fn into_learner<M: LearnerModel>(
        self,
        model: M,
        scheduler: impl Into<ModuleLrScheduler>,
    ) -> Learner<WithOptimizer<M>> {
        let (log, optimizer) = (self.log.clone(), Arc::new(Mutex::new(self)));
        let ((carrier, burns), relay) =
            (Carrier::new(optimizer.clone()), Relay::new(optimizer.clone()));
        let run = Run {
            optimizer,
            carrier,
            relay,
            log,
            replica: OnceLock::new(),
            scale_check: Once::new(),
        };
        Learner::new(WithOptimizer { model, run: Arc::new(run) }, burns, scheduler)
    }
}

impl Run {
    /// Refuses gradients that the step would divide by a scale that the loss was never multiplied by.
    fn check_scaled(&self) -> Result {
        let optimizer = locked(&self.optimizer);
        match (optimizer.options().get_loss_scale(), optimizer.scale.take_was_read()) {
            (None, _) | (_, true) => {}
            // The model may know a fixed scale by itself.
            (Some(LossScale::Fixed(scale)), false) => self.scale_check.call_once(|| {
                eprintln!("cubestep: warning: the model does not use `scaler()`, so it must multiply its loss by {scale}");
            }),
            (Some(_), false) => return Err(Error::UnscaledLoss),
        }
        Ok(())
    }

    /// Refuses a second replica, which would step the same state.
    fn check_replica(&self, model: &impl Module) -> Result {
        struct AnyDistributed(bool);
        impl ModuleVisitor for AnyDistributed {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.0 |= param.is_require_grad() && param.is_distributed();
            }
        }
        let (mut distributed, thread) = (AnyDistributed(false), std::thread::current().id());
        model.visit(&mut distributed);
        match distributed.0 && *self.replica.get_or_init(|| thread) != thread {
            true => Err(Error::SeveralDevices),
            false => Ok(()),
        }
    }
}

impl<M> WithOptimizer<M> {
    /// The optimizer, which all clones share. The guard holds a lock, so drop the guard before you call this again.
    pub fn optimizer(&self) -> MutexGuard<'_, Optimizer> {
        locked(&self.run.optimizer)
    }

    /// The model.
    pub fn into_model(self) -> M {
        self.model
    }

    fn with(self, change: impl FnOnce(M) -> M) -> Self {
        Self { model: change(self.model), ..self }
    }
}

impl<M: Module> WithOptimizer<M> {
    /// Calls the model's `own` hook with an optimizer of Burn's that stands for cubestep's.
    fn optimize_with(
        self,
        burns: &mut ModuleOptimizer,
        lr: ModuleLearningRate,
        grads: GradientsParams,
        own: impl FnOnce(M, &mut ModuleOptimizer, ModuleLearningRate, GradientsParams) -> M,
    ) -> Self {
        let Self { model, run } = self;
        let earlier = locked(&run.optimizer).engine.take_failure();
        or_stop(earlier.and_then(|()| run.check_scaled()));
        or_stop(run.carrier.check_resumed(burns, &model));
        let model = walk::retie(or_stop(run.relay.optimize(model, lr, grads, own)));
        run.log.push(|| locked(&run.optimizer).summary());
        Self { model, run }
    }
}

impl<M: Module> Module for WithOptimizer<M> {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.model.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.with(|model| walk::retie(model.fork(device)))
    }

    fn to_device(self, device: &Device) -> Self {
        self.with(|model| model.to_device(device))
    }

    fn train(self) -> Self {
        self.with(M::train)
    }

    /// A `Learner` validates after each epoch, so this is where the failure of an epoch's last step stops the run.
    fn valid(&self) -> Self {
        // The caller may hold the optimizer.
        let settled = self.run.optimizer.try_lock().map(|optimizer| optimizer.engine.settle());
        or_stop(settled.unwrap_or(Ok(())));
        Self { model: self.model.valid(), run: self.run.clone() }
    }

    fn materialize(self) -> Self {
        self.with(M::materialize)
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.model.visit(visitor);
    }

    fn map<Mapper: ModuleMapper>(self, mapper: &mut Mapper) -> Self {
        self.with(|model| model.map(mapper))
    }
}

/// Sums each parameter's gradients on one device.
struct Summed<'a> {
    spread: MultiGradientsParams,
    device: &'a Device,
    sums: GradientsParams,
}

impl ModuleVisitor for Summed<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let grads =
            self.spread.grads.iter_mut().filter_map(|(grads, _)| grads.remove::<D>(param.id));
        let sum = grads.map(|grad| grad.to_device(self.device)).reduce(|sum, grad| sum + grad);
        sum.into_iter().for_each(|sum| self.sums.register(param.id, sum));
    }
}

impl<M: TrainStep + Module> TrainStep for WithOptimizer<M> {
    type Input = M::Input;
    type Output = M::Output;

    fn step(&self, item: M::Input) -> TrainOutput<M::Output> {
        or_stop(self.run.check_replica(&self.model));
        self.run.log.count_batch();
        self.model.step(item)
    }

    fn optimize(
        self,
        burns: &mut ModuleOptimizer,
        lr: ModuleLearningRate,
        grads: GradientsParams,
    ) -> Self {
        self.optimize_with(burns, lr, grads, M::optimize)
    }

    /// The state is not spread over the devices: it stays on that of the model.
    fn optimize_multi(
        self,
        burns: &mut ModuleOptimizer,
        lr: ModuleLearningRate,
        grads: MultiGradientsParams,
    ) -> Self {
        let device = or_stop(self.model.devices().into_iter().next().ok_or(Error::NoParameters))
            .without_autodiff();
        let mut summed = Summed { spread: grads, device: &device, sums: GradientsParams::new() };
        self.model.visit(&mut summed);
        self.optimize_with(burns, lr, summed.sums, |model, relay, lr, grads| {
            model.optimize_multi(
                relay,
                lr,
                MultiGradientsParams { grads: vec![(grads, device.clone())] },
            )
        })
    }
}

impl<M: InferenceStep> InferenceStep for WithOptimizer<M> {
    type Input = M::Input;
    type Output = M::Output;

    fn step(&self, item: M::Input) -> M::Output {
        self.model.step(item)
    }
}

impl<M: std::fmt::Debug> std::fmt::Debug for WithOptimizer<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("WithOptimizer").field("model", &self.model).finish_non_exhaustive()
    }
}

impl<M: std::fmt::Display> std::fmt::Display for WithOptimizer<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.model.fmt(f)
    }
}
