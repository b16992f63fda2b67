//! Groups, their rates, and settings that are stored or changed.

use anyhow::{Result, ensure};
use burn::config::{Config, config_to_json};
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::ParamGroup;
use burn::prelude::*;
use cubestep_burn::{
    AdamW, LoadOptions, MomentType, OptimizerConfig, Options, Precision, Selector, Sgd,
};
use cubestep_tests::compare::equal;

use super::models::Small;
use super::{Case, all_close, burns_settings, fails, list, same_weights, settings};

pub const CASES: &[Case] = list![
    a_schedules_own_groups_train_as_in_burn,
    settings_come_back_from_a_users_json,
    a_group_must_take_some_parameter,
    a_group_of_ids_takes_a_layer_that_thaws_with_other_ids,
    settings_can_change_after_a_load,
];

fn a_schedules_own_groups_train_as_in_burn(device: &Device) -> Result<()> {
    let schedule = |step: u64| {
        // The rates start equal, part, and meet again.
        let head = [0.01, 0.0, 0.05, 0.01][step as usize % 4];
        ModuleLrScheduler::new(0.01)
            .with_group(ParamGroup::from_predicate("head"), head)
            .with_group(ParamGroup::from_path("body.weight"), head / 2.0 + 0.005)
            .step()
    };
    let mut ours = Small::new(device);
    let mut theirs = Small::new(device);
    let mut optim =
        OptimizerConfig::new(settings()).group_by("biases", settings(), "*.bias").init(&ours)?;
    let mut burns = burns_settings().init();
    for step in 0..6 {
        ours =
            ours.trained(step..step + 1, |model, grads| optim.step(schedule(step), model, grads));
        theirs =
            theirs.trained(step..step + 1, |model, grads| burns.step(schedule(step), model, grads));
    }
    optim.report()?;
    all_close(&ours, &theirs, 1e-5)
}

fn a_group_of_ids_takes_a_layer_that_thaws_with_other_ids(device: &Device) -> Result<()> {
    let trained = |takes: fn(&Small) -> Selector| {
        let model = Small::new(device);
        let model = Small { body: model.body.no_grad(), ..model };
        let config = OptimizerConfig::new(settings());
        let mut optim =
            config.group_by("body", settings().weight_decay(5.0), takes(&model)).init(&model)?;
        anyhow::Ok(Small::new(device).trained(0..2, |model, grads| optim.step(0.01, model, grads)))
    };
    let by_ids = trained(|model| ParamGroup::ids_from_module(model.body.clone()).into())?;
    same_weights(&by_ids, &trained(|_| "body.*".into())?)
}

#[derive(Config, Debug)]
struct Experiment {
    optimizer: OptimizerConfig,
    #[config(default = 3)]
    epochs: usize,
}

fn settings_come_back_from_a_users_json(device: &Device) -> Result<()> {
    let config = OptimizerConfig::new(settings())
        .options(Options::new().max_grad_norm(0.5))
        .group_by("vectors", settings().weight_decay(0.0), Selector::RankBelow(2))
        .group_by("head", Sgd::new().momentum(0.5), ParamGroup::from_path("head.weight"))
        .group_by("first", settings().eps(0.1), Selector::Any(vec!["b?dy.b*".into()]))
        .precision("vectors", Precision::new().moments(MomentType::Bf16).f32_below(0));
    let json = config_to_json(&Experiment::new(config.clone()));
    let [mut first, mut second] = [config, Experiment::load_binary(json.as_bytes())?.optimizer]
        .map(|config| config.init(&Small::new(device)));
    let (Ok(first), Ok(second)) = (&mut first, &mut second) else {
        anyhow::bail!("an optimizer was refused")
    };
    equal("the settings", first.inner().describe()?, second.inner().describe()?)?;
    let bytes = second.inner().to_bytes(&Default::default())?;
    let groups: Vec<_> = cubestep::Checkpoint::from_bytes(&bytes)?
        .tensors()
        .iter()
        .map(|tensor| tensor.group.clone())
        .collect();
    equal(
        "the groups",
        groups,
        ["default", "first", "head", "vectors"].map(String::from).to_vec(),
    )?;

    ensure!(
        Experiment::load_binary(json.replace("weight_decay", "decay").as_bytes()).is_err(),
        "a misspelt key was accepted"
    );
    let with_closure = OptimizerConfig::new(settings()).group("all", settings(), |_| true);
    ensure!(with_closure.to_string().contains("a closure"), "a closure was serialised");
    Ok(())
}

fn a_group_must_take_some_parameter(device: &Device) -> Result<()> {
    let mut model = Small::new(device);
    model.body = model.body.no_grad();
    let config = || OptimizerConfig::new(settings());
    fails(config().group_by("typo", settings(), "haed.*").init(&model), "\"typo\" takes none")?;
    config().group_by("frozen", settings(), "body.*").init(&model)?;
    fails(config().group("never", settings(), |_| false).init(&model), "\"never\" takes none")
}

fn settings_can_change_after_a_load(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let new = settings().weight_decay(0.5);
    let mut optim = OptimizerConfig::new(settings()).init(&Small::new(device))?;
    let start = Small::new(device).trained(0..2, |model, grads| optim.step(0.1, model, grads));
    optim.save(&file)?;

    let mut kept = OptimizerConfig::new(new).init(&start)?;
    kept.restore(&file, &LoadOptions::new().keep_settings())?;
    let mut changed = OptimizerConfig::new(AdamW::new()).init(&start)?;
    changed.load(&file)?;
    equal("the file's decay", changed.inner().group::<AdamW>("default")?.weight_decay, 0.125)?;
    changed.set_group("default", new)?;
    let [kept, changed, old] = [kept, changed, optim]
        .map(|mut optim| start.clone().trained(2..4, |model, grads| optim.step(0.1, model, grads)));
    ensure!(same_weights(&kept, &old).is_err(), "the new decay made no difference");
    same_weights(&changed, &kept)
}
