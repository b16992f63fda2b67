//! Uses every public item of `cubestep-burn` 0.1.0, as a user's program would. It is compiled and never run.
//!
//! Never edit this file. If it stops compiling, a change has broken users' programs.

use std::fmt::{Debug, Display};
use std::path::Path;
use std::sync::MutexGuard;

use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::{DType, Tensor};
use burn::train::{InferenceStep, Learner, LearnerModel, TrainStep};
use cubestep_burn::cubestep::{self, Rule};
use cubestep_burn::{
    Adam, AdamW, Config, Error, LossScale, MomentType, Optimizer, Options, Parameter, Precision,
    Report, Rounding, Sgd, WithOptimizer,
};

/// Each of the types has all of the bounds.
macro_rules! implement {
    ([$($bounds:tt)*]: $($type:ty),* $(,)?) => {
        const _: () = {
            const fn has<T: $($bounds)*>() {}
            $(has::<$type>();)*
        };
    };
}

implement!([Debug + Send + 'static]: Config, Error, Optimizer, Parameter);
implement!([Sync]: Error, Optimizer, Parameter);
implement!([Clone]: Parameter);
implement!([std::error::Error + From<cubestep::Error>]: Error);

/// These are cubestep's own types.
fn re_exports(
    rules: (Adam, AdamW, Sgd),
    choices: (LossScale, MomentType, Options, Precision, Rounding),
    report: Report,
) {
    let _: (cubestep::Adam, cubestep::AdamW, cubestep::Sgd) = rules;
    let _: (
        cubestep::LossScale,
        cubestep::MomentType,
        cubestep::Options,
        cubestep::Precision,
        cubestep::Rounding,
    ) = choices;
    let _: cubestep::Report = report;
}

fn each_error(error: cubestep::Error, text: fn() -> String) -> [Error; 9] {
    [
        Error::Backend(text()),
        Error::ElementType(text(), DType::F64),
        Error::Device(text()),
        Error::Shape(text(), vec![1usize], vec![2usize]),
        Error::LearningRate(text()),
        Error::NoParameters,
        Error::SeveralDevices,
        Error::Burn(text()),
        Error::Step(error),
    ]
}

fn filter(parameter: &Parameter) -> bool {
    let (path, rank): (&str, usize) = (parameter.path(), parameter.rank());
    path.is_empty() || rank < 2
}

fn setting_up<R: Rule, M: Module>(rule: R, name: &str, model: &M) -> Result<Optimizer, Error> {
    let config: Config = Config::new(rule.clone())
        .options(Options::new())
        .group(name, rule.clone(), filter)
        .group(name, rule, |parameter| parameter.rank() < 2)
        .precision(name, Precision::new());
    config.init(model)
}

fn stepping<M: Module>(
    optimizer: &mut Optimizer,
    model: M,
    rate: fn() -> ModuleLearningRate,
    grads: fn() -> GradientsParams,
) {
    let model: M = optimizer.step(1e-3f64, model, grads());
    let model: M = optimizer.step(rate(), model, grads());
    let (model, _): (M, Result<(), Error>) = optimizer.try_step(1e-3f64, model, grads());
    let _: (M, Result<(), Error>) = optimizer.try_step(rate(), model, grads());
}

fn changing(optimizer: &mut Optimizer, path: &Path) {
    let _: Result<Report, Error> = optimizer.report();
    let _: Result<(), Error> = optimizer.save(path);
    let _: Result<(), Error> = optimizer.save("file");
    let _: Result<(), Error> = optimizer.load(path);
    let _: Result<(), Error> = optimizer.load("file");
    let _: Result<(), Error> = optimizer.set_grad_scale(1f64);
}

fn looking(optimizer: &Optimizer) {
    let _: Tensor<1> = optimizer.loss_scale();
    let _: &cubestep::Optimizer = optimizer.inner();
}

fn learning<M: LearnerModel>(optimizer: fn() -> Optimizer, model: fn() -> M, rates: ModuleLrScheduler) {
    let _: Learner<WithOptimizer<M>> = optimizer().into_learner(model(), rates);
    let _: Learner<WithOptimizer<M>> = optimizer().into_learner(model(), 1e-3f64);
}

fn unwrapping<M>(trained: WithOptimizer<M>) -> M {
    let shared: &WithOptimizer<M> = &trained;
    let optimizer: MutexGuard<'_, Optimizer> = shared.optimizer();
    drop(optimizer);
    trained.into_model()
}

/// The wrapper has each of these traits if the model has it.
mod wrapper {
    use super::*;

    fn clone<M: Clone>(model: WithOptimizer<M>) -> impl Clone {
        model
    }

    fn debug<M: Debug>(model: WithOptimizer<M>) -> impl Debug {
        model
    }

    fn display<M: Display>(model: WithOptimizer<M>) -> impl Display {
        model
    }

    fn shared<M: Send + Sync>(model: WithOptimizer<M>) -> impl Send + Sync {
        model
    }

    fn module<M: Module>(model: WithOptimizer<M>) -> impl Module {
        model
    }

    fn train<M: TrainStep + Module>(
        model: WithOptimizer<M>,
    ) -> impl TrainStep<Input = M::Input, Output = M::Output> {
        model
    }

    fn infer<M: InferenceStep>(
        model: WithOptimizer<M>,
    ) -> impl InferenceStep<Input = M::Input, Output = M::Output> {
        model
    }
}
