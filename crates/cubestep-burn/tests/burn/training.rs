//! Training through the adapter: its numbers, its options, and checkpoints.

use std::path::Path;

use anyhow::{Result, ensure};
use burn::module::{ModuleVisitor, Param};
use burn::nn::LinearConfig;
use burn::optim::GradientsParams;
use burn::prelude::*;
use cubestep_burn::{AdamW, Config, Error, LossScale, Optimizer, Options};
use cubestep_tests::compare::{close, equal, relatively_close, same_bits};
use cubestep_tests::examples::lion::Lion;
use cubestep_tests::oracle::{self, widen};

use super::models::{Mixed, Small, Tied};
use super::{
    Case, all_close, burns_settings, fails, list, parameters, random, resume_in_a_new_process,
    same_weights, settings, values,
};

pub const CASES: &[Case] = list![
    fifty_steps_match_burns_adamw,
    groups_rules_clipping_and_the_loss_scale_come_through,
    frozen_tied_and_unused_parameters_work,
    state_resumes_in_a_new_process,
    another_backend_is_refused,
    a_refused_step_returns_the_model_as_it_was,
    a_summary_that_is_read_late_is_of_its_own_step,
];

pub fn train(optim: &mut Optimizer, model: Mixed, batches: std::ops::Range<u64>) -> Mixed {
    batches.fold(model, |model, batch| {
        let grads = model.grads(batch);
        optim.step(1e-3, model, grads)
    })
}

fn fifty_steps_match_burns_adamw(device: &Device) -> Result<()> {
    let mut optim = Config::new(settings()).init(&Mixed::new(device))?;
    let ours = train(&mut optim, Mixed::new(device), 0..50);
    optim.report()?;
    let mut burns = burns_settings().init();
    let theirs = (0..50).fold(Mixed::new(device), |model, batch| {
        let grads = model.grads(batch);
        burns.step(1e-3, model, grads)
    });
    ensure!(all_close(&ours, &Mixed::new(device), 1e-2).is_err(), "the weights hardly moved");
    all_close(&ours, &theirs, 1e-5)
}

fn groups_rules_clipping_and_the_loss_scale_come_through(device: &Device) -> Result<()> {
    let mut model = Mixed::new(device);
    let lion = Lion { lr: 0.01, betas: (0.9, 0.99), weight_decay: 0.5 };
    let mut optim = Config::new(settings())
        .options(Options::new().max_grad_norm(0.01).loss_scale(LossScale::Dynamic))
        .group("vectors", settings().weight_decay(0.0), |parameter| parameter.rank() < 2)
        .group("lion", lion.clone(), |parameter| parameter.path() == "linear.weight")
        .init(&model)?;
    let weight = model.linear.weight.id;
    let bias = model.linear.bias.clone().expect("it has a bias");
    let before = parameters(&model);
    let scale = optim.loss_scale();

    let mut grads = model.grads(0);
    grads.register(bias.id, random(0, [5], device).inner() * f32::NAN);
    model = optim.step(0.01, model, grads);
    let report = optim.report()?;
    equal("the verdict", (report.skipped, report.nonfinite), (true, vec!["linear.bias".into()]))?;
    same_bits("the weights", &parameters(&model).concat(), &before.concat())?;
    equal(
        "the old and the new loss scale",
        [values(&scale), values(&optim.loss_scale())],
        [vec![65_536.0], vec![32_768.0]],
    )?;

    let grads = GradientsParams::from_grads(
        (model.loss(0) * Tensor::from_inner(optim.loss_scale())).backward(),
        &model,
    );
    // These very gradients, since Burn may pick other kernels for a second backward pass.
    let [of_weight, of_bias] = [
        grads.get::<2>(weight).map(|grad| values(&(grad / 32_768.0))),
        grads.get::<1>(bias.id).map(|grad| values(&(grad / 32_768.0))),
    ]
    .map(Option::unwrap_or_default);
    let mut want_weight = widen(&values(&model.linear.weight.val()));
    let mut want_bias = oracle::Tensor::new(&values(&bias.val()));
    model = optim.step(0.01, model, grads);

    let report = optim.report()?;
    let norm =
        report.tensor_norms.values().map(|&norm| f64::from(norm).powi(2)).sum::<f64>().sqrt();
    let got = [report.tensor_norms["linear.bias"], report.clip_factor];
    relatively_close(
        "a norm and the clip factor",
        &got,
        &[oracle::sumsq(&of_bias).sqrt(), 0.01 / (norm + 1e-6)],
        1e-5,
    )?;
    equal("the number of norms", report.tensor_norms.len(), before.len())?;
    oracle::lion(&lion, &mut want_weight, &mut vec![0.0; of_weight.len()], &widen(&of_weight));
    want_bias.advance(
        &settings().lr(0.01).weight_decay(0.0).into(),
        &of_bias,
        report.clip_factor.into(),
    );
    close("the weights under Lion", &values(&model.linear.weight.val()), &want_weight, 1e-6)?;
    close("the bias", &parameters(&model.linear)[1], &want_bias.weights, 1e-5)
}

