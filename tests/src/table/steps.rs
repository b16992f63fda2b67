//! Micro-batches and the loss scale.

use anyhow::Result;
use cubestep::{DynamicScale, LossScale, Options, Recipe, Sgd};

use super::Case;
use super::trainer::{Framework, Model, all_are, is_bias, is_head, upwards};
use crate::compare::{equal, refused};
use crate::suite::list;

pub const CASES: &[Case] = list![
    micro_batches_add_up_and_idle_tensors_stay,
    the_loss_scale_is_applied_once,
    steps_with_no_gradient_leave_the_loss_scale_alone,
];

fn micro_batches_add_up_and_idle_tensors_stay(framework: &dyn Framework) -> Result<()> {
    let recipe = Recipe::new(Sgd::new().lr(0.5).weight_decay(1.0));
    let mut trainer = framework.start(recipe, Model::filled(2.0))?;
    trainer.accumulate(&|name| (!is_head(name)).then_some(-1.0))?;
    trainer.accumulate(&|name| (!is_head(name)).then_some(-2.0))?;
    refused(trainer.save(&framework.checkpoint_path()), "gradients have been accumulated")?;
    // A step takes the last micro-batch, which need not have every tensor of the earlier ones.
    trainer.step(&|name| (name == "embed.weight").then_some(-4.0))?;
    let first = |name: &str| match name {
        "embed.weight" => 4.5,
        _ if is_head(name) => 2.0,
        _ => 2.5,
    };
    all_are(&trainer.weights()?, first)?;

    trainer.accumulate(&|name| is_bias(name).then_some(-8.0))?;
    trainer.step_accumulated()?;
    all_are(&trainer.weights()?, |name| match is_bias(name) {
        true => first(name) / 2.0 + 4.0,
        false => first(name),
    })?;
    refused(trainer.step_accumulated(), "gradient")
}

fn scaled(scale: LossScale) -> Recipe {
    Recipe::new(Sgd::new().lr(1.0)).options(Options::new().loss_scale(scale))
}

fn growing() -> LossScale {
    LossScale::DynamicWith(DynamicScale::new().init_scale(8.0).growth_interval(2))
}

fn the_loss_scale_is_applied_once(framework: &dyn Framework) -> Result<()> {
    for (scale, last_scale) in [(LossScale::Fixed(1024.0), 1024.0), (growing(), 8.0)] {
        let mut trainer = framework.start(scaled(scale), Model::filled(0.0))?;
        trainer.step(&upwards)?;
        trainer.accumulate(&upwards)?;
        trainer.step(&upwards)?;
        // An overflow in one micro-batch skips the whole step, and spoils no later step.
        trainer.accumulate(&|name| is_head(name).then_some(f32::INFINITY))?;
        trainer.step(&upwards)?;
        trainer.accumulate(&upwards)?;
        trainer.step_accumulated()?;
        all_are(&trainer.weights()?, |_| 4.0)?;
        equal("the loss scale", trainer.loss_scale()?, last_scale)?;
    }
    Ok(())
}

fn steps_with_no_gradient_leave_the_loss_scale_alone(framework: &dyn Framework) -> Result<()> {
    let mut trainer = framework.start(scaled(growing()), Model::filled(0.0))?;
    for _ in 0..4 {
        // The core takes such a step, and an adapter refuses it.
        if let Err(error) = trainer.step(&|_| None) {
            refused(Err::<(), _>(error), "gradient")?;
        }
    }
    trainer.step(&upwards)?;
    equal("the loss scale", trainer.loss_scale()?, 8.0)?;
    all_are(&trainer.weights()?, |_| 1.0)
}
