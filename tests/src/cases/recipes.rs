//! What groups inherit, and recipes as data. The [table](crate::table) has what adapters share.

use anyhow::Result;
use cubestep::{
    Adagrad, AdamW, AdjustLr, Buffer, Checkpoint, Device, Groups, LoadOptions, LossScale,
    ModelTensor, MomentType, Muon, Optimizer, Options, Parameter, Precision, Recipe, SaveOptions,
    Schedule, Selector, Sgd,
};
use serde_json::json;

use crate::compare::{close, equal, refused};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    a_group_takes_what_it_leaves_unset_from_the_default_group,
    new_settings_with_no_rate_keep_the_groups_rate,
    a_tensor_with_another_decay_follows_its_group,
    json_leaves_out_what_is_not_set,
    json_takes_null_and_a_bare_loss_scale,
    muon_knows_embeddings_and_gains_by_name_and_shape,
    the_factors_for_two_names_of_one_tensor_do_not_multiply,
    a_refused_add_leaves_no_group_behind,
    a_group_can_opt_out_of_a_precision_that_its_rule_lacks,
    a_load_brings_adagrads_first_value,
    a_cosine_schedule_is_pytorchs,
    spectral_unclamped_shrinks_the_step_of_a_wide_matrix,
];

const DEFAULT: &str = Optimizer::DEFAULT_GROUP;

fn a_group_takes_what_it_leaves_unset_from_the_default_group(device: &Device) -> Result<()> {
    let default = AdamW::new().lr(2e-5).betas((0.8, 0.95));
    let groups = Groups::new(default).group("no decay", AdamW::new().weight_decay(0.0));
    let mut optimizer = Optimizer::with_groups(device, &groups, Options::new())?;
    equal("the group", optimizer.group("no decay")?, &default.weight_decay(0.0))?;

    optimizer.add_group("at the defaults", AdamW::new().lr(1e-3).betas((0.9, 0.999)))?;
    equal("the settings that are set", optimizer.group("at the defaults")?, &AdamW::new())?;
    let mut assigned = AdamW::new();
    assigned.eps = 0.5;
    optimizer.add_group("assigned", assigned)?;
    equal("a field that is assigned", optimizer.group("assigned")?, &default.eps(0.5))?;
    optimizer.add_group("other rule", Adagrad::new())?;
    equal("another rule", optimizer.group("other rule")?, &Adagrad::new())
}

fn new_settings_with_no_rate_keep_the_groups_rate(device: &Device) -> Result<()> {
    let mut optimizer = Optimizer::new(device, AdamW::new().lr(0.5).eps(0.25), Options::new())?;
    optimizer.add_group("head", AdamW::new().lr(2.0))?;
    optimizer.set_group("head", AdamW::new().weight_decay(0.0))?;
    let want = AdamW::new().lr(2.0).eps(0.25).weight_decay(0.0);
    equal("the head", optimizer.group("head")?, &want)?;
    optimizer.set_group(DEFAULT, AdamW::new().eps(0.125))?;
    optimizer.set_learning_rate(optimizer.learning_rate() / 2.0)?;
    // In a schedule, the peak rate leaves the present rate alone.
    optimizer.set_group(DEFAULT, AdamW::new().lr(0.5))?;
    refused(optimizer.set_group(DEFAULT, AdamW::new().lr(4.0)), "have another `lr`")?;
    optimizer.set_learning_rate(optimizer.learning_rate())?;
    equal("the rates", [optimizer.lr(DEFAULT)?, optimizer.lr("head")?], [0.25, 1.0])
}

fn two_tensors<'a>() -> [Parameter<'a>; 2] {
    [Parameter::zeros("weight", 4).shape(&[2, 2]), Parameter::zeros("bias", 2).shape(&[2])]
}

fn a_tensor_with_another_decay_follows_its_group(device: &Device) -> Result<()> {
    let recipe = Recipe::new(AdamW::new().lr(1.0)).no_decay(Selector::RankBelow(2));
    let mut optimizer = recipe.init(device, two_tensors())?;
    for group in optimizer.groups().map(String::from).collect::<Vec<_>>() {
        optimizer.set_lr(&group, optimizer.lr(&group)? / 2.0)?;
    }
    optimizer.set_group(DEFAULT, AdamW::new().eps(0.25).weight_decay(0.75))?;
    let want = AdamW::new().lr(0.5).eps(0.25).weight_decay(0.0);
    equal("the biases' settings", optimizer.group("no decay")?, &want)?;
    let table = "\
        tensor  shape   group    rule   rate      decay  moments  average  bytes\n\
        weight  [2, 2]  default  adamw  5.000e-1  0.75   f32      -        32\n\
        bias    [2]     default  adamw  5.000e-1  0      f32      -        16\n\
        2 tensors, 48 bytes";
    equal("the overview", &*optimizer.overview().to_string(), table)
}

