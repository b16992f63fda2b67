//! A model's own `TrainStep::optimize`, under a `Learner`.

use anyhow::{Context, Result, ensure};
use burn::nn::Linear;
use burn::optim::GradientsParams;
use burn::prelude::*;

use super::learner::{clipped, launch, launch_burns, plain, scheduler, stops, training};
use super::models::{Optimize, Small};
use super::{Case, all_close, list};

pub const CASES: &[Case] =
    list![any_hook_trains_as_with_burns_adamw, a_hook_works_with_clipping_or_stops_the_run,];

fn clamped(layer: Linear) -> Linear {
    Linear {
        weight: layer.weight.map(|weights| weights.clamp(-0.3, 0.3).detach().require_grad()),
        ..layer
    }
}

/// The gradients of `layer`, taken out of `grads`.
fn take(grads: &mut GradientsParams, layer: &Linear) -> GradientsParams {
    let mut own = GradientsParams::new();
    grads
        .remove::<2>(layer.weight.id)
        .into_iter()
        .for_each(|grad| own.register(layer.weight.id, grad));
    for bias in layer.bias.iter() {
        grads.remove::<1>(bias.id).into_iter().for_each(|grad| own.register(bias.id, grad));
    }
    own
}

const CLAMPS_AFTER: Optimize = |model, optim, lr, grads| {
    let model = optim.step(lr, model, grads);
    Small { body: clamped(model.body), ..model }
};

/// It uses the first layer's new weights before it steps the second.
const STEPS_EACH_LAYER: Optimize = |model, optim, lr, mut grads| {
    let own = take(&mut grads, &model.body);
    let body = clamped(optim.step(lr.base(), model.body, own));
    Small { body, head: optim.step(0.02, model.head, grads), ..model }
};

/// Hooks that change what is stepped.
const CHANGING: [Optimize; 4] = [
    |model, optim, lr, mut grads| {
        let id = model.head.weight.id;
        grads.remove::<2>(id).into_iter().for_each(|grad| grads.register(id, grad + 1.0));
        optim.step(lr, model, grads)
    },
    |model, optim, lr, mut grads| {
        take(&mut grads, &model.head);
        optim.step(lr, model, grads)
    },
    |model, optim, lr, grads| optim.step(lr, Small { head: clamped(model.head), ..model }, grads),
    |model, optim, lr, grads| optim.step(lr.base(), model, grads),
];

fn any_hook_trains_as_with_burns_adamw(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let without = launch_burns(training(device, folder.path(), 1), Small::new(device))?;
    let never_steps: Optimize = |model, _, _, _| model;
    for (index, optimize) in
        [CLAMPS_AFTER, STEPS_EACH_LAYER, never_steps].into_iter().chain(CHANGING).enumerate()
    {
        let new = || Small { optimize, ..Small::new(device) };
        let ours = launch(training(device, folder.path(), 1), new(), plain)?;
        ensure!(all_close(&ours, &without, 1e-3).is_err(), "hook {index} made no difference");
        let theirs = launch_burns(training(device, folder.path(), 1), new())?;
        all_close(&ours, &theirs, 1e-5).with_context(|| format!("hook {index}"))?;
    }
    Ok(())
}

fn a_hook_works_with_clipping_or_stops_the_run(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let run = |optimize| {
        launch(
            training(device, folder.path(), 1),
            Small { optimize, ..Small::new(device) },
            clipped,
        )
    };
    let mut optim = clipped(&Small::new(device))?;
    let mut scheduler = scheduler()?;
    let want = Small::new(device).trained(0..4, |model, grads| {
        let model = optim.step(scheduler.step(), model, grads);
        Small { body: clamped(model.body), ..model }
    });
    [CLAMPS_AFTER, STEPS_EACH_LAYER]
        .into_iter()
        .try_for_each(|optimize| all_close(&run(optimize)?, &want, 1e-6))?;
    CHANGING.into_iter().try_for_each(|optimize| stops(|| run(optimize), "the whole step at once"))
}
