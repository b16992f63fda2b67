//! SGD, and rules of the user's own.

use std::collections::BTreeMap;

use anyhow::Result;
use cubecl::prelude::*;
use cubestep::{
    AdamW, Buffer, Device, ErrorKind, Optimizer, Options, Parameter, Rule, Sgd, Update,
};
use cubestep_examples::lion::Lion;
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
    a_users_rule_gets_groups_clipping_skipping_graphs_and_checkpoints,
    a_checkpoint_of_one_rule_is_refused_by_another,
    a_rule_that_does_not_compile_leaves_every_group_as_it_was,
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
        let (mut weights, mut buffer) = (widen(&run.start), None);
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
    let (mut groups, file) =
        ([LION, Lion { weight_decay: 0.0, ..LION }], tempfile::NamedTempFile::new()?);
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