fn json_leaves_out_what_is_not_set(_: &Device) -> Result<()> {
    let recipe = Recipe::new(AdamW::new().lr(1e-3))
        .group_by("head", AdamW::new().eps(0.5), "head.*")
        .no_decay(Selector::RankBelow(2));
    let want = json!({
        "version": 2,
        "rule": {"adamw": {"lr": 1e-3}},
        "groups": [{"name": "head", "rule": {"adamw": {"eps": 0.5}}, "takes": {"path": "head.*"}}],
        "choices": [{"takes": {"rank_below": 2}, "sets": {"weight_decay": 0.0}}],
    });
    equal("the JSON", &serde_json::to_value(recipe)?, &want)?;
    let again = serde_json::from_value::<Recipe>(want.clone())?;
    equal("the JSON that is read and written", &serde_json::to_value(again)?, &want)?;
    let no_decay = json!({"rule": {"sgd": {}}, "average_all": {"warm_up": true}});
    refused(serde_json::from_value::<Recipe>(no_decay), "with \"decay\"")?;
    let later = json!({"version": 3, "rule": {"sgd": {}}});
    refused(serde_json::from_value::<Recipe>(later), "version 3")?;
    refused(serde_json::from_value::<Recipe>(json!({"rule": {"sgd": {"rate": 1}}})), "`rate`")
}

