//! Variables and gradients of every kind.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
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
    steps_and_swaps_run_beside_threads_that_use_their_tensors,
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
    let tied = tied?;
    let idle = idle?;
    let empty = empty?;
    let count = Var::ones(2, DType::U32, device)?;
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
    let all = Tensor::arange(1f32, 5001.0, device)?;
    let mut grads = GradStore::default();
    for (index, var) in vars.iter().enumerate() {
        grads.insert(var, all.narrow(0, index, 1)?);
    }
    cubestep_candle::Optimizer::new(vars.clone(), sgd(1.0))?.step(&grads)?;
    let got = vars.iter().map(|var| values(var)).collect::<Result<Vec<_>>>()?;
    same_bits("the weights", &got.concat(), &values(&all.neg()?)?)
}

fn steps_and_swaps_run_beside_threads_that_use_their_tensors(device: &Device) -> Result<()> {
    const LEN: usize = 1001;
    const STEPS: u16 = 200;
    let a = Var::zeros(LEN, DType::F32, device)?;
    let b = Var::zeros(LEN, DType::F32, device)?;
    let scalar = Var::zeros((), DType::BF16, device)?;
    let still = Var::ones(LEN, DType::F32, device)?;
    // It is the gradient of two variables, and always holds ones.
    let ones = Var::ones(LEN, DType::F32, device)?;
    let mut grads = only(&a, ones.as_tensor().clone());
    grads.insert(&b, ones.as_tensor().clone());
    grads.insert(&scalar, scalar.ones_like()?);
    grads.insert(&still, still.zeros_like()?);
    let vars = named(&[("a", &a), ("b", &b), ("scalar", &scalar), ("still", &still)]);
    let mut optimizer = sgd(1.0).average("default", 0.5).init_named(vars)?;
    device.synchronize()?;

    // Each job takes the lock of its first tensor, and then waits for that of its second.
    type Job = fn(&Var, &Var) -> candle_core::Result<()>;
    let multiply: Job = |first, second| first.mul(second).map(drop);
    let set: Job = |first, second| first.set(second);
    let jobs = [
        (multiply, a.clone(), b.clone()),
        (multiply, b.clone(), a.clone()),
        (multiply, scalar.clone(), scalar.clone()),
        (set, ones, still),
    ];
    let is_over = Arc::new(AtomicBool::new(false));
    let neighbours = jobs.map(|(job, first, second)| {
        let is_over = is_over.clone();
        std::thread::spawn(move || {
            while !is_over.load(Relaxed) {
                job(&first, &second)?;
                // Readers that always overlap would keep out any writer, candle's own included.
                std::thread::yield_now();
            }
            first.device().synchronize()
        })
    });

    let mut train = move || -> Result<Vec<f32>> {
        for step in 0..STEPS {
            optimizer.step(&grads)?;
            if step % 10 == 0 {
                optimizer.swap_in_average()?;
                optimizer.swap_out_average()?;
            }
        }
        Ok([values(&a)?, values(&b)?, values(&scalar)?].concat())
    };
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || drop(sender.send(train())));
    // The limit only turns a hang into a failure.
    let trained = receiver.recv_timeout(Duration::from_mins(5));
    is_over.store(true, Relaxed);
    let weights = trained.context("the threads have deadlocked")??;
    for neighbour in neighbours {
        neighbour.join().ok().context("a thread panicked")??;
    }
    same_bits("the weights", &weights, &vec![-f32::from(STEPS); 2 * LEN + 1])
}

fn what_does_not_fit_is_refused_by_name_and_changes_nothing(device: &Device) -> Result<()> {
    let var = Var::ones((2, 3), DType::F32, device)?;
    let other = Var::ones(1, DType::F32, device)?;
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
