//! A loss is multiplied by the loss scale exactly once, or its step is refused.

use anyhow::Result;
use burn::module::Param;
use burn::optim::GradientsParams;
use burn::prelude::*;
use cubestep_burn::{Config, Error, LossScale, LossScaler, Optimizer, Options, Sgd};
use cubestep_tests::compare::equal;

use super::learner::{launch, stops, training};
use super::models::Small;
use super::{Case, fails, list, values};

pub const CASES: &[Case] = list![
    a_loss_that_missed_the_scale_is_refused,
    a_loss_with_another_optimizers_scale_is_refused,
    a_recording_scales_its_loss_once,
    a_learner_stops_if_a_fixed_scale_is_not_used,
];

const UNSCALED: &str = "not multiplied by this optimizer's loss scale";

type Weight = Param<Tensor<1>>;

fn zero(device: &Device) -> Weight {
    Param::from_tensor(Tensor::zeros([1], device))
}

fn scaled(scale: LossScale, model: &impl Module) -> Result<Optimizer> {
    Ok(Config::new(Sgd::new()).options(Options::new().loss_scale(scale)).init(model)?)
}

/// A step that adds 1 to the weight, if `loss` is its negative times the scale.
type Step = fn(&mut Optimizer, &mut Weight, Tensor<1>) -> Result<(), Error>;

const STEPS: [Step; 2] = [
    |optim, model, loss| optim.step_in_place(1.0, model, loss.backward()),
    |optim, model, loss| {
        let grads = GradientsParams::from_grads(loss.backward(), model);
        let outcome;
        (*model, outcome) = optim.try_step(1.0, model.clone(), grads);
        outcome
    },
];

fn a_loss_that_missed_the_scale_is_refused(device: &Device) -> Result<()> {
    for scale in [LossScale::Dynamic, LossScale::Fixed(1024.0)] {
        for step in STEPS {
            let mut model = zero(device);
            let dropped = scaled(scale, &model)?.scaler();
            let earlier = scaled(scale, &model)?;
            let mut optim = scaled(scale, &model)?;
            for wrong in [LossScaler::default(), dropped, earlier.scaler()] {
                let loss = wrong.scale(model.val().neg());
                // Reading the scale for a log does not make up for the scaler.
                drop(optim.loss_scale());
                fails(step(&mut optim, &mut model, loss), UNSCALED)?;
            }
            let loss = optim.scaler().scale(model.val().neg());
            step(&mut optim, &mut model, loss)?;
            let loss = model.val().neg();
            fails(step(&mut optim, &mut model, loss), UNSCALED)?;
            let loss = model.val().neg() * Tensor::from_inner(optim.loss_scale());
            step(&mut optim, &mut model, loss)?;
            equal("the weight", values(&model.val()), vec![2.0])?;
        }
    }

    let file = tempfile::NamedTempFile::new()?;
    let mut model = zero(device);
    let mut optim = scaled(LossScale::Dynamic, &model)?;
    optim.save(&file)?;
    let loss = optim.scaler().scale(model.val().neg());
    optim.load(&file)?;
    fails(optim.step_in_place(1.0, &mut model, loss.backward()), UNSCALED)
}

fn a_loss_with_another_optimizers_scale_is_refused(device: &Device) -> Result<()> {
    for step in STEPS {
        let mut model = zero(device);
        let earlier = scaled(LossScale::Dynamic, &model)?;
        let mut optim = Config::new(Sgd::new()).init(&model)?;
        let loss = earlier.scaler().scale(model.val().neg());
        fails(step(&mut optim, &mut model, loss), "another optimizer's loss scale")?;

        // Another model may have a scale of its own meanwhile.
        let mut other = zero(device);
        let mut others = scaled(LossScale::Dynamic, &other)?;
        let other_loss = others.scaler().scale(other.val().neg());
        let loss = model.val().neg();
        step(&mut optim, &mut model, loss)?;
        step(&mut others, &mut other, other_loss)?;
        equal("the weights", [values(&model.val()), values(&other.val())], [vec![1.0], vec![1.0]])?;
    }
    Ok(())
}

fn a_recording_scales_its_loss_once(device: &Device) -> Result<()> {
    let mut model = zero(device);
    let earlier = scaled(LossScale::Fixed(8.0), &model)?;
    let mut optim = scaled(LossScale::Dynamic, &model)?;
    for scaler in [optim.scaler(), earlier.scaler()] {
        let loss = move |model: &Weight, ()| scaler.scale(model.val().neg());
        fails(optim.record(&mut model, (), loss), "scales the loss itself")?;
    }
    let loss = |model: &Weight, ()| LossScaler::default().scale(model.val().neg());
    let recording = optim.record(&mut model, (), loss)?;
    optim.replay(&recording, 1.0, &mut model, ())?;
    equal("the weight", values(&model.val()), vec![1.0])?;

    let grads = model.val().neg().backward();
    fails(optim.step_in_place(1.0, &mut model, grads), UNSCALED)
}

fn a_learner_stops_if_a_fixed_scale_is_not_used(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let new = |model: &Small| scaled(LossScale::Fixed(1024.0), model);
    stops(|| launch(training(device, folder.path(), 1), Small::new(device), new), UNSCALED)
}