fn json_takes_null_and_a_bare_loss_scale(_: &Device) -> Result<()> {
    let muon: Muon = serde_json::from_str(r#"{"adjust_lr_fn": null}"#)?;
    equal("the adjustment", muon.adjust_lr_fn, AdjustLr::Original)?;
    for text in ["1024", "1024.0", r#"{"fixed": 1024}"#] {
        let options: Options = serde_json::from_str(&format!(r#"{{"loss_scale": {text}}}"#))?;
        equal(text, options.get_loss_scale(), Some(LossScale::Fixed(1024.0)))?;
    }
    refused(serde_json::from_str::<LossScale>(r#""dinamic""#), "`dynamic`")
}

fn muon_knows_embeddings_and_gains_by_name_and_shape(_: &Device) -> Result<()> {
    let tied = ["lm_head.weight".to_string()];
    let mut tensors = [
        ModelTensor::new("output.weight", &[9, 4]),
        ModelTensor::new("model.embed_tokens.weight", &[9, 4]),
        ModelTensor::new("transformer.wpe.weight", &[9, 4]),
        ModelTensor::new("embed.lora_A.default.weight", &[2, 4]),
        ModelTensor::new("pos_emb", &[1, 9, 4]),
        ModelTensor::new("cls_token", &[1, 1, 4]),
        ModelTensor::new("embedder.block.conv.weight", &[4, 4, 1, 1]),
    ];
    tensors[0].aliases = &tied;
    let recipe = Recipe::new(AdamW::new()).muon(Muon::new(), "lm_head.*");
    let is_muon: Vec<_> = recipe.resolve(&tensors)?.iter().map(|own| own.group == "muon").collect();
    equal("what Muon takes", is_muon, vec![false, false, false, false, false, false, true])?;
    refused(recipe.assign(&ModelTensor::shapeless("w")), "\"w\" has no shape")
}

fn a_refused_add_leaves_no_group_behind(device: &Device) -> Result<()> {
    let later = Selector::Optional(Box::new("later*".into()));
    let recipe = Recipe::new(Sgd::new().lr(1.0)).no_decay(later.clone()).scale_lr(later, 2.0);
    let mut optimizer = recipe.init(device, [Parameter::zeros("first", 1)])?;
    let grad = Buffer::filled(device, 1, -1.0f32)?;
    let recording = optimizer.record([&grad])?;
    let before = optimizer.describe()?;
    refused(optimizer.add([Parameter::zeros("later", 1), Parameter::zeros("first", 1)]), "twice")?;
    equal("the groups", optimizer.describe()?, before)?;
    optimizer.replay(&recording)?;

    // The sums of earlier micro-batches outlive an `add`.
    optimizer.accumulate([&grad])?;
    optimizer.add([Parameter::zeros("later", 1)])?;
    optimizer.step([&grad, &grad])?;
    let weights =
        [optimizer.read("first", "weights", ..)?, optimizer.read("later", "weights", ..)?];
    equal("the weights", weights.concat(), vec![3.0, 2.0])
}

fn a_group_can_opt_out_of_a_precision_that_its_rule_lacks(device: &Device) -> Result<()> {
    let options = Options::new().precision(Precision::new().moments(MomentType::Block8));
    let groups = Groups::new(AdamW::new()).group("sparse", Adagrad::new());
    let advice = "whose rule \"adagrad\" has no 8-bit form of [\"sum\"], cannot be used with 8-bit \
                  moments; give this group a precision with f32 or bf16 moments";
    refused(Optimizer::with_groups(device, &groups, options), advice)?;
    Optimizer::with_groups(device, &groups.precision("sparse", Precision::new()), options)?;
    Ok(())
}

fn a_load_brings_adagrads_first_value(device: &Device) -> Result<()> {
    let new = |first| -> Result<_> {
        let rule = Adagrad::new().initial_accumulator_value(first);
        let mut optimizer = Optimizer::new(device, rule, Options::new())?;
        optimizer.add([Parameter::zeros("w", 2)])?;
        Ok(optimizer)
    };
    let bytes = new(0.5)?.to_bytes(&SaveOptions::new())?;
    let mut optimizer = new(3.0)?;
    optimizer.restore(&mut Checkpoint::from_bytes(&bytes)?, &LoadOptions::new())?;
    optimizer.reset_state("w")?;
    equal("the sums", optimizer.read("w", "sum", ..)?, vec![0.5; 2])
}

fn a_cosine_schedule_is_pytorchs(_: &Device) -> Result<()> {
    let schedule = Schedule::cosine(1.0, 2, 8)?.floor(0.1)?;
    refused(Schedule::cosine(1.0, 8, 2), "the warm-up is 8.0, but must be at most")?;
    refused(Schedule::late_decay(1.0, 4, 2, 8), "decay_from is 2.0")?;
    refused(schedule.floor(2.0), "from 0 to the peak")?;
    equal(
        "the schedule from JSON",
        serde_json::from_value(serde_json::to_value(schedule)?)?,
        schedule,
    )?;
    let got = [0, 1, 2, 3, 5, 7, 8, 20].map(|step| schedule.lr(step) as f32);
    // After the warm-up, these are the rates of `CosineAnnealingLR(T_max=6, eta_min=0.1)`.
    close("the rates", &got, &[0.0, 0.5, 1.0, 0.9397114, 0.55, 0.1602886, 0.1, 0.1], 1e-6)
}

fn spectral_unclamped_shrinks_the_step_of_a_wide_matrix(device: &Device) -> Result<()> {
    let grad = Buffer::from_slice(device, &crate::data::uniform(1, 16))?;
    let step_with = |adjustment| -> Result<_> {
        let rule = Muon::new().lr(1.0).adjust_lr_fn(adjustment);
        let mut optimizer = Optimizer::new(device, rule, Options::new())?;
        optimizer.add([Parameter::zeros("w", 16).shape(&[2, 8])])?;
        optimizer.step([&grad])?;
        Ok(optimizer.read("w", "weights", ..)?)
    };
    let want: Vec<_> = step_with(AdjustLr::Original)?.iter().map(|&x| f64::from(x) / 2.0).collect();
    close("the weights", &step_with(AdjustLr::SpectralUnclamped)?, &want, 1e-6)
}

fn the_factors_for_two_names_of_one_tensor_do_not_multiply(_: &Device) -> Result<()> {
    let aliases = ["head".to_string()];
    let mut tied = ModelTensor::new("embed", &[9, 4]);
    tied.aliases = &aliases;
    let recipe = Recipe::new(Sgd::new()).scale_lr("*", 0.5).scale_lr("head", 0.25);
    equal("the factor by one name", recipe.assign(&tied)?.lr_factor, 0.125)?;
    let same = recipe.clone().scale_lr("embed", 0.25);
    equal("the factor by both names", same.assign(&tied)?.lr_factor, 0.125)?;
    refused(recipe.scale_lr("embed", 4.0).assign(&tied), "are one tensor")
}
