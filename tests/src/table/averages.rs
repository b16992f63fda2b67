//! The average of the weights.

use anyhow::Result;
use cubestep::{Average, LoadOptions, Recipe, Selector, Sgd};

use super::Case;
use super::trainer::{Framework, Model, all_are, is_head, upwards};
use crate::suite::list;

pub const CASES: &[Case] = list![
    an_average_moves_on_without_a_gradient_and_across_a_load,
    an_average_keeps_the_weights_that_an_idle_tensor_had,
    an_average_warms_up_and_starts_late,
    an_average_of_the_default_group_covers_a_group_with_no_decay,
];

/// The average of `weights`, which has a number for each step, with the decay that `decay` gives
/// each step's number.
fn average_of(weights: &[f64], decay: impl Fn(usize) -> f64) -> f64 {
    let steps = weights.iter().enumerate().skip(1);
    steps.fold(weights[0], |average, (step, weight)| {
        decay(step) * average + (1.0 - decay(step)) * weight
    })
}

/// Whether a tensor has a gradient: the head at first, the embedding now and then, and the rest always.
fn is_busy(name: &str, step: usize) -> bool {
    match name {
        "embed.weight" => step % 4 == 2,
        _ => !is_head(name) || step < 2,
    }
}

/// The weight after each of `steps` steps at the rate 1.
fn path_of(name: &str, steps: usize) -> Vec<f64> {
    (0..steps).map(|last| (0..=last).filter(|&step| is_busy(name, step)).count() as f64).collect()
}

fn an_average_moves_on_without_a_gradient_and_across_a_load(
    framework: &dyn Framework,
) -> Result<()> {
    let recipe = Recipe::new(Sgd::new().lr(1.0)).average_all(0.75);
    let mut trainer = framework.start(recipe.clone(), Model::filled(0.0))?;
    for step in 0..9 {
        if step == 5 {
            trainer.save(&framework.checkpoint_path())?;
            let model = Model { weights: trainer.weights()?, is_head_frozen: false };
            trainer = framework.start(recipe.clone(), model)?;
            trainer.restore(&framework.checkpoint_path(), &LoadOptions::new())?;
        }
        trainer.step(&|name| is_busy(name, step).then_some(-1.0))?;
        all_are(&trainer.averaged()?, |name| average_of(&path_of(name, step + 1), |_| 0.75))?;
    }
    all_are(&trainer.weights()?, |name| path_of(name, 9)[8])
}

fn an_average_keeps_the_weights_that_an_idle_tensor_had(framework: &dyn Framework) -> Result<()> {
    let recipe = Recipe::new(Sgd::new().lr(1.0)).average_all(0.75);
    let mut trainer = framework.start(recipe, Model::filled(0.0))?;
    let but_head = |name: &str| (!is_head(name)).then_some(-1.0);
    trainer.step(&upwards)?;
    trainer.fill_head_bias(9.0)?;
    trainer.step(&but_head)?;
    trainer.fill_head_bias(-5.0)?;
    trainer.accumulate(&but_head)?;
    trainer.step_accumulated()?;
    trainer.fill_head_bias(20.0)?;
    trainer.step(&upwards)?;
    let path = |name: &str| match name {
        "head.bias" => [1.0, 9.0, -5.0, 21.0],
        "head.weight" => [1.0, 1.0, 1.0, 2.0],
        _ => [1.0, 2.0, 3.0, 4.0],
    };
    all_are(&trainer.averaged()?, |name| average_of(&path(name), |_| 0.75))
}

fn an_average_warms_up_and_starts_late(framework: &dyn Framework) -> Result<()> {
    let recipe = Recipe::new(Sgd::new().lr(1.0)).average_all(Average::new(0.3).warm_up().start(2));
    let mut trainer = framework.start(recipe, Model::filled(0.0))?;
    for step in 0..8 {
        trainer.step(&|name| is_busy(name, step).then_some(-1.0))?;
    }
    let decay = |step: usize| match step.saturating_sub(2) as f64 {
        0.0 => 0.0,
        since => ((1.0 + since) / (10.0 + since)).min(0.3),
    };
    all_are(&trainer.averaged()?, |name| average_of(&path_of(name, 8), decay))
}

fn an_average_of_the_default_group_covers_a_group_with_no_decay(
    framework: &dyn Framework,
) -> Result<()> {
    let recipe = Recipe::new(Sgd::new().lr(1.0))
        .group_by("no decay", Sgd::new().weight_decay(0.0), Selector::RankBelow(2))
        .average("default", 0.75);
    let mut trainer = framework.start(recipe, Model::filled(0.0))?;
    trainer.step(&upwards)?;
    trainer.step(&upwards)?;
    all_are(&trainer.averaged()?, |_| 1.25)
}
