//! A fine-tuning with every kind of choice, against the same run in PyTorch.

use std::ops::Range;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Optimizer as _, VarBuilder, VarMap};
use cubestep_candle::{
    AdamW, AdjustLr, Muon, Optimizer, OptimizerConfig, Options, Schedule, Selector,
};
use cubestep_tests::suite::list;
use cubestep_tests::table::fine_tuning::FineTuning;

use super::Case;
use super::table::{averages_of, variables_of, weights_of};

pub const CASES: &[Case] = list![a_fine_tuning_matches_pytorch_also_when_it_resumes];

/// The step before which the first process stops.
const STOP: usize = 5;

struct Run {
    stored: FineTuning,
    vars: VarMap,
    optimizer: Optimizer,
    schedule: Schedule,
    device: Device,
}

impl Run {
    fn new(device: &Device) -> Result<Self> {
        let stored = FineTuning::load()?;
        let vars = variables_of(&stored.start, device)?;
        let schedule = Schedule::cosine(0.02, 3, 12)?;
        // The stored run does not iterate in f16, as a card with matrix instructions would.
        let muon = Muon::new().adjust_lr_fn(AdjustLr::MatchRmsAdamw).matrix_instructions(false);
        let optimizer = OptimizerConfig::new(AdamW::new().weight_decay(0.1))
            .options(Options::new().max_grad_norm(1.0))
            .muon(muon, "head.*")
            .no_decay(Selector::RankBelow(2))
            .scale_lr("embed.*", 0.25)
            .scale_lr("layers.0.*", 0.5)
            .average_all(0.8)
            .init(&vars)?;
        Ok(Self { stored, vars, optimizer, schedule, device: device.clone() })
    }

    fn train(&mut self, steps: Range<usize>) -> Result<()> {
        let builder = VarBuilder::from_varmap(&self.vars, DType::F32, &self.device);
        let model = candle_nn::seq()
            .add(candle_nn::embedding(10, 8, builder.pp("embed"))?)
            .add(candle_nn::linear(8, 16, builder.pp("layers.0"))?)
            .add_fn(Tensor::tanh)
            .add(candle_nn::linear(16, 12, builder.pp("layers.1"))?)
            .add_fn(Tensor::tanh)
            .add(candle_nn::linear(12, 3, builder.pp("head"))?);
        for step in steps {
            for batch in &self.stored.steps[step] {
                let outputs = model.forward(&Tensor::new(&batch.tokens[..], &self.device)?)?;
                let targets = Tensor::from_slice(&batch.targets, outputs.shape(), &self.device)?;
                self.optimizer.backward_accumulate(&candle_nn::loss::mse(&outputs, &targets)?)?;
            }
            self.optimizer.set_learning_rate(self.schedule.lr(step));
            self.optimizer.step_accumulated()?;
        }
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        self.train(STOP..self.stored.steps.len())?;
        self.stored.check(&weights_of(&self.vars)?, &averages_of(&self.optimizer, &self.vars)?)
    }
}

fn a_fine_tuning_matches_pytorch_also_when_it_resumes(device: &Device) -> Result<()> {
    let mut run = Run::new(device)?;
    run.train(0..STOP)?;
    let folder = tempfile::tempdir()?;
    run.vars.save(folder.path().join("weights"))?;
    run.optimizer.save(folder.path().join("state"), &Default::default())?;
    run.finish()?;

    let backend = if device.is_cuda() { "cuda" } else { "cpu" };
    let mut command = Command::new(std::env::current_exe()?);
    let status = command.args(["--backend", backend, "--resume"]).arg(folder.path()).status()?;
    ensure!(status.success(), "the new process ended with {status}");
    Ok(())
}

/// Finishes the run that an earlier process saved in `folder`.
pub fn resume(device: &Device, folder: &Path) -> Result<()> {
    let mut run = Run::new(device)?;
    run.vars.load(folder.join("weights"))?;
    run.optimizer.load(folder.join("state"))?;
    run.finish()
}
