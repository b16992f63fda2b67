//! Whole runs.

use anyhow::{Result, ensure};
use candle_core::backprop::GradStore;
use candle_core::{D, DType, Device, Module, Tensor, Var};
use candle_nn::ops::{rms_norm_slow, softmax};
use candle_nn::{Optimizer, ParamsAdamW, VarBuilder, VarMap, embedding, linear, linear_no_bias};
use cubestep_candle::{
    AdamW, DynamicScale, LossScale, MomentType, OptimizerConfig, Options, Precision, SaveOptions,
    Sgd,
};
use cubestep_tests::compare::{close, equal, same_bits};
use cubestep_tests::oracle::widen;
use cubestep_tests::suite::{list, on_new_thread};

use super::{Case, all_values, gradients, refused, seed, values, variables};

pub const CASES: &[Case] = list![
    fifty_steps_of_a_transformer_match_candles_adamw,
    a_step_is_ordered_with_candles_work_on_any_thread_and_stream,
    a_dynamic_loss_scale_skips_and_then_trains_in_f16,
    a_run_resumes_to_the_bit,
];

/// The loss of two blocks on some text, with the output layer tied to the embedding.
fn transformer(builder: &VarBuilder, step: usize) -> Result<Tensor> {
    const WIDTH: usize = 32;
    let text =
        b"the quick brown fox jumps over the lazy dog, and the dog sleeps on in the warm sun";
    let tokens = Tensor::from_iter(
        text[step..step + 25].iter().map(|&byte| u32::from(byte)),
        builder.device(),
    )?;
    let mask = ((Tensor::tril2(24, DType::F32, builder.device())? - 1.0)? * 1e9)?;
    let norm = |x: &Tensor, at: VarBuilder| {
        anyhow::Ok(rms_norm_slow(x, &(at.get(WIDTH, "gain")? + 1.0)?, 1e-5)?)
    };
    let table = embedding(128, WIDTH, builder.pp("tokens"))?;
    let mut x =
        (table.forward(&tokens.narrow(0, 0, 24)?)? + builder.get((24, WIDTH), "places")?)?;
    for block in [builder.pp("first"), builder.pp("second")] {
        let normed = norm(&x, block.pp("before"))?;
        let [q, k, v] = ["q", "k", "v"]
            .map(|name| linear_no_bias(WIDTH, WIDTH, block.pp(name))?.forward(&normed));
        let weights =
            softmax(&((q?.matmul(&k?.t()?)? / (WIDTH as f64).sqrt())? + &mask)?, D::Minus1)?;
        x = (x + linear(WIDTH, WIDTH, block.pp("out"))?.forward(&weights.matmul(&v?)?)?)?;
        let hidden = linear(WIDTH, 4 * WIDTH, block.pp("up"))?
            .forward(&norm(&x, block.pp("after"))?)?
            .gelu()?;
        x = (x + linear(4 * WIDTH, WIDTH, block.pp("down"))?.forward(&hidden)?)?;
    }
    let logits = norm(&x, builder.pp("last"))?.matmul(&table.embeddings().t()?)?;
    Ok(candle_nn::loss::cross_entropy(&logits, &tokens.narrow(0, 1, 24)?)?)
}

/// The weights after 50 steps.
fn train<O: Optimizer<Config: From<ParamsAdamW>>>(device: &Device) -> Result<Vec<f32>> {
    let vars = VarMap::new();
    let builder = VarBuilder::from_varmap(&vars, DType::F32, device);
    transformer(&builder, 0)?;
    seed(&vars, 0.2)?;
    let params = ParamsAdamW { beta2: 0.99, weight_decay: 0.1, ..ParamsAdamW::default() };
    let mut optimizer = O::new(vars.all_vars(), params.into())?;
    let first = values(&transformer(&builder, 49)?)?[0];
    for step in 0..50 {
        optimizer.set_learning_rate(1e-3 * (1.0 - step as f64 / 100.0));
        optimizer.backward_step(&transformer(&builder, step)?)?;
    }
    let last = values(&transformer(&builder, 49)?)?[0];
    ensure!(last < 0.7 * first, "the loss went from {first} to {last}");
    all_values(&vars)
}

fn fifty_steps_of_a_transformer_match_candles_adamw(device: &Device) -> Result<()> {
    let got = train::<cubestep_candle::Optimizer>(device)?;
    let want = train::<candle_nn::AdamW>(device)?;
    let apart = got
        .iter()
        .zip(&want)
        .map(|(got, want)| (got - want).abs())
        .find(|apart| apart.is_nan() || *apart > 1e-5);
    equal("a difference above 1e-5", apart, None)
}

