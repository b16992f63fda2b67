//! Ordinary programs that could lose weights, or train less than they seem to.

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor};
use candle_nn::{Optimizer as _, VarBuilder, VarMap};
use cubestep::{Groups, Parameter};
use cubestep_candle::{AdamW, LossScale, Optimizer, OptimizerConfig, Options, Selector, Sgd};
use cubestep_tests::compare::{equal, same_bits};
use cubestep_tests::suite::list;

use super::{Case, all_values, gradients, refused, sorted, variables};

pub const CASES: &[Case] = list![
    a_swap_loses_no_weights_to_a_drop_or_a_load,
    the_average_can_go_to_another_model_or_stay_for_good,
    micro_batches_of_bf16_are_summed_in_f32,
    each_micro_batch_needs_its_loss_scaled,
    a_loss_that_reaches_no_variable_is_refused,
    running_statistics_are_not_trained_and_old_state_for_them_is_passed_over,
    an_old_checkpoints_group_with_no_decay_follows_the_one_rate,
];

/// Two variables that have taken two steps, with their optimizer.
fn averaging(device: &Device) -> Result<(VarMap, Optimizer)> {
    let vars = variables(&[("a", &[3]), ("b", &[3])], DType::F32, device)?;
    let mut optimizer = OptimizerConfig::new(Sgd::new().lr(1.0)).average_all(0.75).init(&vars)?;
    (0..2).try_for_each(|step| anyhow::Ok(optimizer.step(&gradients(step, &vars)?)?))?;
    Ok((vars, optimizer))
}

fn a_swap_loses_no_weights_to_a_drop_or_a_load(device: &Device) -> Result<()> {
    let (mut vars, mut optimizer) = averaging(device)?;
    let trained = all_values(&vars)?;
    optimizer.swap_in_average()?;
    vars.set_one("a", Tensor::full(7f32, 3, device)?)?;
    drop(optimizer);
    same_bits("the weights", &all_values(&vars)?, &[&[7.0; 3], &trained[3..]].concat())
}

fn the_average_can_go_to_another_model_or_stay_for_good(device: &Device) -> Result<()> {
    let (vars, mut optimizer) = averaging(device)?;
    let trained = all_values(&vars)?;
    let mut other = variables(&[("a", &[3]), ("b", &[3])], DType::F32, device)?;
    other.set(optimizer.averaged(&vars)?.into_iter())?;
    same_bits("the trained weights", &all_values(&vars)?, &trained)?;
    equal("whether the average differs", all_values(&other)? != trained, true)?;
    refused(optimizer.averaged(&other), "no average")?;
    optimizer.keep_average()?;
    drop(optimizer);
    same_bits("the weights for good", &all_values(&vars)?, &all_values(&other)?)
}

fn micro_batches_of_bf16_are_summed_in_f32(device: &Device) -> Result<()> {
    let vars = VarMap::new();
    let weight = vars.get(3, "w", candle_nn::init::ZERO, DType::F32, device)?;
    let mut optimizer = OptimizerConfig::new(Sgd::new().lr(1.0)).init(&vars)?;
    // In bf16, 256 + 1 is 256.
    for value in [256f32, 1.0, 1.0, 1.0] {
        let mut grads = GradStore::default();
        grads.insert(&weight, Tensor::full(value, 3, device)?.to_dtype(DType::BF16)?);
        optimizer.accumulate(&grads)?;
    }
    optimizer.step_accumulated()?;
    same_bits("the weights", &all_values(&vars)?, &[-259.0; 3])
}

fn each_micro_batch_needs_its_loss_scaled(device: &Device) -> Result<()> {
    let vars = VarMap::new();
    let loss = vars.get(1, "w", candle_nn::init::ZERO, DType::F32, device)?.sum_all()?;
    let options = Options::new().loss_scale(LossScale::Fixed(64.0));
    let mut optimizer = OptimizerConfig::new(Sgd::new().lr(1.0)).options(options).init(&vars)?;
    optimizer.backward_accumulate(&loss)?;
    refused(optimizer.accumulate(&loss.backward()?), "pass the loss through `scale_loss`")?;
    refused(optimizer.step(&loss.backward()?), "pass the loss through `scale_loss`")?;
    refused(
        optimizer.backward_accumulate(&optimizer.scale_loss(&loss)?),
        "scales the loss itself",
    )?;
    optimizer.backward_step(&loss)?;
    same_bits("the weight", &all_values(&vars)?, &[-2.0])
}

fn a_loss_that_reaches_no_variable_is_refused(device: &Device) -> Result<()> {
    let vars = variables(&[("w", &[3])], DType::F32, device)?;
    let mut optimizer = OptimizerConfig::new(Sgd::new()).init(&vars)?;
    let loss = sorted(&vars)?[0].1.detach().sum_all()?;
    refused(optimizer.backward_step(&loss), "no variable has a gradient")
}

/// Saves a plain optimizer with `groups`, as the adapter of release 0.1.1 did, and loads it.
fn load_as_of_old(
    optimizer: &mut Optimizer,
    groups: &Groups,
    tensors: &[(&str, &str, &[usize])],
) -> Result<()> {
    let mut old =
        cubestep::Optimizer::with_groups(optimizer.inner().device(), groups, Options::new())?;
    old.add(tensors.iter().map(|(name, group, shape)| {
        Parameter::lent(name, shape.iter().product()).shape(shape).group(group)
    }))?;
    let folder = tempfile::tempdir()?;
    old.save(folder.path().join("state"), &Default::default())?;
    Ok(optimizer.load(folder.path().join("state")).map(drop)?)
}

fn running_statistics_are_not_trained_and_old_state_for_them_is_passed_over(
    device: &Device,
) -> Result<()> {
    let vars = VarMap::new();
    let builder = VarBuilder::from_varmap(&vars, DType::F32, device);
    candle_nn::batch_norm(2, candle_nn::BatchNormConfig::default(), builder.pp("norm"))?;
    let mut optimizer = OptimizerConfig::new(AdamW::new()).init(&vars)?;
    let names: Vec<_> = optimizer.overview().tensors.into_iter().map(|own| own.name).collect();
    equal("the trained variables", names, vec!["norm.bias".into(), "norm.weight".into()])?;
    let all = ["norm.bias", "norm.running_mean", "norm.running_var", "norm.weight"];
    let tensors = all.map(|name| (name, "default", &[2][..]));
    load_as_of_old(&mut optimizer, &Groups::new(AdamW::new()), &tensors)
}

fn an_old_checkpoints_group_with_no_decay_follows_the_one_rate(device: &Device) -> Result<()> {
    let vars = variables(&[("bias", &[2]), ("weight", &[2, 2])], DType::F32, device)?;
    let config = OptimizerConfig::new(AdamW::new().lr(0.5));
    let mut optimizer = config.no_decay(Selector::RankBelow(2)).init(&vars)?;
    // The rate of the biases is 8 times too high.
    let groups = Groups::new(AdamW::new().lr(0.25)).group("no decay", AdamW::new().lr(2.0));
    let tensors: [(_, _, &[usize]); 2] =
        [("bias", "no decay", &[2]), ("weight", "default", &[2, 2])];
    load_as_of_old(&mut optimizer, &groups, &tensors)?;
    equal("the rate of the biases", optimizer.inner().lr("no decay")?, 0.25)
}
