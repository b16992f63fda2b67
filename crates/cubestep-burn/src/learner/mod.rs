//! Training with Burn's `Learner`.

mod carrier;
mod checkpointer;
mod metric;
mod relay;
mod support;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::ThreadId;

use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor, Param};
use burn::optim::{GradientsParams, ModuleOptimizer, MultiGradientsParams};
use burn::tensor::{Device, Tensor};
use burn::train::{InferenceStep, Learner, LearnerModel, TrainOutput, TrainStep};

use crate::error::{Error, Result, or_stop};
use crate::optimizer::{Optimizer, SummaryLog};
use crate::tensors::locked;
use crate::walk;
use carrier::Carrier;
pub use checkpointer::OptimizerCheckpointer;
pub use metric::OptimizerMetric;
use relay::Relay;

/// A model that a `Learner` steps with cubestep's [`Optimizer`]. It has the model's own paths and record.
#[derive(Clone)]
pub struct WithOptimizer<M> {
    model: M,
    /// What validates in place of `model`. Only `valid` makes it, and any change of `model` drops
    /// it.
    averaged: Option<M>,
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
    validates_average: bool,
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
        self.learner(model, scheduler.into(), false)
    }

    /// [`into_learner`](Self::into_learner), for a `Learner` that validates with the
    /// [averaged](Self::averaged) weights. So they also decide on early stopping, and on which
    /// checkpoints are kept. The checkpoints' model and the result's keep the trained weights.
    ///
    /// It is an error if the optimizer keeps no average.
    pub fn into_learner_with_average<M: LearnerModel>(
        self,
        model: M,
        scheduler: impl Into<ModuleLrScheduler>,
    ) -> Result<Learner<WithOptimizer<M>>, Error> {
        self.averaged(&model)?;
        Ok(self.learner(model, scheduler.into(), true))
    }

    fn learner<M: LearnerModel>(
        self,
        model: M,
        scheduler: ModuleLrScheduler,
        validates_average: bool,
    ) -> Learner<WithOptimizer<M>> {
        let log = self.log.clone();
        let optimizer = Arc::new(Mutex::new(self));
        let ((carrier, burns), relay) =
            (Carrier::new(optimizer.clone()), Relay::new(optimizer.clone()));
        let run =
            Run { optimizer, carrier, relay, log, replica: OnceLock::new(), validates_average };
        Learner::new(WithOptimizer { model, averaged: None, run: Arc::new(run) }, burns, scheduler)
    }
}

impl Run {
    /// Refuses a second replica, which would step the same state.
    fn check_replica(&self, model: &impl Module) -> Result {
        struct AnyDistributed(bool);
        impl ModuleVisitor for AnyDistributed {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.0 |= param.is_require_grad() && param.is_distributed();
            }
        }
        let mut distributed = AnyDistributed(false);
        let thread = std::thread::current().id();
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

    /// The model, with the trained weights.
    pub fn into_model(self) -> M {
        self.model
    }

    fn with(self, change: impl FnOnce(M) -> M) -> Self {
        Self { model: change(self.model), averaged: None, run: self.run }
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
        let Self { model, run, .. } = self;
        let earlier = locked(&run.optimizer).engine.take_failure();
        or_stop(earlier);
        or_stop(run.carrier.check_resumed(burns, &model));
        let model = walk::retie(or_stop(run.relay.optimize(model, lr, grads, own)));
        run.log.push(|| locked(&run.optimizer).summary());
        Self { model, averaged: None, run }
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
        let mut averaged = None;
        // The caller may hold the optimizer, as `Optimizer::averaged` does.
        if let Ok(optimizer) = self.run.optimizer.try_lock() {
            or_stop(optimizer.engine.settle());
            if self.run.validates_average {
                averaged = Some(or_stop(optimizer.averaged(&self.model)));
            }
        }
        Self { model: self.model.valid(), averaged, run: self.run.clone() }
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
        if let Some(sum) = sum {
            self.sums.register(param.id, sum);
        }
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
        self.averaged.as_ref().unwrap_or(&self.model).step(item)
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