fn frozen_tied_and_unused_parameters_work(device: &Device) -> Result<()> {
    let mut model = Tied::new(device);
    let mut optim = Config::new(settings()).init(&model)?;
    let before = parameters(&model);
    let mut want = oracle::Tensor::new(&before[0]);
    for _ in 0..3 {
        // The gradient of both uses, from a model that ties them afresh.
        let fresh = Tied { decode: model.encode.clone(), ..model.clone() };
        let grad =
            fresh.grads().get::<2>(model.encode.id).map(|grad| values(&grad)).unwrap_or_default();
        want.advance(&settings().lr(0.01).into(), &grad, 1.0);
        let grads = model.grads();
        model = optim.step(0.01, model, grads);
    }
    let after = parameters(&model);
    close("the tied weights", &after[0], &want.weights, 1e-5)?;
    same_bits("their second use", &after[1], &after[0])?;
    same_bits("the frozen and the unused weights", &after[2..].concat(), &before[2..].concat())?;
    equal(
        "the tensors with state",
        optim.inner().parts().iter().map(|part| part.name()).collect(),
        vec!["encode", "unused"],
    )?;

    model.frozen = model.frozen.set_require_grad(true);
    let grads = model.grads();
    model = optim.step(0.01, model, grads);
    ensure!(parameters(&model)[2] != before[2], "the thawed weights did not move");
    equal(
        "the step counts",
        ["encode", "frozen", "unused"].map(|path| optim.inner().step_count(path).ok()),
        [4, 1, 0].map(Some),
    )
}

/// Steps on gradients that are twice the weights. Unlike those of Burn's passes, whose kernels each process
/// tunes anew, they have the same bits everywhere.
fn shrink(optim: &mut Optimizer, model: Mixed, steps: usize) -> Mixed {
    struct Doubled(GradientsParams);
    impl ModuleVisitor for Doubled {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.register(param.id, param.val().inner() * 2.0);
        }
    }
    (0..steps).fold(model, |model, _| {
        let mut grads = Doubled(GradientsParams::new());
        model.visit(&mut grads);
        optim.step(0.05, model, grads.0)
    })
}

/// Loads what [`state_resumes_in_a_new_process`] saved, takes its later steps, and saves the model.
pub fn resume(device: &Device, folder: &Path) -> Result<()> {
    let model = Mixed::new(device).try_load_file(folder.join("model.bpk"))?;
    let mut optim = Config::new(AdamW::new()).init(&model)?;
    optim.load(folder.join("optimizer.safetensors"))?;
    Ok(shrink(&mut optim, model, 3).save_file(folder.join("resumed.bpk"))?)
}

fn state_resumes_in_a_new_process(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut optim = Config::new(settings()).init(&Mixed::new(device))?;
    let model = shrink(&mut optim, Mixed::new(device), 3);
    model.clone().save_file(folder.path().join("model.bpk"))?;
    optim.save(folder.path().join("optimizer.safetensors"))?;

    resume_in_a_new_process(device, "loop", folder.path())?;
    let resumed = Mixed::new(device).try_load_file(folder.path().join("resumed.bpk"))?;
    same_weights(&resumed, &shrink(&mut optim, model, 3))
}

fn another_backend_is_refused(_: &Device) -> Result<()> {
    let model = LinearConfig::new(2, 2).init(&Device::flex().autodiff());
    fails(
        Config::new(settings()).init(&model),
        "\"weight\" is not on one of Burn's CubeCL backends",
    )
}

fn a_refused_step_returns_the_model_as_it_was(device: &Device) -> Result<()> {
    let mut model = Mixed::new(device);
    let mut optim = Config::new(settings()).init(&model)?;
    let before = parameters(&model);
    let mut grads = model.grads(0);
    grads.register(model.linear.weight.id, random(0, [5, 13], device).inner());
    let outcome;
    (model, outcome) = optim.try_step(0.01, model, grads);
    ensure!(
        matches!(&outcome, Err(Error::Shape(path, ..)) if path == "linear.weight"),
        "the outcome is {outcome:?}"
    );

    let grads = model.grads(0);
    model = optim.step(-1.0, model, grads);
    let kept = optim.report();
    ensure!(matches!(kept, Err(Error::Step(_))), "the report is {kept:?}");
    let grads = model.grads(0);
    let file = tempfile::NamedTempFile::new()?;
    model = optim.step(-1.0, model, grads);
    ensure!(optim.save(&file).is_err(), "`save` did not report the refused step");
    optim.load(&file)?;
    same_bits("the weights", &parameters(&model).concat(), &before.concat())?;
    let fresh = shrink(&mut Config::new(settings()).init(&model)?, Mixed::new(device), 2);
    same_weights(&shrink(&mut optim, model, 2), &fresh)
}

fn a_summary_that_is_read_late_is_of_its_own_step(device: &Device) -> Result<()> {
    let config = Config::new(settings())
        .options(Options::new().max_grad_norm(0.1).loss_scale(LossScale::Dynamic));
    let run = |after_step: &mut dyn FnMut(&mut Optimizer)| -> Result<()> {
        let mut model = Small::new(device);
        let mut optim = config.clone().init(&model)?;
        model.scaler = optim.scaler();
        for batch in [0, Small::OVERFLOW, 1, 2] {
            let grads = model.grads(batch);
            model = optim.step(0.01, model, grads);
            after_step(&mut optim);
        }
        Ok(())
    };
    let mut reports = Vec::new();
    let mut summaries = Vec::new();
    run(&mut |optim| reports.push(optim.report()))?;
    run(&mut |optim| summaries.push(optim.summary()))?;
    for ((summary, report), skipped_steps) in summaries.into_iter().zip(reports).zip([0, 1, 1, 1]) {
        let summary = summary.wait()?;
        let report = report?;
        equal(
            "the norm",
            summary.norm.filter(|_| !summary.skipped),
            report.norm.filter(|_| !report.skipped),
        )?;
        equal(
            "the scale and the skips",
            (summary.loss_scale, summary.skipped_steps),
            (report.loss_scale, skipped_steps),
        )?;
    }
    Ok(())
}
