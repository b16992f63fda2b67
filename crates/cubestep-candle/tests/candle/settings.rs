//! Groups, rates and the average.

use anyhow::{Context, Result};
use candle_core::{DType, Device};
use candle_nn::Optimizer;
use cubestep::{Buffer, Groups, Parameter};
use cubestep_candle::{Adafactor, AdamW, Muon, OptimizerConfig, Options, Sgd};
use cubestep_tests::compare::{close, equal, same_bits};
use cubestep_tests::oracle::widen;
use cubestep_tests::suite::list;

use super::{Case, all_values, gradients, refused, sorted, values, variables};

pub const CASES: &[Case] = list![
    groups_of_several_rules_match_a_plain_optimizer,
    one_rate_moves_all_groups_in_proportion,
    the_average_is_swapped_in_and_out,
];

fn groups_of_several_rules_match_a_plain_optimizer(device: &Device) -> Result<()> {
    let vars = variables(
        &[("default", &[9]), ("factored", &[7, 30]), ("muon", &[2, 24, 8])],
        DType::F32,
        device,
    )?;
    let muon = Muon::new().lr(0.1);
    let options = Options::new().max_grad_norm(1.0);
    let mut optimizer = OptimizerConfig::new(AdamW::new())
        .options(options)
        .group("factored", Adafactor::new(), |_, tensor| tensor.rank() == 2)
        .group("muon", muon.clone(), |name, _| name == "muon")
        .stacks("muon")
        .init(&vars)?;
    // In an adapter, a group with no rate of its own follows the one rate.
    let factored = Adafactor::new().lr(AdamW::new().lr);
    let groups = Groups::new(AdamW::new()).group("factored", factored).group("muon", muon);
    let own = optimizer.inner().device().clone();
    let named = sorted(&vars)?;
    let mut plain = cubestep::Optimizer::with_groups(&own, &groups, options)?;
    for (name, var) in &named {
        plain.add([Parameter::owned(name, &values(var)?).shape(var.dims()).stack().group(name)])?;
    }
    for step in 0..3 {
        let grads = gradients(step, &vars)?;
        optimizer.step(&grads)?;
        let copies = named.iter().map(|(_, var)| {
            Ok(Buffer::from_slice(&own, &values(grads.get(var).context("no gradient")?)?)?)
        });
        plain.step(&copies.collect::<Result<Vec<_>>>()?)?;
        equal("the report", optimizer.report()?, plain.report()?)?;
        equal("the norm", optimizer.summary()?.wait()?.norm, plain.report()?.norm)?;
    }
    named.iter().try_for_each(|(name, var)| {
        close(name, &values(var)?, &widen(&plain.read(name, "weights", ..)?), 1e-6)
    })
}

fn one_rate_moves_all_groups_in_proportion(device: &Device) -> Result<()> {
    let vars = variables(&[("body", &[3]), ("head", &[3])], DType::F32, device)?;
    let with = |body, head| {
        OptimizerConfig::new(Sgd::new().lr(body))
            .group("head", Sgd::new().lr(head), |name, _| name == "head")
            .init(&vars)
    };
    let after = |optimizer: &mut cubestep_candle::Optimizer, rate| {
        optimizer.set_learning_rate(rate);
        anyhow::Ok([optimizer.learning_rate(), optimizer.inner().lr("head")?])
    };
    equal("the rates from 0", after(&mut with(0.0, 0.0)?, 0.5)?, [0.5, 0.5])?;
    let mut stopped = with(0.0, 0.0)?;
    stopped.set_lr("head", 0.0)?;
    for mut optimizer in [with(0.0, 2.0)?, stopped] {
        optimizer.set_learning_rate(0.5);
        refused(optimizer.step(&gradients(0, &vars)?), "group \"head\" has no ratio")?;
        optimizer.set_lr("default", 0.5)?;
        optimizer.step(&gradients(0, &vars)?)?;
    }
    let grouped =
        OptimizerConfig::new(Sgd::new()).group("head", Sgd::new(), |name, _| name != "body");
    refused(
        cubestep_candle::Optimizer::new(vars.all_vars(), grouped),
        "need the variables' names",
    )?;
    let mut optimizer = with(0.25, 1.0)?;
    equal(
        "the rates",
        [after(&mut optimizer, 0.0)?, after(&mut optimizer, 0.5)?],
        [[0.0, 0.0], [0.5, 2.0]],
    )?;
    refused(optimizer.set_group("head", Sgd::new().lr(9.0)), "have another `lr`")?;
    optimizer.set_group("head", Sgd::new().lr(1.0).weight_decay(0.5))?;
    optimizer.set_group("head", Sgd::new())?;
    equal("the rates with new settings", after(&mut optimizer, 0.25)?, [0.25, 1.0])?;
    optimizer.set_lr("head", 0.125)?;
    equal("the rates with a new ratio", after(&mut optimizer, 1.0)?, [1.0, 0.5])?;

    let before = all_values(&vars)?;
    let grads = gradients(0, &vars)?;
    optimizer.set_learning_rate(f64::NAN);
    (0..2).try_for_each(|_| refused(optimizer.step(&grads), "lr is NaN"))?;
    same_bits("the weights", &all_values(&vars)?, &before)?;
    optimizer.set_learning_rate(1.0);
    Ok(optimizer.step(&grads)?)
}

fn the_average_is_swapped_in_and_out(device: &Device) -> Result<()> {
    let vars = variables(&[("averaged", &[5]), ("plain", &[5])], DType::F32, device)?;
    let config = OptimizerConfig::new(Sgd::new().lr(1.0))
        .group("plain", Sgd::new(), |name, _| name == "plain");
    refused(config.clone().init(&vars)?.swap_in_average(), "no average to swap in")?;
    let mut optimizer = config.average("default", 0.75).init(&vars)?;
    let mut step = |step| {
        optimizer
            .step(&gradients(step, &vars)?)
            .map_err(Into::into)
            .and_then(|()| all_values(&vars))
    };
    let first = widen(&step(0)?);
    let second = step(1)?;
    let want = (0..10).map(|i| {
        if i < 5 { 0.75 * first[i] + 0.25 * f64::from(second[i]) } else { second[i].into() }
    });

    optimizer.swap_in_average()?;
    close("the averages", &all_values(&vars)?, &want.collect::<Vec<_>>(), 1e-6)?;
    refused(optimizer.step(&gradients(2, &vars)?), "call `swap_out_average` first")?;
    optimizer.swap_out_average()?;
    same_bits("the weights", &all_values(&vars)?, &second)
}
