//! Groups, and the rate that each tensor gets.

use anyhow::Result;
use cubestep::{
    Adagrad, AdamW, Average, Lion, MomentType, Muon, Precision, Recipe, Schedule, Selector, Sgd,
};

use super::Case;
use super::trainer::{Framework, Model, all_are, is_bias, is_head, upwards};
use crate::compare::{equal, refused};
use crate::suite::list;

pub const CASES: &[Case] = list![
    a_group_inherits_what_it_leaves_unset,
    a_setting_that_is_set_stays_even_at_its_default,
    a_group_of_another_rule_follows_the_one_rate,
    rates_keep_their_factors_through_a_warm_up,
    each_choice_leaves_the_others_alone,
    a_group_for_a_rate_and_a_group_for_the_decay_both_count,
    a_group_for_the_decay_takes_the_default_groups_factor,
    a_group_for_a_rate_does_not_take_matrices_from_muon,
    a_choice_that_takes_nothing_is_refused_with_real_names,
    an_unfrozen_tensor_gets_what_the_recipe_chooses,
];

const BIASES: Selector = Selector::RankBelow(2);

fn a_group_inherits_what_it_leaves_unset(framework: &dyn Framework) -> Result<()> {
    let recipe = Recipe::new(Sgd::new().lr(0.25).momentum(0.5).weight_decay(0.5));
    let recipe = recipe.group_by("no decay", Sgd::new().weight_decay(0.0), BIASES);
    let mut trainer = framework.start(recipe, Model::filled(0.0))?;
    trainer.step(&upwards)?;
    trainer.step(&upwards)?;
    // The second momentum is 1.5, less the decay of a weight of 0.25.
    all_are(&trainer.weights()?, |name| if is_bias(name) { 0.625 } else { 0.59375 })
}

fn a_setting_that_is_set_stays_even_at_its_default(framework: &dyn Framework) -> Result<()> {
    let recipe = Recipe::new(Sgd::new().lr(0.25).momentum(0.5));
    let recipe = recipe.group_by("head", Sgd::new().lr(1e-3).momentum(0.0), "head.*");
    let mut trainer = framework.start(recipe, Model::filled(0.0))?;
    trainer.step(&upwards)?;
    trainer.step(&upwards)?;
    all_are(&trainer.weights()?, |name| if is_head(name) { 2e-3 } else { 0.625 })
}

fn a_group_of_another_rule_follows_the_one_rate(framework: &dyn Framework) -> Result<()> {
    // The first step of Adagrad, like that of Lion, is as large as its rate.
    let recipe = Recipe::new(Sgd::new().lr(0.25))
        .group_by("head", Adagrad::new(), "head.*")
        .group_by("embed", Lion::new().weight_decay(0.0), "embed.*");
    let mut trainer = framework.start(recipe, Model::filled(0.0))?;
    trainer.step(&upwards)?;
    all_are(&trainer.weights()?, |_| 0.25)
}

fn rates_keep_their_factors_through_a_warm_up(framework: &dyn Framework) -> Result<()> {
    let recipe = Recipe::new(Sgd::new().lr(0.5))
        .group_by("head", Sgd::new().lr(2.0), "head.*")
        .group_by("embed", Sgd::new(), "embed.*")
        .lr_factor("embed", 3.0)
        .scale_lr("layers.0.*", 0.5)
        .scale_lr(BIASES, 0.25);
    let mut trainer = framework.start(recipe, Model::filled(0.0))?;
    let schedule = Schedule::linear(0.5, 2, 4)?;
    for step in 0..4 {
        trainer.set_learning_rate(schedule.lr(step))?;
        trainer.step(&upwards)?;
    }
    // The four rates add up to 1.
    all_are(&trainer.weights()?, |name| match name {
        "embed.weight" => 3.0,
        "head.weight" => 4.0,
        "head.bias" | "layers.1.weight" => 1.0,
        "layers.0.weight" => 0.5,
        "layers.0.bias" => 0.125,
        _ => 0.25,
    })
}

fn each_choice_leaves_the_others_alone(framework: &dyn Framework) -> Result<()> {
    let narrow = Precision::new().moments(MomentType::Bf16).f32_below(0);
    let recipe = Recipe::new(AdamW::new().lr(0.5).weight_decay(0.25))
        .no_decay(BIASES)
        .scale_lr("layers.0.*", 0.5)
        .muon(Muon::new(), "head.*")
        .weight_decay("layers.1.weight", 0.75)
        .precision_by("layers.*", narrow)
        .average_by("*.0.*", 0.5);
    // A recipe from a file is the same recipe.
    let recipe = serde_json::from_str(&serde_json::to_string(&recipe)?)?;
    let mut tensors = framework.start(recipe, Model::filled(0.0))?.overview().tensors;
    tensors.sort_by(|a, b| a.name.cmp(&b.name));
    let got = tensors.iter().map(|tensor| {
        let decay = tensor.weight_decay.unwrap_or(f64::NAN);
        (&*tensor.name, tensor.rule, tensor.lr, decay, tensor.moments, tensor.average)
    });
    let average = Some(Average::new(0.5));
    let want = vec![
        ("embed.weight", "adamw", 0.5, 0.25, MomentType::F32, None),
        ("head.bias", "adamw", 0.5, 0.0, MomentType::F32, None),
        ("head.weight", "adamw", 0.5, 0.25, MomentType::F32, None),
        ("layers.0.bias", "adamw", 0.25, 0.0, MomentType::Bf16, average),
        ("layers.0.weight", "muon", 0.25, 0.1, MomentType::Bf16, average),
        ("layers.1.bias", "adamw", 0.5, 0.0, MomentType::Bf16, None),
        ("layers.1.weight", "muon", 0.5, 0.75, MomentType::Bf16, None),
    ];
    equal("the overview", got.collect(), want)
}

