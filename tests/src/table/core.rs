//! The table's trainer on the core's own optimizer.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cubestep::{
    Buffer, Checkpoint, Device, Gradients, LoadOptions, Optimizer, Overview, Parameter, Recipe,
};

use super::trainer::{Framework, Grads, MODEL, Model, Trainer};

pub(crate) struct Core {
    device: Device,
    folder: tempfile::TempDir,
}

impl Core {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { device: device.clone(), folder: tempfile::tempdir()? })
    }
}

struct CoreTrainer {
    optimizer: Optimizer,
    weights: BTreeMap<&'static str, Buffer>,
}

/// The tensors for whose name `is_wanted` is true.
fn parameters(
    weights: &BTreeMap<&str, Buffer>,
    is_wanted: impl Fn(&str) -> bool,
) -> Vec<Parameter<'static>> {
    let wanted = MODEL.iter().filter(|(name, _)| is_wanted(name));
    wanted.map(|(name, shape)| Parameter::adopted(name, &weights[name]).shape(shape)).collect()
}

impl Framework for Core {
    fn start(&self, recipe: Recipe, model: Model) -> Result<Box<dyn Trainer + '_>> {
        let mut weights = BTreeMap::new();
        for (name, _) in MODEL {
            weights.insert(name, Buffer::from_slice(&self.device, &model.weights[name])?);
        }
        let optimizer =
            recipe.init(&self.device, parameters(&weights, |name| model.trains(name)))?;
        Ok(Box::new(CoreTrainer { optimizer, weights }))
    }

    fn checkpoint_path(&self) -> PathBuf {
        self.folder.path().join("state")
    }
}

impl CoreTrainer {
    fn scaled(&mut self, grads: Grads) -> Result<Gradients> {
        let scale = self.loss_scale()?;
        let mut scaled = Gradients::new();
        for (name, weights) in &self.weights {
            if let Some(grad) = grads(name) {
                scaled
                    .insert(name, &Buffer::filled(weights.device(), weights.len(), grad * scale)?);
            }
        }
        Ok(scaled)
    }
}

impl Trainer for CoreTrainer {
    fn set_learning_rate(&mut self, lr: f64) -> Result<()> {
        Ok(self.optimizer.set_learning_rate(lr)?)
    }

    fn step(&mut self, grads: Grads) -> Result<()> {
        let grads = self.scaled(grads)?;
        Ok(self.optimizer.step(&grads)?)
    }

    fn accumulate(&mut self, grads: Grads) -> Result<()> {
        let grads = self.scaled(grads)?;
        Ok(self.optimizer.accumulate(&grads)?)
    }

    fn step_accumulated(&mut self) -> Result<()> {
        Ok(self.optimizer.step_accumulated()?)
    }

    fn unfreeze_head(&mut self) -> Result<()> {
        Ok(self.optimizer.add(parameters(&self.weights, |name| name.starts_with("head.")))?)
    }

    fn fill_head_bias(&mut self, value: f32) -> Result<()> {
        Ok(self.weights["head.bias"].fill(value)?)
    }

    fn overview(&self) -> Overview {
        self.optimizer.overview()
    }

    fn loss_scale(&mut self) -> Result<f32> {
        Ok(self.optimizer.loss_scale().read()?[0])
    }

    fn weights(&mut self) -> Result<BTreeMap<String, Vec<f32>>> {
        self.weights.iter().map(|(&name, weights)| Ok((name.into(), weights.read()?))).collect()
    }

    fn averaged(&mut self) -> Result<BTreeMap<String, Vec<f32>>> {
        self.optimizer.swap_in_average()?;
        let averaged = self.weights();
        self.optimizer.swap_out_average()?;
        averaged
    }

    fn save(&mut self, path: &Path) -> Result<()> {
        Ok(self.optimizer.save(path, &BTreeMap::new())?)
    }

    fn restore(&mut self, path: &Path, options: &LoadOptions) -> Result<()> {
        self.optimizer.restore(&mut Checkpoint::open(path)?, options)?;
        Ok(())
    }
}
