//! Variables and gradients of every kind.

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{Optimizer, VarMap};
use cubestep_candle::{OptimizerConfig, Sgd};
use cubestep_tests::compare::{close, equal, same_bits};
use cubestep_tests::oracle::widen;
use cubestep_tests::suite::list;

use super::{Case, random, refused, values};

pub const CASES: &[Case] = list![
    a_gradient_may_have_any_layout_and_type,
    a_tied_variable_steps_once_and_an_idle_variable_not_at_all,
    narrow_variables_keep_small_steps_until_they_are_set,
    thousands_of_variables_step_together,
    what_does_not_fit_is_refused_by_name_and_changes_nothing,
];

fn sgd(lr: f64) -> OptimizerConfig {
    OptimizerConfig::new(Sgd::new().lr(lr))
}

fn named(vars: &[(&str, &Var)]) -> Vec<(String, Var)> {
    vars.iter().map(|&(name, var)| (name.into(), var.clone())).collect()
}

fn only(var: &Var, grad: Tensor) -> GradStore {
    let mut grads = GradStore::default();
    grads.insert(var, grad);
    grads
}

fn a_gradient_may_have_any_layout_and_type(device: &Device) -> Result<()> {
    let var = Var::from_tensor(&random(0, (71, 71), device)?)?;
    let mut optimizer = sgd(0.5).init_named(named(&[("w", &var)]))?;
    let tall = random(1, (73, 71), device)?;
    let grads = [
        random(2, (71, 71), device)?.t()?,
        random(3, 71, device)?.broadcast_as((71, 71))?,
        random(4, (), device)?.broadcast_as((71, 71))?,
        random(5, (71, 80), device)?.narrow(1, 3, 71)?,
        // These begin off a vector's boundary, and off a word's.
        tall.narrow(0, 1, 71)?,
        tall.to_dtype(DType::BF16)?.narrow(0, 1, 71)?,
        tall.to_dtype(DType::F16)?.narrow(0, 2, 71)?,
        var.as_tensor().clone(),
        var.t()?,
    ];
    for grad in grads {
        let want: Vec<_> = values(&var)?
            .iter()
            .zip(values(&grad)?)
            .map(|(&w, g)| f64::from(w) - 0.5 * f64::from(g))
            .collect();
        optimizer.step(&only(&var, grad))?;
        close("the weights", &values(&var)?, &want, 1e-6)?;
    }
    Ok(())
}

fn a_tied_variable_steps_once_and_an_idle_variable_not_at_all(device: &Device) -> Result<()> {
    let [tied, idle] = [2, 2].map(|len| Var::from_vec(vec![1f32; len], len, device));
    let empty = Var::from_vec(Vec::<f32>::new(), (3, 0), device);
    let (tied, idle, empty, count) = (tied?, idle?, empty?, Var::ones(2, DType::U32, device)?);
    let vars = named(&[
        ("head", &tied),
        ("embedding", &tied),
        ("idle", &idle),
        ("count", &count),
        ("empty", &empty),
    ]);
    let apart = sgd(0.25).group("head", Sgd::new(), |name, _| name == "head");
    refused(apart.init_named(vars.clone()), "\"embedding\" and \"head\" are tied")?;
    let mut optimizer =
        OptimizerConfig::new(Sgd::new().lr(0.25).weight_decay(1.0)).init_named(vars)?;
    let mut grads = (tied.as_tensor() + tied.as_tensor())?.sum_all()?.backward()?;
    grads.insert(&empty, Tensor::from_vec(Vec::<f32>::new(), (3, 0), device)?);
    optimizer.step(&grads)?;
    same_bits("the weights", &[values(&tied)?, values(&idle)?].concat(), &[0.25, 0.25, 1.0, 1.0])?;
    let inner = optimizer.inner();
    equal(
        "the names",
        inner.parts().iter().map(|part| part.name()).collect(),
        vec!["embedding", "empty", "idle"],
    )?;
    equal("the step counts", (inner.step_count("embedding")?, inner.step_count("idle")?), (1, 0))
}

fn narrow_variables_keep_small_steps_until_they_are_set(device: &Device) -> Result<()> {
    for (dtype, len) in [(DType::F16, 4099), (DType::BF16, 4099), (DType::BF16, 2), (DType::F32, 1)]
    {
        let var = Var::ones(len, dtype, device)?;
        // Each step is too small for either type of 16 bits.
        let mut optimizer = sgd(1.0 / 8192.0).init_named(named(&[("w", &var)]))?;
        let grads = only(&var, var.ones_like()?);
        (0..64).try_for_each(|_| optimizer.step(&grads))?;
        close("the weights", &values(&var)?, &widen(&vec![1.0 - 1.0 / 128.0; len]), 0.0)?;
        var.set(&(var.ones_like()? * -0.5)?)?;
        (0..64).try_for_each(|_| optimizer.step(&grads))?;
        close(
            "the weights that were set",
            &values(&var)?,
            &widen(&vec![-0.5 - 1.0 / 128.0; len]),
            0.0,
        )?;
    }
    Ok(())
}

fn thousands_of_variables_step_together(device: &Device) -> Result<()> {
    let vars =
        (0..5000).map(|_| Var::zeros(1, DType::F32, device)).collect::<Result<Vec<_>, _>>()?;
    let (all, mut grads) = (Tensor::arange(1f32, 5001.0, device)?, GradStore::default());
    for (index, var) in vars.iter().enumerate() {
        grads.insert(var, all.narrow(0, index, 1)?);
    }
    cubestep_candle::Optimizer::new(vars.clone(), sgd(1.0))?.step(&grads)?;
    let got = vars.iter().map(|var| values(var)).collect::<Result<Vec<_>>>()?;
    same_bits("the weights", &got.concat(), &values(&all.neg()?)?)
}

fn what_does_not_fit_is_refused_by_name_and_changes_nothing(device: &Device) -> Result<()> {
    let (var, other) = (Var::ones((2, 3), DType::F32, device)?, Var::ones(1, DType::F32, device)?);
    refused(
        sgd(1.0).init_named(named(&[("wide", &Var::ones(1, DType::F64, device)?)])),
        "\"wide\" or its gradient is F64",
    )?;
    refused(sgd(1.0).init(&VarMap::new()), "build the model before the optimizer")?;
    let vars = named(&[("a", &other), ("w", &var)]);
    refused(
        sgd(1.0).group("head", Sgd::new(), |name, _| name == "hed").init_named(vars.clone()),
        "group \"head\" takes none",
    )?;

    let mut optimizer = sgd(1.0).init_named(vars)?;
    let mut attempt = |grad: Tensor, message: &str| {
        let mut grads = only(&var, grad);
        grads.insert(&other, other.ones_like()?);
        refused(optimizer.step(&grads), message)
    };
    attempt(
        Tensor::ones((3, 2), DType::F32, device)?,
        "\"w\" has shape [2, 3], and its gradient [3, 2]",
    )?;
    attempt(Tensor::ones((2, 3), DType::F64, device)?, "\"w\" or its gradient is F64")?;
    if device.is_cuda() {
        let on_host = Var::ones((2, 3), DType::F32, &Device::Cpu)?;
        attempt(on_host.ones_like()?, "\"w\" or its gradient is on another device")?;
        refused(
            sgd(1.0).init_named(named(&[("a", &var), ("b", &on_host)])),
            "\"b\" or its gradient is on another device",
        )?;
    }
    same_bits("the weights", &[values(&var)?, values(&other)?].concat(), &[1.0; 7])
}