/// Each gradient is computed from the last step's weights, behind slow work, and is freed at once.
fn a_step_is_ordered_with_candles_work_on_any_thread_and_stream(device: &Device) -> Result<()> {
    let others = device.is_cuda().then(|| Device::new_cuda_with_stream(0)).transpose()?;
    for device in others.iter().chain([device]) {
        let side = if device.is_cuda() { 2048 } else { 64 };
        let var = Var::ones((side, side), DType::F32, device)?;
        let mut optimizer = cubestep_candle::Optimizer::new(
            vec![var.clone()],
            OptimizerConfig::new(Sgd::new().lr(1.0)),
        )?;
        let doubling = (Tensor::eye(side, DType::F32, device)? * -1.0)?;
        let mut train = || {
            for _ in 0..8 {
                let mut grads = GradStore::default();
                grads.insert(&var, var.detach().matmul(&doubling)?);
                optimizer.step(&grads)?;
            }
            anyhow::Ok(())
        };
        train()?;
        // candle's default stream is another on each thread.
        device.synchronize()?;
        on_new_thread(|| train().and_then(|()| Ok(device.synchronize()?)))?;
        same_bits("the weights", &values(&var)?, &vec![65_536.0; side * side])?;
    }
    Ok(())
}

fn a_dynamic_loss_scale_skips_and_then_trains_in_f16(device: &Device) -> Result<()> {
    let var = Var::ones(3, DType::F16, device)?;
    let scale = LossScale::DynamicWith(DynamicScale::new().init_scale(65_536.0));
    let config = OptimizerConfig::new(Sgd::new().lr(0.5)).options(Options::new().loss_scale(scale));
    let mut optimizer = cubestep_candle::Optimizer::new(vec![var.clone()], config)?;
    let loss = || anyhow::Ok((var.as_tensor() * 0.5)?.sum_all()?);
    optimizer.backward_step(&loss()?)?;
    equal(
        "the first step",
        (optimizer.report()?.skipped, optimizer.report()?.loss_scale),
        (true, 32_768.0),
    )?;
    optimizer.step(&optimizer.scale_loss(&loss()?)?.backward()?)?;
    refused(optimizer.backward_step(&optimizer.scale_loss(&loss()?)?), "scales the loss itself")?;
    refused(optimizer.step(&loss()?.backward()?), "pass the loss through `scale_loss`")?;
    close("the weights", &values(&var)?, &widen(&[0.75; 3]), 0.0)
}

fn a_run_resumes_to_the_bit(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [weights, state] = ["weights", "state"].map(|name| folder.path().join(name));
    let start = |lr| {
        let vars = variables(&[("matrix", &[70, 70]), ("bias", &[7])], DType::BF16, device)?;
        let options = Options::new()
            .max_grad_norm(1.0)
            .precision(Precision::new().moments(MomentType::Block8));
        let config = OptimizerConfig::new(AdamW::new().lr(lr)).options(options);
        anyhow::Ok((
            config.group("bias", AdamW::new(), |name, _| name == "bias").init(&vars)?,
            vars,
        ))
    };
    let ((mut first, vars), (mut second, mut other_vars)) = (start(0.01)?, start(0.5)?);
    (0..2).try_for_each(|step| anyhow::Ok(first.step(&gradients(step, &vars)?)?))?;
    vars.save(&weights)?;
    first.save_with(&state, &SaveOptions::new().compact().metadata("step", "2"))?;
    equal("the metadata", &*second.load(&state)?["step"], "2")?;
    other_vars.load(&weights)?;
    for (optimizer, vars) in [(&mut first, &vars), (&mut second, &other_vars)] {
        optimizer.set_learning_rate(0.02);
        (2..4).try_for_each(|step| anyhow::Ok(optimizer.step(&gradients(step, vars)?)?))?;
    }
    same_bits("the weights", &all_values(&other_vars)?, &all_values(&vars)?)?;
    same_bits(
        "the master",
        &second.inner().read("bias", "master_weights", ..)?,
        &first.inner().read("bias", "master_weights", ..)?,
    )?;

    let mut unnamed =
        cubestep_candle::Optimizer::new(vars.all_vars(), ParamsAdamW::default().into())?;
    refused(unnamed.save(&state, &Default::default()), "need the variables' names")?;
    refused(unnamed.load(&state), "need the variables' names")
}
