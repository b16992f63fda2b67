//! A fine-tuning with every kind of choice, against the same run in PyTorch.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use burn::optim::GradientsParams;
use burn::prelude::*;
use cubestep_burn::{
    AdamW, AdjustLr, Muon, Optimizer, OptimizerConfig, Options, Schedule, Selector,
};
use cubestep_tests::table::fine_tuning::{Batch, FineTuning};

use super::table::Network;
use super::{Case, list, resume_in_a_new_process};

pub const CASES: &[Case] = list![a_fine_tuning_matches_pytorch_also_when_it_resumes];

/// The step before which the first process stops.
const STOP: usize = 5;

struct Run {
    stored: FineTuning,
    model: Network,
    optim: Optimizer,
    schedule: Schedule,
}

fn loss_of(model: &Network, batch: &Batch) -> Tensor<1> {
    let device = model.head.weight.device();
    let count = batch.tokens.len();
    let tokens = Tensor::from_data(TensorData::new(batch.tokens.clone(), [1, count]), &device);
    let targets = Tensor::from_data(TensorData::new(batch.targets.clone(), [1, count, 3]), &device);
    let embedded = model.embed.forward(tokens);
    let hidden = model.layers.iter().fold(embedded, |hidden, layer| layer.forward(hidden).tanh());
    (model.head.forward(hidden) - targets).square().mean()
}

impl Run {
    fn new(stored: FineTuning, model: Network) -> Result<Self> {
        let schedule = Schedule::cosine(0.02, 3, 12)?;
        // The stored run does not iterate in f16, as a card with matrix instructions would.
        let muon = Muon::new().adjust_lr_fn(AdjustLr::MatchRmsAdamw).matrix_instructions(false);
        let optim = OptimizerConfig::new(AdamW::new().weight_decay(0.1))
            .options(Options::new().max_grad_norm(1.0))
            .muon(muon, "head.*")
            .no_decay(Selector::RankBelow(2))
            .scale_lr("embed.*", 0.25)
            .scale_lr("layers.0.*", 0.5)
            .average_all(0.8)
            .init(&model)?;
        Ok(Self { stored, model, optim, schedule })
    }

    fn train(mut self, steps: Range<usize>) -> Result<Self> {
        for step in steps {
            for batch in &self.stored.steps[step] {
                let grads = loss_of(&self.model, batch).backward();
                self.optim
                    .accumulate(&self.model, GradientsParams::from_grads(grads, &self.model))?;
            }
            self.model = self.optim.step_accumulated(self.schedule.lr(step), self.model);
        }
        Ok(self)
    }

    fn finish(self) -> Result<()> {
        let end = self.stored.steps.len();
        let run = self.train(STOP..end)?;
        run.stored.check(&run.model.weights(), &run.optim.averaged(&run.model)?.weights())
    }
}

fn a_fine_tuning_matches_pytorch_also_when_it_resumes(device: &Device) -> Result<()> {
    let stored = FineTuning::load()?;
    let model = Network::new(&stored.start, device);
    let mut run = Run::new(stored, model)?.train(0..STOP)?;
    let folder = tempfile::tempdir()?;
    run.model.clone().save_file(folder.path().join("model.bpk"))?;
    run.optim.save(folder.path().join("state"))?;
    run.finish()?;
    resume_in_a_new_process(device, "fine-tuning", folder.path()).map(drop)
}

/// Finishes the run that an earlier process saved in `folder`.
pub fn resume(device: &Device, folder: &Path) -> Result<()> {
    let stored = FineTuning::load()?;
    let model = Network::new(&stored.start, device).try_load_file(folder.join("model.bpk"))?;
    let mut run = Run::new(stored, model)?;
    run.optim.load(folder.join("state"))?;
    run.finish()
}
