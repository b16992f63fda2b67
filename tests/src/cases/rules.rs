//! The element-wise rules but Adam, and rules of the user's own. The vectors check their numbers.

use std::collections::BTreeMap;

use crate::examples::lion::Lion;
use anyhow::Result;
use cubecl::prelude::*;
use cubestep::{
    Adadelta, Adagrad, AdamW, Adamax, Adan, Buffer, Checkpoint, Device, ErrorKind, Groups,
    LoadOptions, MomentType, NAdam, Optimizer, Options, Parameter, Precision, RAdam, RmsProp, Rule,
    SaveOptions, Sgd, TILE, Update,
};
use serde::{Deserialize, Serialize};

use super::failures::do_not_compile;
use super::model::{LENGTHS, Model, name, norm, spoiled};
use super::smallest;
use crate::compare::{close, equal, refused, same_bits};
use crate::data::uniform;
use crate::offline::ON_PURPOSE;
use crate::oracle::{self, clip_factor, widen};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    sgd_matches_pytorch,
    sgd_refuses_what_pytorch_refuses,
    each_rule_resumes_to_the_bit,
    state_that_cannot_be_narrow_is_refused,
    radam_keeps_its_precision_at_any_step,
    a_users_rule_gets_groups_clipping_skipping_graphs_and_checkpoints,
    a_checkpoint_of_one_rule_is_refused_by_another,
    a_rule_that_does_not_compile_leaves_every_group_as_it_was,
    a_rule_with_no_state_that_does_not_compile_is_refused,
    a_rule_with_unusable_state_or_coefficients_is_refused,
];

const LION: Lion = Lion { lr: 0.01, betas: (0.9, 0.99), weight_decay: 0.1 };

/// A run of `torch.optim.SGD` in f64, from `make_sgd_runs.py`.
#[derive(Deserialize)]
struct SgdRun {
    settings: Sgd,
    start: Vec<f32>,
    grads: Vec<Vec<f32>>,
    weights: Vec<f64>,
    momentum_buffer: Option<Vec<f64>>,
}

fn sgd_matches_pytorch(device: &Device) -> Result<()> {
    // Enough copies of each run to fill several tiles.
    const COPIES: usize = 1000;
    for run in serde_json::from_str::<Vec<SgdRun>>(include_str!("../../sgd_runs.json"))? {
        let mut optimizer = Optimizer::new(device, run.settings, Options::new())?;
        optimizer.add([Parameter::owned("w", &run.start.repeat(COPIES))])?;
        let mut weights = widen(&run.start);
        let mut buffer = None;
        for grad in &run.grads {
            optimizer.step([&Buffer::from_slice(device, &grad.repeat(COPIES))?])?;
            oracle::sgd(&run.settings, &mut weights, &mut buffer, &widen(grad));
        }
        close("weights", &optimizer.read("w", "weights", ..)?, &run.weights.repeat(COPIES), 1e-6)?;
        // The benchmark relies on this oracle.
        close(
            "the oracle",
            &weights.iter().map(|&w| w as f32).collect::<Vec<_>>(),
            &run.weights,
            1e-7,
        )?;
        let got = optimizer.read("w", "momentum_buffer", ..);
        match run.momentum_buffer {
            Some(want) => close("momentum_buffer", &got?, &want.repeat(COPIES), 1e-6)?,
            None => refused(got, "is missing")?,
        }
    }
    Ok(())
}

fn sgd_refuses_what_pytorch_refuses(device: &Device) -> Result<()> {
    let with = |sgd| Optimizer::new(device, sgd, Options::new());
    refused(with(Sgd::new().nesterov(true)), "momentum is 0.0, but must be above 0 with nesterov")?;
    refused(with(Sgd::new().nesterov(true).momentum(0.9).dampening(0.1)), "dampening is 0.1")?;
    refused(with(Sgd::new().momentum(-0.1)), "momentum is -0.1")?;
    refused(with(Sgd::new().weight_decay(f64::NAN)), "weight_decay is NaN")
}

