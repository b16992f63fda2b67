//! Training with Burn's `Learner`.

use std::sync::MutexGuard;

use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor};
use burn::optim::{GradientsParams, ModuleOptimizer, MultiGradientsParams};
use burn::tensor::Device;
use burn::train::{InferenceStep, Learner, LearnerModel, TrainOutput, TrainStep};
use cubestep::LossScale;

use crate::carrier::{Carrier, stop};
use crate::{Error, Optimizer};

/// A model that a `Learner` steps with cubestep's [`Optimizer`]. It has the model's own paths and record.
#[derive(Clone, Debug)]
pub struct WithOptimizer<M> {
    model: M,
    carrier: Carrier,
}

impl Optimizer {
    /// A `Learner` that trains `model` with this optimizer.
    ///
    /// The learner's own checkpoints hold this optimizer's state. A learner's hooks cannot return an error, so the
    /// run panics with it if a step fails or a checkpoint cannot be saved or restored.
    pub fn into_learner<M: LearnerModel>(
        self,
        model: M,
        scheduler: impl Into<ModuleLrScheduler>,
    ) -> Learner<WithOptimizer<M>> {
        let (carrier, burns) = Carrier::new(self);
        Learner::new(WithOptimizer { model, carrier }, burns, scheduler)
    }
}

impl<M> WithOptimizer<M> {
    /// The optimizer, which all clones share.
    pub fn optimizer(&self) -> MutexGuard<'_, Optimizer> {
        self.carrier.optimizer()
    }

    /// The model.
    pub fn into_model(self) -> M {
        self.model
    }

    fn with(self, change: impl FnOnce(M) -> M) -> Self {
        Self { model: change(self.model), ..self }
    }
}

impl<M: Module> Module for WithOptimizer<M> {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.model.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.with(|model| model.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.with(|model| model.to_device(device))
    }

    fn train(self) -> Self {
        self.with(M::train)
    }

    fn valid(&self) -> Self {
        Self { model: self.model.valid(), carrier: self.carrier.clone() }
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

impl<M: TrainStep + Module> TrainStep for WithOptimizer<M> {
    type Input = M::Input;
    type Output = M::Output;

    fn step(&self, item: M::Input) -> TrainOutput<M::Output> {
        self.model.step(item)
    }

    fn optimize(
        self,
        burns: &mut ModuleOptimizer,
        lr: ModuleLearningRate,
        grads: GradientsParams,
    ) -> Self {
        let Self { model, carrier } = self;
        carrier.check_resumed(burns).unwrap_or_else(|error| stop(error));
        let loss_scale = carrier.optimizer().inner().options().get_loss_scale();
        if !matches!(loss_scale, None | Some(LossScale::Fixed(_))) {
            stop(Error::DynamicLossScale);
        }
        let (model, outcome) = carrier.optimizer().try_step(lr, model, grads);
        outcome.unwrap_or_else(|error| stop(error));
        Self { model, carrier }
    }

    fn optimize_multi(
        self,
        _: &mut ModuleOptimizer,
        _: ModuleLearningRate,
        _: MultiGradientsParams,
    ) -> Self {
        stop(Error::SeveralDevices)
    }
}

impl<M: InferenceStep> InferenceStep for WithOptimizer<M> {
    type Input = M::Input;
    type Output = M::Output;

    fn step(&self, item: M::Input) -> M::Output {
        self.model.step(item)
    }
}

impl<M: std::fmt::Display> std::fmt::Display for WithOptimizer<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.model.fmt(f)
    }
}
