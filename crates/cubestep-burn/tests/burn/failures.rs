//! A run whose steps fail, or train nothing, does not end well.

use anyhow::{Result, ensure};
use burn::optim::GradientsParams;
use burn::prelude::*;
use cubestep_tests::compare::equal;

use super::learner::{clipped, plain, stops};
use super::models::{Small, Tied};
use super::{Case, fails, list, random, resume_in_a_new_process, same_weights};

pub const CASES: &[Case] = list![
    a_failure_that_nobody_took_stops_the_next_step,
    a_failed_last_step_stops_the_run,
    a_failure_is_returned_by_the_next_call_that_can,
    a_step_with_no_gradient_is_refused,
    the_first_step_names_the_parameters_with_no_gradient,
];

const NO_GRADIENTS: &str = "none of the model's parameters has a gradient";

fn a_failure_that_nobody_took_stops_the_next_step(device: &Device) -> Result<()> {
    let model = Small::new(device);
    let mut optim = plain(&model)?;
    let mut grads = model.grads(0);
    grads.register(model.head.weight.id, random(0, [3, 4], device).inner());
    let model = optim.step(0.01, model, grads);
    let grads = model.grads(0);
    stops(|| optim.step(0.01, model, grads), "\"head.weight\" has shape")
}

/// Under fusion, a bad rate is found only after `step` has returned.
fn a_failed_last_step_stops_the_run(device: &Device) -> Result<()> {
    let model = Small::new(device);
    let mut optim = plain(&model)?;
    model.trained(0..1, |model, grads| optim.step(-1.0, model, grads));
    stops(|| drop(optim), "lr")
}

fn a_failure_is_returned_by_the_next_call_that_can(device: &Device) -> Result<()> {
    let mut model = Small::new(device);
    let mut optim = clipped(&model)?;
    model = model.trained(0..1, |model, grads| optim.step(-1.0, model, grads));
    fails(optim.summary().wait(), "lr")?;

    model = model.trained(0..1, |model, grads| optim.step(-1.0, model, grads));
    let grads = model.grads(0);
    let (model, outcome) = optim.try_step(0.01, model, grads);
    fails(outcome, "lr")?;
    same_weights(&model, &Small::new(device))?;

    model.trained(0..1, |model, grads| optim.step(0.01, model, grads));
    equal("the step count", optim.inner().step_count("head.bias")?, 1)
}

fn a_step_with_no_gradient_is_refused(device: &Device) -> Result<()> {
    let mut model = Small::new(device);
    let other = Small::new(device);
    let mut optim = plain(&model)?;
    fails(optim.record(&mut model, (), |_, ()| other.head.weight.val().sum()), NO_GRADIENTS)?;
    model = model.trained(0..1, |model, grads| optim.step(0.01, model, grads));
    fails(optim.try_step(0.01, model.clone(), GradientsParams::new()).1, NO_GRADIENTS)?;
    fails(optim.try_step(0.01, model.clone(), other.grads(0)).1, NO_GRADIENTS)?;
    fails(optim.step_in_place(0.01, &mut model, other.loss(0).backward()), NO_GRADIENTS)?;

    let mut learner = optim.into_learner(model, 0.01);
    stops(|| learner.optimizer_step(other.grads(0)), NO_GRADIENTS)
}

/// Two steps of a model that has a frozen, a tied and an unused parameter.
pub fn train_with_an_idle_parameter(device: &Device) -> Result<()> {
    let mut model = Tied::new(device);
    let mut optim = plain(&model)?;
    for _ in 0..2 {
        let grads = model.encode.val().sum().backward();
        optim.step_in_place(0.01, &mut model, grads)?;
    }
    Ok(())
}

fn the_first_step_names_the_parameters_with_no_gradient(device: &Device) -> Result<()> {
    let stderr = resume_in_a_new_process(device, "idle-parameter", tempfile::tempdir()?.path())?;
    let warning = "no gradient for 1 of the trained parameters: unused;";
    ensure!(stderr.matches(warning).count() == 1, "the run printed {stderr:?}");
    Ok(())
}