/// Each tensor has two parts, which both keep NAdam's one number.
fn each_rule_resumes_to_the_bit(device: &Device) -> Result<()> {
    let device = device.restricted(1 << 16, 8)?;
    let groups = Groups::new(NAdam::new())
        .group("rmsprop", RmsProp::new().centered(true).momentum(0.9))
        .group("adagrad", Adagrad::new().initial_accumulator_value(0.5))
        .group("adadelta", Adadelta::new())
        .group("adamax", Adamax::new())
        .group("radam", RAdam::new())
        .group("adan", Adan::new())
        .group("lion", cubestep::Lion::new());
    let build = || {
        let mut optimizer = Optimizer::with_groups(&device, &groups, Options::new())?;
        let names: Vec<_> = optimizer.groups().map(String::from).collect();
        optimizer
            .add(names.iter().map(|name| Parameter::zeros(name, 4 * TILE + 9).group(name)))
            .map(|()| optimizer)
    };
    let mut first = build()?;
    let mut second = build()?;
    let grad = Buffer::from_slice(&device, &uniform(1, 4 * TILE))?;
    let grads = first.parts().iter().map(|part| grad.slice(..part.range().len()));
    let (grads, options) = (grads.collect::<Result<Vec<_>, _>>()?, SaveOptions::new());
    first.step(&grads)?;
    second
        .restore(&mut Checkpoint::from_bytes(&first.to_bytes(&options)?)?, &LoadOptions::new())?;
    first.step(&grads)?;
    second.step(&grads)?;
    equal(
        "whether the two runs agree",
        first.to_bytes(&options)? == second.to_bytes(&options)?,
        true,
    )
}

fn state_that_cannot_be_narrow_is_refused(device: &Device) -> Result<()> {
    let with = |moments| Options::new().precision(Precision::new().moments(moments));
    refused(
        Optimizer::new(device, RmsProp::new().centered(true), with(MomentType::Bf16)),
        "bf16 moments",
    )?;
    refused(Optimizer::new(device, Adagrad::new(), with(MomentType::Block8)), "8-bit moments")
}

/// In f32, the textbook's formula for the rectifier loses most of its digits.
fn radam_keeps_its_precision_at_any_step(device: &Device) -> Result<()> {
    let mut optimizer = Optimizer::new(device, RAdam::new(), Options::new())?;
    optimizer.add([Parameter::zeros("w", 1)])?;
    let grad = Buffer::filled(device, 1, 3.0f32)?;
    for (beta2, step) in [0.5, 0.9, 0.999, 0.999_99]
        .into_iter()
        .flat_map(|beta2| [5, 6, 7, 1000, 123_456, u32::MAX].map(|step| (beta2, step)))
    {
        optimizer.set_group(
            Optimizer::DEFAULT_GROUP,
            RAdam::new().lr(1.0).betas((0.0, beta2)).eps(0.0),
        )?;
        optimizer.write("w", "weights", 0, &[0.0])?;
        optimizer.write("w", "exp_avg_sq", 0, &[9.0])?;
        optimizer.set_step_count("w", step - 1)?;
        optimizer.step([&grad])?;
        let t = f64::from(step);
        let limit = 2.0 / (1.0 - beta2) - 1.0;
        let correction = -(t * f64::ln(beta2)).exp_m1();
        let r = limit - 2.0 * t * (1.0 - correction) / correction;
        let rect = ((r - 4.0) * (r - 2.0) * limit / ((limit - 4.0) * (limit - 2.0) * r)).sqrt();
        let want = if r > 5.0 { -rect * correction.sqrt() } else { -3.0 };
        close(
            &format!("step {step} with {beta2}"),
            &optimizer.read("w", "weights", ..)?,
            &[want],
            3e-6,
        )?;
    }
    Ok(())
}

/// The tensors of [`LENGTHS`] under AdamW, and then one under each of two groups of Lion.
fn with_lions(device: &Device, groups: &[Lion; 2]) -> Result<Model> {
    let mut model = Model::new(device, Options::new().max_grad_norm(1.0), &LENGTHS)?;
    for (index, lion) in groups.iter().enumerate() {
        model.optimizer.add_group(&name(index), lion.clone())?;
    }
    let start = uniform(50, 5000);
    model.optimizer.add([
        Parameter::owned("lion0", &start).group("t0"),
        Parameter::owned("lion1", &start).group("t1"),
    ])?;
    Ok(model)
}

fn a_users_rule_gets_groups_clipping_skipping_graphs_and_checkpoints(
    device: &Device,
) -> Result<()> {
    let mut groups = [LION, Lion { weight_decay: 0.0, ..LION }];
    let file = tempfile::NamedTempFile::new()?;
    let mut model = with_lions(device, &groups)?;
    let mut want = [(); 2].map(|()| (widen(&uniform(50, 5000)), vec![0.0; 5000]));
    for step in 0..4 {
        if step == 2 {
            groups[1].lr = 0.5;
            model.optimizer.set_lr("t1", 0.5)?;
            model.optimizer.save(&file, &BTreeMap::new())?;
            model.optimizer = with_lions(device, &[LION; 2])?.optimizer;
            model.optimizer.load(&file)?;
        }
        let grads = [model.grads(step), vec![Some(uniform(60 + step, 5000)); 2]].concat();
        let grads = spoiled(grads, 7, if step == 1 { f32::NAN } else { 0.0 });
        let buffers = model.upload(&grads)?;
        let recording = model.optimizer.record(&buffers)?;
        model.optimizer.replay(&recording)?;
        if step != 1 {
            let factor = clip_factor(norm(&grads), 1.0);
            model.expect(&grads, factor);
            for ((lion, (weights, exp_avg)), grad) in
                groups.iter().zip(&mut want).zip(grads[6..].iter().flatten())
            {
                oracle::lion(
                    lion,
                    weights,
                    exp_avg,
                    &grad.iter().map(|&g| factor * f64::from(g)).collect::<Vec<_>>(),
                );
            }
        }
    }
    for (name, (weights, exp_avg)) in ["lion0", "lion1"].into_iter().zip(want) {
        close("Lion's weights", &model.optimizer.read(name, "weights", ..)?, &weights, 1e-6)?;
        close("Lion's exp_avg", &model.optimizer.read(name, "exp_avg", ..)?, &exp_avg, 5e-6)?;
    }
    model.check()
}

