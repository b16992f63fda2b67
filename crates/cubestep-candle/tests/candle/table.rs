//! The shared table's trainer in candle. Its gradients come from a backward pass.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_nn::{Optimizer as _, VarMap};
use cubestep_candle::{LoadOptions, Optimizer, OptimizerConfig, Overview, Recipe};
use cubestep_tests::table::{Framework, Grads, MODEL, Model, Trainer};

use super::{sorted, values};

pub struct Candle {
    device: Device,
    folder: tempfile::TempDir,
}

impl Candle {
    pub fn new(device: Device) -> Result<Self> {
        Ok(Self { device, folder: tempfile::tempdir()? })
    }
}

/// The table's model, with these weights.
pub fn variables_of(weights: &BTreeMap<String, Vec<f32>>, device: &Device) -> Result<VarMap> {
    let mut vars = VarMap::new();
    for (name, shape) in MODEL {
        vars.get(shape, name, candle_nn::init::ZERO, DType::F32, device)?;
        vars.set_one(name, Tensor::from_slice(&weights[name], shape, device)?)?;
    }
    Ok(vars)
}

pub fn weights_of(vars: &VarMap) -> Result<BTreeMap<String, Vec<f32>>> {
    sorted(vars)?.into_iter().map(|(name, var)| Ok((name, values(&var)?))).collect()
}

pub fn averages_of(optimizer: &Optimizer, vars: &VarMap) -> Result<BTreeMap<String, Vec<f32>>> {
    optimizer.averaged(vars)?.into_iter().map(|(name, own)| Ok((name, values(&own)?))).collect()
}

struct CandleTrainer {
    optimizer: Optimizer,
    vars: VarMap,
    device: Device,
}

impl Framework for Candle {
    fn start(&self, recipe: Recipe, model: Model) -> Result<Box<dyn Trainer + '_>> {
        let vars = variables_of(&model.weights, &self.device)?;
        let trained = sorted(&vars)?.into_iter().filter(|(name, _)| model.trains(name));
        let optimizer = OptimizerConfig::from(recipe).init_named(trained)?;
        Ok(Box::new(CandleTrainer { optimizer, vars, device: self.device.clone() }))
    }

    fn checkpoint_path(&self) -> PathBuf {
        self.folder.path().join("state")
    }
}

impl CandleTrainer {
    fn loss(&self, grads: Grads) -> Result<Tensor> {
        let mut loss = Tensor::zeros((), DType::F32, &self.device)?;
        for (name, var) in sorted(&self.vars)? {
            if let Some(grad) = grads(&name) {
                loss = (loss + (var.sum_all()? * Tensor::new(grad, &self.device)?)?)?;
            }
        }
        Ok(loss)
    }
}

impl Trainer for CandleTrainer {
    fn set_learning_rate(&mut self, lr: f64) -> Result<()> {
        self.optimizer.set_learning_rate(lr);
        Ok(())
    }

    fn step(&mut self, grads: Grads) -> Result<()> {
        Ok(self.optimizer.backward_step(&self.loss(grads)?)?)
    }

    fn accumulate(&mut self, grads: Grads) -> Result<()> {
        let scaled = self.optimizer.scale_loss(&self.loss(grads)?)?;
        Ok(self.optimizer.accumulate(&scaled.backward()?)?)
    }

    fn step_accumulated(&mut self) -> Result<()> {
        Ok(self.optimizer.step_accumulated()?)
    }

    fn unfreeze_head(&mut self) -> Result<()> {
        Ok(self.optimizer.add(&self.vars)?)
    }

    fn fill_head_bias(&mut self, value: f32) -> Result<()> {
        Ok(self.vars.set_one("head.bias", Tensor::full(value, 3, &self.device)?)?)
    }

    fn overview(&self) -> Overview {
        self.optimizer.overview()
    }

    fn loss_scale(&mut self) -> Result<f32> {
        Ok(self.optimizer.report()?.loss_scale)
    }

    fn weights(&mut self) -> Result<BTreeMap<String, Vec<f32>>> {
        weights_of(&self.vars)
    }

    fn averaged(&mut self) -> Result<BTreeMap<String, Vec<f32>>> {
        averages_of(&self.optimizer, &self.vars)
    }

    fn save(&mut self, path: &Path) -> Result<()> {
        Ok(self.optimizer.save(path, &BTreeMap::new())?)
    }

    fn restore(&mut self, path: &Path, options: &LoadOptions) -> Result<()> {
        Ok(self.optimizer.restore(path, options).map(drop)?)
    }
}
