//! Muon, the other rules beside Adam and SGD, and the average of the weights.

use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use burn::config::Config as _;
use burn::module::{Lora, ModuleVisitor, Param, ParamGroup};
use burn::nn::conv::{Conv1d, Conv1dConfig, ConvTranspose1d, ConvTranspose1dConfig};
use burn::nn::{Embedding, EmbeddingConfig, Linear};
use burn::optim::{AdanConfig, GradientsParams, LambConfig, LionConfig};
use burn::prelude::*;
use burn::train::{InferenceStep, TrainOutput, TrainStep};
use cubestep_burn::{
    Adafactor, Adan, Config, Lamb, Lion, LoadOptions, Muon, Optimizer, Options, OutputAxis,
    Selector, TorchImport,
};
use cubestep_tests::compare::{close, equal, same_bits};
use cubestep_tests::data::uniform;
use cubestep_tests::oracle::{orthogonalised, widen};

use super::learner::{run, training};
use super::models::{Seed, Small};
use super::{
    BETAS, Case, all_close, fails, list, parameters, random, same_weights, settings, values,
};

pub const CASES: &[Case] = list![
    the_rules_of_lion_adan_and_lamb_train_as_burns_do,
    the_rules_of_the_muon_split_follow_their_formulas,
    the_rules_of_the_muon_split_agree_in_place_in_a_graph_and_after_a_load,
    rules_that_would_train_the_wrong_way_are_refused,
    the_rule_of_adafactor_follows_its_formula,
    the_rules_of_muon_and_adafactor_go_on_from_pytorchs_state,
    an_averaged_model_is_a_copy_with_the_averages,
    a_learners_result_can_be_averaged,
    a_learner_validates_with_the_average_and_keeps_the_trained_weights,
    a_strict_load_refuses_to_drop_an_average,
    muon_takes_the_lora_adapters_of_hidden_layers,
];

/// Gives each parameter its own stretch of a list of numbers as its gradient, whatever the weights are.
struct Feed(Vec<f32>, GradientsParams);

impl ModuleVisitor for Feed {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let own = self.0.drain(..param.shape().num_elements()).collect();
        let device = param.device().without_autodiff();
        self.1.register(
            param.id,
            Tensor::<D>::from_data(TensorData::new(own, param.dims()), &device),
        );
    }
}

fn grads(model: &impl Module, step: u64) -> GradientsParams {
    let mut feed = Feed(uniform(100 + step, model.num_params()), GradientsParams::new());
    model.visit(&mut feed);
    feed.1
}

pub fn trained<M: Module>(
    optim: &mut Optimizer,
    model: M,
    steps: std::ops::Range<u64>,
) -> Result<M> {
    let model = steps.fold(model, |model, step| {
        let grads = grads(&model, step);
        optim.step(LR, model, grads)
    });
    optim.report()?;
    Ok(model)
}

pub const LR: f64 = 0.01;

/// `config`, once it has been through JSON.
fn stored(config: Config) -> Result<Config> {
    Ok(Config::load_binary(config.to_string().as_bytes())?)
}

fn the_rules_of_lion_adan_and_lamb_train_as_burns_do(device: &Device) -> Result<()> {
    let ((b1, b2), betas) = (BETAS, (BETAS.0.into(), BETAS.1.into()));
    let pairs = [
        (
            Config::new(Lion::new().betas(betas).weight_decay(0.5)),
            LionConfig::new().with_beta_1(b1).with_beta_2(b2).with_weight_decay(0.5).init(),
        ),
        (
            Config::new(Adan::new().weight_decay(0.5)),
            AdanConfig::new().with_weight_decay(0.5).init(),
        ),
        (
            Config::new(Lamb::new().betas(betas).weight_decay(0.5)),
            LambConfig::new().with_beta_1(b1).with_beta_2(b2).with_weight_decay(0.5).init(),
        ),
    ];
    let new = || Param::from_tensor(random(1, [7, 13], device));
    pairs.into_iter().try_for_each(|(config, mut burns)| {
        let ours = new();
        let mut theirs = new();
        let ours = trained(&mut stored(config)?.init(&ours)?, ours, 0..5)?;
        for step in 0..5 {
            let grads = grads(&theirs, step);
            theirs = burns.step(LR, theirs, grads);
        }
        all_close(&ours, &theirs, 1e-5)
    })
}

