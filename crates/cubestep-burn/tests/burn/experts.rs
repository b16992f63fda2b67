//! Tensors of three axes under Muon.

use anyhow::Result;
use burn::module::Param;
use burn::nn::conv::{Conv1dConfig, ConvTranspose1d, ConvTranspose1dConfig};
use burn::prelude::*;
use cubestep_burn::{Config, Muon, OutputAxis, Selector};
use cubestep_tests::compare::close;
use cubestep_tests::data::uniform;
use cubestep_tests::oracle::{MuonState, widen};

use super::models::{Seed, Small};
use super::rules::{LR, trained};
use super::{Case, fails, list, random, same_weights, settings, values};

pub const CASES: &[Case] = list![
    a_stack_of_experts_must_say_so_and_a_convolution_need_not,
    a_convolution_that_init_did_not_see_resumes
];

#[derive(Module, Debug)]
struct Mixture {
    /// [experts, in, out]
    experts: Param<Tensor<3>>,
    up: ConvTranspose1d,
}

fn a_stack_of_experts_must_say_so_and_a_convolution_need_not(device: &Device) -> Result<()> {
    let model = Mixture {
        experts: Param::from_tensor(random(1, [3, 5, 13], device)),
        up: ConvTranspose1dConfig::new([3, 2], 2).with_bias(false).init(device).map(&mut Seed(0)),
    };
    let muon = Muon::new().matrix_instructions(false);
    let in_a_group = Config::new(settings()).group_by("all", muon.clone(), "*");
    fails(in_a_group.clone().init(&model), "\"experts\" has the shape [3, 5, 13]")?;
    in_a_group.stacks("experts").init(&model)?;

    let config =
        Config::new(settings()).muon(muon.clone(), Selector::Any(vec![])).stacks("experts");
    let before = values(&model.experts.val());
    let after = values(&trained(&mut config.init(&model)?, model, 0..1)?.experts.val());
    let grads = uniform(100, before.len());
    let muon = muon.lr(LR).output_axis(OutputAxis::Last);
    let alone = before.chunks(5 * 13).zip(grads.chunks(5 * 13)).flat_map(|(weights, grad)| {
        let mut expert = MuonState::new(widen(weights));
        expert.step(&muon, &[5, 13], &widen(grad));
        expert.weights
    });
    close("the experts", &after, &alone.collect::<Vec<_>>(), 1e-5)
}

fn a_convolution_that_init_did_not_see_resumes(device: &Device) -> Result<()> {
    let first = Small::layer(0, [5, 13], device);
    let config =
        Config::new(settings()).muon(Muon::new().matrix_instructions(false), Selector::Any(vec![]));
    let later = Conv1dConfig::new(2, 13, 3).with_bias(false).init(device).map(&mut Seed(0));
    let mut optim = config.clone().init(&first)?;
    let (first, later) = trained(&mut optim, (first, later), 0..1)?;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("optimizer.safetensors");
    optim.save(&path)?;

    let mut resumed = config.init(&first)?;
    resumed.load(&path)?;
    let got = trained(&mut resumed, (first.clone(), later.clone()), 1..2)?;
    same_weights(&got, &trained(&mut optim, (first, later), 1..2)?)
}
