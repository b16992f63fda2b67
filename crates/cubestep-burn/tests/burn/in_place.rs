//! The step in place, and a whole training step as one graph.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, ensure};
use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::module::{ModuleVisitor, Param, ParamGroup};
use burn::nn::DropoutConfig;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::Gradients;
use cubestep_burn::{Config, LossScale, Optimizer, Options, Sgd};
use cubestep_tests::compare::{close, equal, same_bits};
use cubestep_tests::oracle::widen;
use cubestep_tests::suite::on_new_thread;

use super::models::{Mixed, Normed, Small};
use super::{
    Case, all_close, burns_settings, fails, list, parameters, random, same_weights, settings,
    values,
};

pub const CASES: &[Case] = list![
    steps_in_place_give_the_numbers_of_plain_steps,
    both_steps_take_the_gradients_of_burns_own_layers,
    steps_in_place_follow_a_model_that_changes,
    work_keeps_its_order_around_a_step_in_place,
    a_graph_gives_the_numbers_of_the_plain_loop,
    a_graph_that_would_be_wrong_is_refused,
];

fn clipped(model: &impl Module) -> Result<Optimizer> {
    Ok(Config::new(settings()).options(Options::new().max_grad_norm(0.1)).init(model)?)
}

fn steps_in_place_give_the_numbers_of_plain_steps(device: &Device) -> Result<()> {
    fn compare<M: Module>(new: impl Fn() -> M, loss: impl Fn(&M, u64) -> Tensor<1>) -> Result<()> {
        let mut plain = new();
        let mut model = new();
        let mut plains = clipped(&plain)?;
        let mut optim = clipped(&model)?;
        for batch in 0..4 {
            let grads = GradientsParams::from_grads(loss(&plain, batch).backward(), &plain);
            plain = plains.step(0.01, plain, grads);
            let grads = loss(&model, batch).backward();
            optim.step_in_place(0.01, &mut model, grads)?;
        }
        optim.report()?;
        ensure!(all_close(&model, &new(), 1e-2).is_err(), "the weights hardly moved");
        all_close(&model, &plain, 1e-5)
    }
    compare(|| Mixed::new(device), Mixed::loss_in_f32)?;
    compare(
        || Normed::new(device),
        |model, batch| model.loss_in_f32(Normed::batch(batch, 4, device)),
    )
}

/// Those gradients have layouts of their own. All three optimizers get the same tensors, since a second backward pass
/// may [round differently](crate::in_f32).
fn both_steps_take_the_gradients_of_burns_own_layers(device: &Device) -> Result<()> {
    struct Copier<'a>(&'a Gradients, GradientsParams);
    impl ModuleVisitor for Copier<'_> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            param.val().grad(self.0).into_iter().for_each(|grad| self.1.register(param.id, grad));
        }
    }
    let mut model = Mixed::new(device);
    let mut plain = model.clone();
    let mut theirs = model.clone();
    let new = || Config::new(settings()).init(&model);
    let mut optim = new()?;
    let mut plains = new()?;
    let mut burns = burns_settings().init();
    for batch in 0..4 {
        let grads = model.loss(batch).backward();
        let copy = || {
            let mut copier = Copier(&grads, GradientsParams::new());
            model.visit(&mut copier);
            copier.1
        };
        (plain, theirs) = (plains.step(0.01, plain, copy()), burns.step(0.01, theirs, copy()));
        optim.step_in_place(0.01, &mut model, grads)?;
    }
    ensure!(all_close(&model, &Mixed::new(device), 1e-2).is_err(), "the weights hardly moved");
    same_weights(&model, &plain)?;
    all_close(&model, &theirs, 1e-5)
}

fn steps_in_place_follow_a_model_that_changes(device: &Device) -> Result<()> {
    let changes: [fn(Small) -> Small; 6] = [
        |model| model,
        |model| model.clone().load_record(Small::new(&model.devices()[0]).into_record()),
        |model| Small { head: model.head.clone().no_grad(), ..model },
        |model| Small { head: Small::layer(7, [4, 5], &model.devices()[0]), ..model },
        |mut model| {
            model.body.weight =
                model.body.weight.map(|weights| weights.transpose().detach().require_grad());
            model
        },
        |model| model,
    ];
    let mut plain = Small::new(device);
    let mut model = Small::new(device);
    let mut plains = clipped(&plain)?;
    let mut optim = clipped(&model)?;
    let first = model.clone();
    for (round, change) in (0..).zip(changes) {
        plain = change(plain)
            .trained(3 * round..3 * round + 3, |model, grads| plains.step(0.1, model, grads));
        model = change(model);
        for batch in 3 * round..3 * round + 3 {
            let grads = model.loss(batch).backward();
            match (round, batch % 3) {
                (4, 1) => on_new_thread(|| optim.step_in_place(0.1, &mut model, grads))?,
                (5, 1) => {
                    model =
                        optim.step(0.1, model.clone(), GradientsParams::from_grads(grads, &model))
                }
                _ => optim.step_in_place(0.1, &mut model, grads)?,
            }
        }
        same_weights(&model, &plain)?;
    }
    same_weights(&first, &Small::new(device))?;

    let clone = model.clone();
    let grads = model.loss(0).backward();
    fails(optim.step_in_place(-1.0, &mut model, grads), "lr")?;
    same_weights(&model, &plain)?;
    let grads = model.loss(0).backward();
    optim.step_in_place(0.1, &mut model, grads)?;
    same_weights(&clone, &model)
}