/// A layer of each kind that the split tells apart. Only `wide`, `tall` and `conv` have hidden matrices.
#[derive(Module, Debug)]
struct Layers {
    embedding: Embedding,
    wide: Linear,
    tall: Linear,
    conv: Conv1d,
    up: ConvTranspose1d,
    head: Linear,
}

impl Layers {
    fn new(device: &Device) -> Self {
        Self {
            embedding: EmbeddingConfig::new(11, 7).init(device),
            wide: Small::layer(0, [5, 13], device),
            tall: Small::layer(0, [13, 5], device),
            conv: Conv1dConfig::new(2, 13, 3).with_bias(false).init(device),
            up: ConvTranspose1dConfig::new([3, 2], 2).with_bias(false).init(device),
            head: Small::layer(0, [2, 3], device),
        }
        .map(&mut Seed(0))
    }
}

/// The loss whose gradients are `numbers`, as in [`grads`].
fn loss(model: &impl Module, numbers: Tensor<1>) -> Tensor<1> {
    struct Flat(Vec<Tensor<1>>);
    impl ModuleVisitor for Flat {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(param.val().reshape([-1]));
        }
    }
    let mut flat = Flat(Vec::new());
    model.visit(&mut flat);
    (Tensor::cat(flat.0, 0) * numbers).sum()
}

fn muon() -> Muon {
    Muon::new().matrix_instructions(false)
}

/// It clips each step, to a norm of 1.
fn split() -> Config {
    let config = Config::new(settings()).options(Options::new().max_grad_norm(1.0));
    config.muon(muon(), "head.*").lr_factor("muon", 10.0)
}

fn norm(values: &[f64]) -> f64 {
    values.iter().map(|value| value * value).sum::<f64>().sqrt()
}

fn the_rules_of_the_muon_split_follow_their_formulas(device: &Device) -> Result<()> {
    let model = Layers::new(device);
    let start = parameters(&model);
    let count = model.num_params();
    let mut optim = stored(split())?.init(&model)?;
    optim.set_group("muon", muon().momentum(0.75))?;
    let got = parameters(&trained(&mut optim, model, 0..3)?);

    let mut first = 0;
    for (index, (start, got)) in start.iter().zip(got).enumerate() {
        // The rows of each hidden matrix, and its outputs over its inputs.
        let hidden = [(1, 5, 13.0f64 / 5.0), (3, 13, 5.0 / 13.0), (5, 13, 13.0 / 6.0)];
        let hidden = hidden.into_iter().find(|matrix| matrix.0 == index);
        let mut want = widen(start);
        let len = start.len();
        let mut m = vec![0.0; len];
        let mut v = vec![0.0; len];
        let b1 = f64::from(BETAS.0);
        let b2 = f64::from(BETAS.1);
        for step in 1..=3 {
            let all = widen(&uniform(99 + step as u64, count));
            let g: Vec<_> = all[first..][..len].iter().map(|g| g / norm(&all)).collect();
            if let Some((_, rows, aspect)) = hidden {
                (0..len).for_each(|at| m[at] = 0.75 * m[at] + 0.25 * g[at]);
                let update: Vec<_> = (0..len).map(|at| 0.75 * m[at] + 0.25 * g[at]).collect();
                for (w, x) in want.iter_mut().zip(orthogonalised(&Muon::new(), &update, len / rows))
                {
                    *w -= 10.0 * LR * (0.1 * *w + aspect.max(1.0).sqrt() * x);
                }
                continue;
            }
            for at in 0..len {
                m[at] = b1 * m[at] + (1.0 - b1) * g[at];
                v[at] = b2 * v[at] + (1.0 - b2) * g[at] * g[at];
                let root = (v[at] / (1.0 - b2.powi(step))).sqrt() + 1e-5;
                want[at] -= LR * (0.125 * want[at] + m[at] / (1.0 - b1.powi(step)) / root);
            }
        }
        close(&format!("parameter {index}"), &got, &want, 2e-5)?;
        first += len;
    }
    Ok(())
}

