//! Training with Burn's `Learner`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor};
use burn::optim::{GradientsParams, ModuleOptimizer, MultiGradientsParams, SgdConfig};
use burn::tensor::Device;
use burn::train::{InferenceStep, Learner, LearnerModel, TrainOutput, TrainStep};

use crate::{Error, Optimizer};

/// A model that a `Learner` steps with cubestep's [`Optimizer`]. It has the model's own paths and record.
#[derive(Clone, Debug)]
pub struct WithOptimizer<M> {
    model: M,
    optimizer: Arc<Mutex<Optimizer>>,
}

impl Optimizer {
    /// A `Learner` that trains `model` with this optimizer.
    ///
    /// The learner's own checkpoints leave this optimizer's state out. Save it from the result, through
    /// [`WithOptimizer::optimizer`].
    pub fn into_learner<M: LearnerModel>(
        self,
        model: M,
        scheduler: impl Into<ModuleLrScheduler>,
    ) -> Learner<WithOptimizer<M>> {
        // A learner must have one of Burn's optimizers, though this one is never called.
        Learner::new(
            WithOptimizer { model, optimizer: Arc::new(Mutex::new(self)) },
            SgdConfig::new().init(),
            scheduler,
        )
    }
}

impl<M> WithOptimizer<M> {
    /// The optimizer, which all clones share.
    pub fn optimizer(&self) -> MutexGuard<'_, Optimizer> {
        self.optimizer.lock().unwrap_or_else(PoisonError::into_inner)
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
        Self { model: self.model.valid(), optimizer: self.optimizer.clone() }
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
        _: &mut ModuleOptimizer,
        lr: ModuleLearningRate,
        grads: GradientsParams,
    ) -> Self {
        let shared = self.optimizer.clone();
        self.with(|model| {
            shared.lock().unwrap_or_else(PoisonError::into_inner).step(lr, model, grads)
        })
    }

    fn optimize_multi(
        self,
        _: &mut ModuleOptimizer,
        _: ModuleLearningRate,
        _: MultiGradientsParams,
    ) -> Self {
        self.optimizer().fail(Error::SeveralDevices);
        self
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
