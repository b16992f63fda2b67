//! What a load does to rates and averages.

use anyhow::Result;
use cubestep::{LoadOptions, Recipe, Selector, Sgd};

use super::Case;
use super::trainer::{Framework, Model, all_are, is_bias, is_head, upwards};
use crate::compare::refused;
use crate::suite::list;

pub const CASES: &[Case] = list![
    a_checkpoint_at_the_rate_0_keeps_the_ratios,
    a_load_that_lacks_a_group_keeps_that_groups_ratio,
    a_load_keeps_the_programs_factors,
    a_rate_and_a_factor_for_one_ratio_neither_multiply_nor_cancel,
    a_strict_load_refuses_an_average_that_has_no_place,
];

fn head() -> Selector {
    Selector::Optional(Box::new("head.*".into()))
}

fn with_fast_head() -> Recipe {
    Recipe::new(Sgd::new().lr(0.5)).group_by("head", Sgd::new().lr(2.0), head())
}

fn a_checkpoint_at_the_rate_0_keeps_the_ratios(framework: &dyn Framework) -> Result<()> {
    let mut first = framework.start(with_fast_head(), Model::filled(0.0))?;
    first.set_learning_rate(0.0)?;
    first.step(&upwards)?;
    first.save(&framework.checkpoint_path())?;

    // This program leaves the head's rate to the checkpoint.
    let recipe = Recipe::new(Sgd::new().lr(0.5)).group_by("head", Sgd::new(), head());
    let mut second = framework.start(recipe, Model::filled(0.0))?;
    second.restore(&framework.checkpoint_path(), &LoadOptions::new())?;
    second.set_learning_rate(0.25)?;
    second.step(&upwards)?;
    all_are(&second.weights()?, |name| if is_head(name) { 1.0 } else { 0.25 })
}

fn a_load_that_lacks_a_group_keeps_that_groups_ratio(framework: &dyn Framework) -> Result<()> {
    let frozen = Model { is_head_frozen: true, ..Model::filled(0.0) };
    let mut first = framework.start(Recipe::new(Sgd::new().lr(0.5)), frozen)?;
    first.set_learning_rate(0.125)?;
    first.step(&|name| (!is_head(name)).then_some(0.0))?;
    first.save(&framework.checkpoint_path())?;

    let mut second = framework.start(with_fast_head(), Model::filled(0.0))?;
    second.restore(&framework.checkpoint_path(), &LoadOptions::new().allow_missing())?;
    second.set_learning_rate(0.25)?;
    second.step(&upwards)?;
    all_are(&second.weights()?, |name| if is_head(name) { 1.0 } else { 0.25 })
}

fn a_load_keeps_the_programs_factors(framework: &dyn Framework) -> Result<()> {
    let recipe = |factor| {
        Recipe::new(Sgd::new().lr(1.0))
            .group_by("head", Sgd::new(), "head.*")
            .lr_factor("head", factor)
            .scale_lr(Selector::RankBelow(2), factor)
    };
    let mut first = framework.start(recipe(2.0), Model::filled(0.0))?;
    first.step(&|_| Some(0.0))?;
    first.save(&framework.checkpoint_path())?;

    // The program has turned off the decay of some tensors since, too.
    let mut second = framework.start(recipe(3.0).no_decay("*.bias"), Model::filled(0.0))?;
    second.restore(&framework.checkpoint_path(), &LoadOptions::new())?;
    second.step(&upwards)?;
    let factor = |applies| if applies { 3.0 } else { 1.0 };
    all_are(&second.weights()?, |name| factor(is_head(name)) * factor(is_bias(name)))
}

fn a_strict_load_refuses_an_average_that_has_no_place(framework: &dyn Framework) -> Result<()> {
    let recipe = Recipe::new(Sgd::new().lr(1.0));
    let mut first = framework.start(recipe.clone().average_all(0.5), Model::filled(0.0))?;
    first.step(&upwards)?;
    first.save(&framework.checkpoint_path())?;

    let mut second = framework.start(recipe, Model::filled(0.0))?;
    refused(second.restore(&framework.checkpoint_path(), &LoadOptions::new()), "average")?;
    second.restore(&framework.checkpoint_path(), &LoadOptions::new().allow_extra())
}

fn a_rate_and_a_factor_for_one_ratio_neither_multiply_nor_cancel(
    framework: &dyn Framework,
) -> Result<()> {
    let by_factor = Recipe::new(Sgd::new().lr(0.5)).group_by("head", Sgd::new(), head());
    let by_factor = by_factor.lr_factor("head", 4.0);
    for [before, after] in [[with_fast_head(), by_factor.clone()], [by_factor, with_fast_head()]] {
        let mut first = framework.start(before, Model::filled(0.0))?;
        first.step(&|_| Some(0.0))?;
        first.save(&framework.checkpoint_path())?;
        let mut second = framework.start(after, Model::filled(0.0))?;
        second.restore(&framework.checkpoint_path(), &LoadOptions::new())?;
        second.step(&upwards)?;
        all_are(&second.weights()?, |name| if is_head(name) { 2.0 } else { 0.5 })?;
    }
    Ok(())
}