fn the_rules_of_the_muon_split_agree_in_place_in_a_graph_and_after_a_load(
    device: &Device,
) -> Result<()> {
    let plain = Layers::new(device);
    let mut model = Layers::new(device);
    let plain = trained(&mut split().init(&plain)?, plain, 0..4)?;
    let numbers = |step: u64| random(100 + step, [plain.num_params()], device);

    let file = tempfile::NamedTempFile::new()?;
    let mut optim = split().init(&model)?;
    for step in 0..2 {
        let grads = loss(&model, numbers(step)).backward();
        optim.step_in_place(LR, &mut model, grads)?;
    }
    optim.save(&file)?;
    let mut optim = split().muon(muon().momentum(0.5), "head.*").init(&model)?;
    optim.load(&file)?;
    let recording = optim.record(&mut model, numbers(9), loss)?;
    ensure!(recording.is_graph(), "no hardware graph was made");
    (2..4)
        .try_for_each(|step| optim.replay(&recording, LR, &mut model, numbers(step)).map(drop))?;
    all_close(&model, &plain, 1e-6)
}

fn rules_that_would_train_the_wrong_way_are_refused(device: &Device) -> Result<()> {
    let model = Layers::new(device);
    let config = || Config::new(settings());
    let two = Selector::Any(vec!["head.*".into(), "cnov.*".into()]);
    for output_layer in ["head".into(), "head.bias".into(), two] {
        fails(
            config().muon(muon(), output_layer).init(&model),
            "which must have a matrix, takes none",
        )?;
    }
    fails(config().muon(muon(), "*").init(&model), "\"muon\" takes none")?;
    config().muon(muon(), Selector::Any(Vec::new())).init(&model)?;

    let last = muon().output_axis(OutputAxis::Last);
    fails(config().group_by("own", muon(), "wide.weight").init(&model), "OutputAxis::Last")?;
    fails(config().group_by("own", last.clone(), "conv.*").init(&model), "OutputAxis::First")?;
    split().group_by("own", last, "wide.weight").init(&model)?;

    fails(split().lr_factor("moun", 2.0).init(&model), "\"moun\"")?;
    fails(split().lr_factor("muon", f64::NAN).init(&model), "lr_factor")?;
    fails(split().init(&model)?.averaged(&model), "no average")
}

fn the_rule_of_adafactor_follows_its_formula(device: &Device) -> Result<()> {
    const SHAPE: [usize; 2] = [5, 13];
    let ([rows, columns], model) = (SHAPE, Param::from_tensor(random(1, SHAPE, device)));
    let mut want = widen(&values(&model));
    let mut row = vec![0.0; rows];
    let mut column = vec![0.0; columns];
    let mut optim = stored(Config::new(Adafactor::new().weight_decay(0.5)))?.init(&model)?;
    let rms = |values: &[f64]| norm(values) / (values.len() as f64).sqrt();
    for step in 0..3 {
        let g = widen(&uniform(100 + step, want.len()));
        let share = (1.0 + step as f64).powf(-0.8);
        row.iter_mut().chain(&mut column).for_each(|line| *line *= 1.0 - share);
        for (at, g) in g.iter().enumerate() {
            row[at / columns] += share * g * g / columns as f64;
            column[at % columns] += share * g * g / rows as f64;
        }
        let mean = row.iter().sum::<f64>() / rows as f64;
        let root = |at: usize| (row[at / columns] * column[at % columns] / mean).sqrt();
        let update: Vec<_> = (0..g.len()).map(|at| g[at] / root(at)).collect();
        let size = rms(&want) / rms(&update).max(1.0);
        want.iter_mut().zip(update).for_each(|(w, u)| *w -= LR * (0.5 * *w + size * u));
    }
    let model = trained(&mut optim, model, 0..3)?;
    close("the weights", &values(&model), &want, 1e-5)
}