/// Fusion may join an operation after the step with one before it.
fn work_keeps_its_order_around_a_step_in_place(device: &Device) -> Result<()> {
    let mut model = Param::from_tensor(Tensor::<1>::zeros([8], device));
    let mut optim = Config::new(Sgd::new()).init(&model)?;
    let mut seen = Vec::new();
    let mut sum = Tensor::<1>::zeros([8], device).inner();
    for _ in 0..6 {
        let grads = model.val().sum().backward();
        sum = sum + model.val().inner();
        optim.step_in_place(1.0, &mut model, grads)?;
        sum = sum + model.val().inner() * 100.0;
        seen.push(sum.clone());
    }
    let got: Vec<_> = seen.iter().map(|sum| values(sum)[0]).collect();
    same_bits("the sums", &got, &[-100.0, -301.0, -603.0, -1006.0, -1510.0, -2115.0])
}

/// A rate that changes at each step, and that parts from the norm's after the first.
fn schedule(step: u64) -> ModuleLearningRate {
    ModuleLrScheduler::new(0.02 / (1 + step) as f64)
        .with_group(ParamGroup::from_predicate("norm"), 0.02)
        .step()
}

fn a_graph_gives_the_numbers_of_the_plain_loop(device: &Device) -> Result<()> {
    let config = Config::new(settings())
        .options(Options::new().max_grad_norm(0.1).loss_scale(LossScale::Dynamic));
    let mut plain = Normed::new(device);
    let mut model = Normed::new(device);
    let mut plains = config.clone().init(&plain)?;
    let mut optim = config.init(&model)?;
    let recording = optim.record(&mut model, Normed::batch(9, 4, device), Normed::loss)?;
    ensure!(recording.is_graph(), "no hardware graph was made");
    same_weights(&model.valid(), &plain.valid())?;
    equal("the step count after recording", optim.inner().step_count("conv.weight")?, 0)?;

    let file = tempfile::NamedTempFile::new()?;
    let mut losses = Vec::new();
    for step in 0..8 {
        // One batch overflows, and one has another shape.
        let (tokens, wanted) = Normed::batch(step, if step == 5 { 2 } else { 4 }, device);
        let batch = (tokens, wanted * if step == 2 { 1e38 } else { 1.0 });
        let loss = plain.loss(batch.clone());
        let grads =
            GradientsParams::from_grads(plains.scaler().scale(loss.clone()).backward(), &plain);
        plain = plains.step(schedule(step), plain, grads);
        let replayed = optim.replay(&recording, schedule(step), &mut model, batch)?;
        losses.extend((step != 2).then_some((replayed, loss)));

        let got = optim.report()?;
        let want = plains.report()?;
        equal(
            "the skip and the scale",
            (got.skipped, got.loss_scale),
            (step == 2, want.loss_scale),
        )?;
        equal("the norms", got.tensor_norms.len(), want.tensor_norms.len())?;
        ensure!(got.skipped || got.clip_factor < 1.0, "the step was not clipped");
        if step == 3 {
            optim.save(&file)?;
            optim.load(&file)?;
            [&mut optim, &mut plains]
                .into_iter()
                .try_for_each(|optim| optim.set_max_grad_norm(0.05))?;
        }
    }
    losses
        .iter()
        .try_for_each(|(got, want)| close("the loss", &values(got), &widen(&values(want)), 1e-5))?;
    ensure!(parameters(&model.norm.valid())[2] != [0.0; 7], "the running mean did not move");
    all_close(&model.valid(), &plain.valid(), 1e-5)
}

fn a_graph_that_would_be_wrong_is_refused(device: &Device) -> Result<()> {
    let mut model = Normed::new(device);
    let mut optim = clipped(&model)?;
    let batch = || Normed::batch(0, 4, device);
    let dropout = DropoutConfig::new(0.01).init();
    let with_dropout =
        |model: &Normed, (tokens, wanted)| model.loss((tokens, dropout.forward(wanted)));
    fails(optim.record(&mut model, batch(), with_dropout), "random numbers")?;
    fails(optim.record(&mut model, (), |_, ()| random(0, [1], device)), "does not depend")?;
    let reading = |model: &Normed, batch| {
        let loss = model.loss(batch);
        drop(loss.clone().try_into_data().map(|data| data.iter::<f32>().count()));
        loss
    };
    let outcome =
        catch_unwind(AssertUnwindSafe(|| optim.record(&mut model, batch(), reading).is_ok()));
    ensure!(!outcome.unwrap_or(false), "a step that reads its loss was recorded");
    same_weights(&model.valid(), &Normed::new(device).valid())?;

    let recording = optim.record(&mut model, batch(), Normed::loss)?;
    optim.replay(&recording, 0.01, &mut model, batch())?;
    equal("the step count", optim.inner().step_count("conv.weight")?, 1)?;
    fails(optim.replay(&recording, -1.0, &mut model, batch()), "lr")?;
    fails(clipped(&model)?.replay(&recording, 0.01, &mut model, batch()), "record again")?;
    let mut frozen = model.clone().no_grad();
    fails(optim.replay(&recording, 0.01, &mut frozen, batch()), "record again")?;
    drop(model.loss(batch()));
    fails(optim.replay(&recording, 0.01, &mut model, batch()), "record again")?;
    let recording = optim.record(&mut model, batch(), Normed::loss)?;
    let grads = model.grads(0);
    model = optim.step(0.01, model, grads);
    fails(optim.replay(&recording, 0.01, &mut model, batch()), "record again")
}
