//! The files that release 0.1.1 wrote, in `tests/checkpoints/burn`, mean what they meant then.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::config::Config as _;
use burn::module::{ModuleVisitor, Param};
use burn::nn::conv::{Conv1d, Conv1dConfig};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use cubestep_burn::{Optimizer, OptimizerConfig, Options, Selector};
use cubestep_tests::compare::{close, equal, same_bits};
use safetensors::SafeTensors;

use super::learner::{launch, training};
use super::models::{Seed, Small};
use super::{Case, list, parameters, random, settings};

pub const CASES: &[Case] = list![
    a_stored_learner_resumes,
    a_stored_record_and_a_stored_save_open_whole,
    a_stored_config_trains_to_the_stored_weights,
    the_save_of_a_stored_config_opens_whole,
];

/// The files are part of the program, which also runs where the checkout is not.
macro_rules! stored {
    ($name:literal) => {
        &include_bytes!(concat!("../../../../tests/checkpoints/burn/", $name))[..]
    };
}

/// The model that the stored config has trained. The files depend on all of it.
#[derive(Module, Debug)]
struct Layered {
    embedding: Embedding,
    conv: Conv1d,
    layers: Vec<Linear>,
    norm: LayerNorm,
    head: Linear,
}

impl Layered {
    fn new(device: &Device) -> Self {
        Self {
            embedding: EmbeddingConfig::new(5, 3).init(device),
            conv: Conv1dConfig::new(3, 4, 2).init(device),
            layers: [[4, 6], [6, 5], [5, 4]]
                .map(|[inputs, outputs]| LinearConfig::new(inputs, outputs).init(device))
                .into(),
            norm: LayerNormConfig::new(4).init(device),
            head: LinearConfig::new(4, 2).init(device),
        }
        .map(&mut Seed(0))
    }

    /// Gradients that depend only on the step and on the parameter's place.
    fn grads(&self, step: u64) -> GradientsParams {
        struct Filler(u64, GradientsParams);
        impl ModuleVisitor for Filler {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.0 += 1;
                let device = param.val().device().without_autodiff();
                self.1.register(param.id, random(self.0, param.dims(), &device));
            }
        }
        let mut filler = Filler(1000 * (step + 1), GradientsParams::new());
        self.visit(&mut filler);
        filler.1
    }
}

/// The config of the stored `Learner`.
fn two_groups() -> OptimizerConfig {
    OptimizerConfig::new(settings())
        .options(Options::new().max_grad_norm(0.1))
        .group_by("no decay", settings().weight_decay(0.0), Selector::RankBelow(2))
        .average("default", 0.75)
        .average("no decay", 0.5)
}

/// `model` and its averages are those of a stored JSON file.
fn check_weights(json: &[u8], model: &impl Module, optim: &Optimizer) -> Result<()> {
    let stored: BTreeMap<String, Vec<Vec<f64>>> = serde_json::from_slice(json)?;
    let ours = [("weights", parameters(model)), ("averaged", parameters(&optim.averaged(model)?))];
    for (kind, got) in ours {
        equal("the number of parameters", got.len(), stored[kind].len())?;
        for (index, (got, want)) in got.iter().zip(&stored[kind]).enumerate() {
            close(&format!("parameter {index} of {kind:?}"), got, want, 1e-5)?;
        }
    }
    Ok(())
}

/// `optim` has each array of the stored save `bytes`, and has taken `steps` steps.
fn check_state(bytes: &[u8], optim: &Optimizer, steps: u32) -> Result<()> {
    let entries = SafeTensors::deserialize(bytes)?;
    let checkpoint = cubestep::Checkpoint::from_bytes(bytes)?;
    equal("the number of tensors", optim.inner().parts().len(), checkpoint.tensors().len())?;
    for tensor in checkpoint.tensors() {
        equal("the step count", optim.inner().step_count(&tensor.name)?, steps)?;
        ensure!(!tensor.arrays.is_empty(), "{:?} has no state", tensor.name);
        for array in &tensor.arrays {
            let key = format!("{}/{array}", tensor.name);
            let entry = entries.tensor(&key).with_context(|| key.clone())?;
            let (words, _) = entry.data().as_chunks();
            let want: Vec<_> = words.iter().map(|&word| f32::from_le_bytes(word)).collect();
            same_bits(&key, &optim.inner().read(&tensor.name, array, ..)?, &want)?;
        }
    }
    Ok(())
}

fn write(folder: &Path, name: &str, bytes: &[u8]) -> Result<PathBuf> {
    std::fs::create_dir_all(folder)?;
    std::fs::write(folder.join(name), bytes)?;
    Ok(folder.join(name))
}

fn a_stored_learner_resumes(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let checkpoints = folder.path().join("checkpoint");
    write(&checkpoints, "model-1.bpk", stored!("model-1.bpk"))?;
    write(&checkpoints, "optim-1.bpk", stored!("optim-1.bpk"))?;
    write(&checkpoints, "scheduler-1.bpk", stored!("scheduler-1.bpk"))?;
    let resuming = training(device, folder.path(), 2).checkpoint(1);
    let trained = launch(resuming, Small::new(device), |model| Ok(two_groups().init(model)?))?;
    check_weights(stored!("epoch-2.json"), &trained, &trained.optimizer())
}

fn a_stored_record_and_a_stored_save_open_whole(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let save = stored!("optimizer.safetensors");
    let mut optim = two_groups().init(&Small::new(device))?;
    optim.import_burn(write(folder.path(), "optim.bpk", stored!("optim-1.bpk"))?)?;
    check_state(save, &optim, 4)?;

    let mut optim = two_groups().init(&Small::new(device))?;
    optim.load(write(folder.path(), "optimizer.safetensors", save)?)?;
    check_state(save, &optim, 4)
}

fn a_stored_config_trains_to_the_stored_weights(device: &Device) -> Result<()> {
    let mut model = Layered::new(device);
    let mut optim = OptimizerConfig::load_binary(stored!("config.json"))?.init(&model)?;
    for step in 0..4 {
        let grads = model.grads(step);
        model = optim.step(0.01, model, grads);
    }
    check_weights(stored!("config-trained.json"), &model, &optim)
}

fn the_save_of_a_stored_config_opens_whole(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let save = stored!("config-optimizer.safetensors");
    let config = OptimizerConfig::load_binary(stored!("config.json"))?;
    let mut optim = config.init(&Layered::new(device))?;
    optim.load(write(folder.path(), "optimizer.safetensors", save)?)?;
    check_state(save, &optim, 4)
}