fn a_group_for_a_rate_and_a_group_for_the_decay_both_count(
    framework: &dyn Framework,
) -> Result<()> {
    let base = Recipe::new(Sgd::new().lr(0.25).weight_decay(1.0));
    let head =
        |recipe: Recipe| recipe.group_by("head", Sgd::new(), "head.*").lr_factor("head", 2.0);
    let no_decay =
        |recipe: Recipe| recipe.group_by("no decay", Sgd::new().weight_decay(0.0), BIASES);
    for recipe in [head(no_decay(base.clone())), no_decay(head(base))] {
        let mut trainer = framework.start(recipe, Model::filled(1.0))?;
        trainer.step(&upwards)?;
        // Where there is decay, it cancels the gradient.
        all_are(&trainer.weights()?, |name| match name {
            "head.bias" => 1.5,
            _ if is_bias(name) => 1.25,
            _ => 1.0,
        })?;
    }
    Ok(())
}

fn a_group_for_a_rate_does_not_take_matrices_from_muon(framework: &dyn Framework) -> Result<()> {
    let start = |recipe| framework.start(recipe, Model::filled(0.0));
    let split = Recipe::new(AdamW::new().lr(0.5)).muon(Muon::new(), "head.*");
    let first = split.clone().group_by("first", AdamW::new(), "layers.0.*").lr_factor("first", 0.5);
    refused(start(first), "call `scale_lr` in place of the group")?;
    let first = split.clone().group_by("first", AdamW::new().weight_decay(0.0), "layers.0.*");
    refused(start(first), "call `weight_decay` in place of the group")?;
    let all = split.clone().group_by("layers", Sgd::new(), "layers.*");
    refused(start(all), "group \"muon\" takes none of the tensors")?;
    let both = split.muon(Muon::new().lr(0.1), "head.*").lr_factor("muon", 2.0);
    refused(start(both), "has both an `lr` and an `lr_factor`")
}

fn a_choice_that_takes_nothing_is_refused_with_real_names(framework: &dyn Framework) -> Result<()> {
    let start = |recipe| framework.start(recipe, Model::filled(0.0));
    let base = || Recipe::new(AdamW::new());
    let misspelt = || Selector::Any(vec!["embed.*".into(), "haed.*".into()]);
    for recipe in [
        base().group_by("outer", Sgd::new(), misspelt()),
        base().no_decay(misspelt()),
        base().scale_lr(Selector::Not(Box::new("haed.*".into())), 2.0),
        base().muon(Muon::new(), misspelt()),
    ] {
        refused(start(recipe.clone()), "haed.*")?;
        refused(start(recipe), "embed.weight")?;
    }
    let never = Selector::test(|tensor| tensor.name.is_empty());
    refused(start(base().group_by("none", Sgd::new(), never)), "takes none of the model's")?;
    let scalars = Selector::RankBelow(1);
    start(base().no_decay(scalars.clone()).group_by("scalars", Sgd::new(), scalars)).map(drop)
}

fn an_unfrozen_tensor_gets_what_the_recipe_chooses(framework: &dyn Framework) -> Result<()> {
    let head = Selector::Optional(Box::new("head.*".into()));
    let recipe = Recipe::new(Sgd::new().lr(1.0)).scale_lr(head, 4.0).average_all(0.5);
    let mut trainer =
        framework.start(recipe, Model { is_head_frozen: true, ..Model::filled(0.0) })?;
    trainer.step(&|name| (!is_head(name)).then_some(-1.0))?;
    trainer.set_learning_rate(0.5)?;
    trainer.unfreeze_head()?;
    trainer.step(&upwards)?;
    all_are(&trainer.weights()?, |name| if is_head(name) { 2.0 } else { 1.5 })?;
    all_are(&trainer.averaged()?, |name| if is_head(name) { 2.0 } else { 1.25 })
}

fn a_group_for_the_decay_takes_the_default_groups_factor(framework: &dyn Framework) -> Result<()> {
    let recipe = Recipe::new(Sgd::new().lr(1.0))
        .group_by("no decay", Sgd::new().weight_decay(0.0), BIASES)
        .group_by("head", Sgd::new(), "head.weight")
        .lr_factor("default", 0.25);
    let mut trainer = framework.start(recipe, Model::filled(0.0))?;
    trainer.step(&upwards)?;
    all_are(&trainer.weights()?, |name| if name == "head.weight" { 1.0 } else { 0.25 })
}