fn the_rules_of_muon_and_adafactor_go_on_from_pytorchs_state(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    // PyTorch's two matrices, which are [out, in]. The second is the output layer.
    let theirs = Vec::from([1, 2].map(|seed| Param::from_tensor(random(seed, [13, 5], device))));
    let mut torch = Config::new(Adafactor::new()).group_by("hidden", muon(), "0").init(&theirs)?;
    let theirs = trained(&mut torch, theirs, 0..2)?;
    torch.save(&file)?;

    let layers = |theirs: &[Param<Tensor<2>>]| -> Vec<_> {
        let weights = theirs.iter().map(|own| Param::from_tensor(own.val().transpose().detach()));
        weights.map(|weight| Linear { weight, bias: None }).collect()
    };
    let ours = layers(&theirs);
    let mut optim = Config::new(Adafactor::new()).muon(muon(), "1.*").init(&ours)?;
    let import = TorchImport::new().rename(|name| format!("{name}.weight"));
    fails(optim.import_torch(&file, &import.clone().transpose(|_| false)), "unlike its group")?;
    optim.import_torch(&file, &import)?;

    let given = grads(&theirs, 2);
    let mut turned = GradientsParams::new();
    for (own, layer) in theirs.iter().zip(&ours) {
        given
            .get::<2>(own.id)
            .into_iter()
            .for_each(|grad| turned.register(layer.weight.id, grad.transpose()));
    }
    all_close(&optim.step(LR, ours, turned), &layers(&torch.step(LR, theirs, given)), 1e-5)
}

fn an_averaged_model_is_a_copy_with_the_averages(device: &Device) -> Result<()> {
    // The second matrix keeps no average.
    let config =
        Config::new(settings()).group_by("plain", settings(), "1").average("default", 0.75);
    let new = || [1, 2].map(|seed| Param::from_tensor(random(seed, [5, 13], device)));
    let mut model = new();
    let mut optim = stored(config.clone())?.init(&model)?;
    same_weights(&optim.averaged(&model)?, &new())?;

    let step = |optim: &mut Optimizer, model: &mut [_; 2], step| {
        let grads = loss(model, random(step, [130], device)).backward();
        optim.step_in_place(0.1, model, grads).map(|()| parameters(model))
    };
    let first = step(&mut optim, &mut model, 0)?;
    let second = step(&mut optim, &mut model, 1)?;
    let averaged = optim.averaged(&model)?;
    let file = tempfile::NamedTempFile::new()?;
    same_bits("the model", &parameters(&model).concat(), &second.concat())?;
    optim.save(&file)?;
    // It has other ids, as a model that was loaded has.
    let loaded = model.each_ref().map(|own| Param::from_tensor(own.val().detach()));
    let mut resumed = config.init(&model)?;
    resumed.load(&file)?;
    same_weights(&resumed.averaged(&loaded)?, &averaged)?;

    step(&mut optim, &mut model, 2)?;
    let want =
        widen(&first[0]).into_iter().zip(widen(&second[0])).map(|(a, b)| 0.75 * a + 0.25 * b);
    close("the average", &values(&averaged[0]), &want.collect::<Vec<_>>(), 1e-6)?;
    same_bits("the weights with no average", &values(&averaged[1]), &second[1])?;
    equal("whether it trains", averaged[0].is_require_grad(), false)
}

fn a_learners_result_can_be_averaged(device: &Device) -> Result<()> {
    let config = Config::new(settings()).average("default", 0.75).lr_factor("default", 2.0);
    let folder = tempfile::tempdir()?;
    let plain = Small::new(device);
    let model = Small::new(device);
    let mut optim = config.clone().init(&plain)?;
    let plain = plain.trained(0..4, |model, grads| optim.step(LR, model, grads));
    let learner = config.init(&model)?.into_learner(model, LR);
    let result = training(device, folder.path(), 1).launch(learner);
    let averaged = result.model.optimizer().averaged(&result.model)?.into_model();
    ensure!(all_close(&averaged, &plain, 1e-3).is_err(), "the average is the last weights");
    all_close(&averaged, &optim.averaged(&plain)?, 1e-6)
}

/// A model that notes the weights that each batch is validated with.
#[derive(Module, Debug)]
struct Watched {
    small: Small,
    #[module(skip)]
    validated: Arc<Mutex<Vec<Vec<f32>>>>,
}

impl TrainStep for Watched {
    type Input = u64;
    type Output = ();

    fn step(&self, batch: u64) -> TrainOutput<()> {
        TrainOutput { grads: self.small.grads(batch), item: () }
    }
}

impl InferenceStep for Watched {
    type Input = u64;
    type Output = ();