fn a_checkpoint_of_one_rule_is_refused_by_another(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    Optimizer::new(device, LION, Options::new())?.save(&file, &BTreeMap::new())?;
    refused(
        Optimizer::new(device, Sgd::new(), Options::new())?.load(&file),
        "is \"lion\", not \"sgd\"",
    )?;
    refused(
        Optimizer::new(device, AdamW::new(), Options::new())?.load(&file),
        "is \"lion\", not \"adamw\"",
    )
}

/// A rule with whatever state and coefficients a case gives it, which never compiles.
#[derive(Clone, Serialize, Deserialize)]
struct Broken {
    lr: f64,
    #[serde(skip)]
    state: &'static [&'static str],
    coefficients: Vec<f64>,
}

impl Rule for Broken {
    const NAME: &'static str = "broken";
    type Update = Self;

    fn state(&self) -> &'static [&'static str] {
        self.state
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
        Ok(self.coefficients.clone())
    }
}

#[cube]
impl Update for Broken {
    fn apply<N: Size>(
        _weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        _state: &mut Sequence<Vector<f32, N>>,
        _lr: f32,
        _k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        do_not_compile();
        grad
    }

    fn prepare(_k: &mut Sequence<f32>, _step: u32) {}
}

fn a_rule_that_does_not_compile_leaves_every_group_as_it_was(device: &Device) -> Result<()> {
    let mut model = Model::new(device, Options::new(), &[5])?;
    model.optimizer.add_group("broken", Broken { lr: 0.1, state: &["s"], coefficients: vec![] })?;
    model.optimizer.add([Parameter::owned("b", &[1.0; 5]).group("broken")])?;
    let grad = Buffer::filled(device, 5, 1.0f32)?;
    refused(model.optimizer.step([&grad, &grad]), ON_PURPOSE)?;
    refused(model.optimizer.record([&grad, &grad]), ON_PURPOSE)?;
    same_bits("the weights", &model.optimizer.read("b", "weights", ..)?, &[1.0; 5])?;
    equal("the step count", model.optimizer.step_count("b")?, 0)?;
    model.optimizer.save(tempfile::NamedTempFile::new()?, &BTreeMap::new())?;
    model.step(&vec![Some(vec![1.0; 5]), None], 1.0)?;
    model.check()
}

/// Where kernels find the weights by their addresses, such a rule has no array of its own for CubeCL to mark as failed.
fn a_rule_with_no_state_that_does_not_compile_is_refused(device: &Device) -> Result<()> {
    let rule = Broken { lr: 0.1, state: &[], coefficients: vec![] };
    let mut optimizer = Optimizer::new(device, rule, Options::new())?;
    let ones = || Buffer::filled(device, 5, 1.0f32);
    optimizer.add([Parameter::adopted("a", &ones()?), Parameter::adopted("b", &ones()?)])?;
    refused(optimizer.step([&ones()?, &ones()?]), ON_PURPOSE)?;
    equal("the step count", optimizer.step_count("a")?, 0)
}

fn a_rule_with_unusable_state_or_coefficients_is_refused(device: &Device) -> Result<()> {
    let device = smallest(device)?;
    let with = |state, coefficients| {
        Optimizer::new(&device, Broken { lr: 0.1, state, coefficients }, Options::new())
    };
    for state in [&["weights"][..], &["step"], &["a/b"], &["a", "a"]] {
        refused(with(state, vec![]), "a state array named")?;
    }
    refused(
        with(&["a", "b", "c", "d"], vec![]),
        "the number of state arrays is 4, and the limit is 3",
    )?;
    refused(with(&[], vec![0.0, f64::NAN]), "coefficient 1 is NaN")?;
    refused(with(&[], vec![0.0; 65]), "the number of coefficients is 65")
}