    fn step(&self, _: u64) {
        self.validated.lock().expect("no holder panics").push(parameters(self).concat());
    }
}

fn a_learner_validates_with_the_average_and_keeps_the_trained_weights(
    device: &Device,
) -> Result<()> {
    let config = Config::new(settings()).average("default", 0.75);
    let folder = tempfile::tempdir()?;
    let model = Watched { small: Small::new(device), validated: Arc::default() };
    let without = Config::new(settings()).init(&model)?;
    fails(without.into_learner_with_average(model.clone(), LR), "no average")?;
    let learner = config.clone().init(&model)?.into_learner_with_average(model.clone(), LR)?;
    let result = run(training(device, folder.path(), 2), learner)?;

    let validated = model.validated.lock().expect("no holder panics").clone();
    equal("the validated batches", validated.len(), 8)?;
    let mut plain = Small::new(device);
    let mut optim = config.init(&plain)?;
    for epoch in 0..2 {
        plain = plain.trained(0..4, |model, grads| optim.step(LR, model, grads));
        let average = widen(&parameters(&optim.averaged(&plain)?).concat());
        close("the validated weights", &validated[4 * epoch], &average, 1e-6)?;
    }
    all_close(&model.try_load_file(folder.path().join("checkpoint/model-2.bpk"))?, &plain, 1e-6)?;
    all_close(&result.optimizer().averaged(&result)?, &optim.averaged(&plain)?, 1e-6)?;
    all_close(&result.into_model(), &plain, 1e-6)
}

fn a_strict_load_refuses_to_drop_an_average(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let config = || Config::new(settings()).group_by("body", settings(), "body.*");
    let model = Small::new(device);
    let mut optim = config().average("body", 0.75).init(&model)?;
    let model = trained(&mut optim, model, 0..2)?;
    optim.save(&file)?;

    let frozen = Small { body: model.body.clone().no_grad(), ..model.clone() };
    for model in [model, frozen] {
        let mut optim = config().average("default", 0.75).init(&model)?;
        fails(optim.load(&file), "has an average of \"body.weight\"")?;
        fails(optim.restore(&file, &LoadOptions::new().allow_missing()), "has an average")?;
        equal("the step count after a refusal", optim.inner().step_count("head.bias")?, 0)?;
        optim.restore(&file, &LoadOptions::new().allow_extra())?;
        equal("the step count", optim.inner().step_count("body.bias")?, 2)?;
        config().average("body", 0.5).init(&model)?.load(&file)?;
    }
    Ok(())
}

fn muon_takes_the_lora_adapters_of_hidden_layers(device: &Device) -> Result<()> {
    let base = Layers::new(device);
    let head = ParamGroup::ids_from_module(base.head.clone());
    let model = base.apply_lora(Lora::new(2, 4.0));
    for output_layer in [Selector::from("head.*"), "head.weight".into(), head.into()] {
        let optim = Config::new(settings()).muon(muon(), output_layer).init(&model)?;
        let names = optim.inner().parts().iter().map(|part| part.name());
        let has_muon = |name: &&str| optim.inner().read(name, "momentum_buffer", ..).is_ok();
        equal(
            "the tensors with Muon",
            names.filter(has_muon).collect(),
            vec![
                "wide.weight.lora.a",
                "wide.weight.lora.b",
                "tall.weight.lora.a",
                "tall.weight.lora.b",
            ],
        )?;
    }
    let other_axis = Config::new(settings()).group_by("own", muon(), "wide.weight.lora.b");
    fails(other_axis.init(&model), "OutputAxis::Last")?;

    // `b` starts at zero, and has 13 outputs for its 2 inputs.
    let config = Config::new(settings()).muon(muon(), Selector::Any(Vec::new()));
    let layer = trained(&mut config.init(&model.wide)?, model.wide, 0..1)?;
    let grad = widen(&uniform(100, layer.num_params())[5 * 13 + 5 * 2..][..2 * 13]);
    let want: Vec<_> =
        orthogonalised(&Muon::new(), &grad, 13).iter().map(|x| -LR * 6.5f64.sqrt() * x).collect();
    close("the adapter", &parameters(&layer)[2], &want, 2e-5)
}
