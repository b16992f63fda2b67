//! An optimizer and its oracle, stepped side by side.

use anyhow::{Context, Result};
use cubestep::{AdamW, Buffer, Device, Optimizer, Options, Parameter};

use crate::compare::{close, equal, same_bits};
use crate::data::uniform;
use crate::oracle::{self, Settings, Tensor};

/// Lengths that include an empty tensor, partial rows and several tiles.
pub const LENGTHS: [usize; 6] = [1, 9001, 0, 768, 4096, 37];

/// A gradient, or none, for each tensor.
pub type Grads = Vec<Option<Vec<f32>>>;

pub struct Model {
    pub optimizer: Optimizer,
    /// Each tensor's settings and its expected state. Tensor `i` is named by [`name`].
    pub want: Vec<(Settings, Tensor)>,
}

/// AdamW with no decay, on `tensors`.
pub fn adamw_on<'a>(
    device: &Device,
    options: Options,
    tensors: impl IntoIterator<Item = Parameter<'a>>,
) -> Result<Optimizer> {
    let mut optimizer = Optimizer::new(device, AdamW::new().weight_decay(0.0), options)?;
    optimizer.add(tensors)?;
    Ok(optimizer)
}

pub fn name(index: usize) -> String {
    format!("t{index}")
}

pub fn default_settings() -> AdamW {
    AdamW::new().lr(0.01).eps(1e-4).weight_decay(0.1)
}

impl Model {
    /// Owned tensors in the default group.
    pub fn new(device: &Device, options: Options, lengths: &[usize]) -> Result<Self> {
        let mut model = Self {
            optimizer: Optimizer::new(device, default_settings(), options)?,
            want: Vec::new(),
        };
        model.add(Optimizer::DEFAULT_GROUP, default_settings().into(), lengths)?;
        Ok(model)
    }

    pub fn add(&mut self, group: &str, settings: Settings, lengths: &[usize]) -> Result<()> {
        let tensors =
            (self.want.len()..).zip(lengths).map(|(i, &len)| (name(i), uniform(i as u64, len)));
        let tensors: Vec<_> = tensors.collect();
        self.optimizer.add(
            tensors.iter().map(|(name, values)| Parameter::owned(name, values).group(group)),
        )?;
        self.want.extend(tensors.iter().map(|(_, values)| (settings, Tensor::new(values))));
        Ok(())
    }

    /// Gradients for all tensors, which differ with `seed`.
    pub fn grads(&self, seed: u64) -> Grads {
        let tensors = (1000 * (seed + 1)..).zip(&self.want);
        tensors.map(|(seed, (_, tensor))| Some(uniform(seed, tensor.weights.len()))).collect()
    }

    /// `grads` for each part, in an allocation each.
    pub fn upload(&self, grads: &Grads) -> Result<Vec<Option<Buffer>>> {
        let tensors = self.optimizer.parts().chunk_by(|a, b| a.name() == b.name()).zip(grads);
        let pieces = tensors
            .flat_map(|(parts, grad)| parts.iter().map(|part| Some(&grad.as_ref()?[part.range()])));
        let upload = |piece| Buffer::from_slice(self.optimizer.device(), piece);
        pieces.map(|piece| Ok(piece.map(upload).transpose()?)).collect()
    }

    /// Steps the optimizer alone.
    pub fn send(&mut self, grads: &Grads) -> Result<()> {
        let buffers = self.upload(grads)?;
        Ok(self.optimizer.step(&buffers)?)
    }

    /// Steps the oracle alone, with the gradients multiplied by `scale`.
    pub fn expect(&mut self, grads: &Grads, scale: f64) {
        for ((settings, tensor), grad) in self.want.iter_mut().zip(grads) {
            grad.iter().for_each(|grad| tensor.advance(settings, grad, scale));
        }
    }

    pub fn step(&mut self, grads: &Grads, scale: f64) -> Result<()> {
        self.expect(grads, scale);
        self.send(grads)
    }

    /// Every array and count matches the oracle.
    pub fn check(&self) -> Result<()> {
        self.want.iter().enumerate().try_for_each(|(index, (settings, want))| {
            let name = name(index);
            let mut arrays = vec![
                ("weights", &want.weights),
                ("exp_avg", &want.exp_avg),
                ("exp_avg_sq", &want.exp_avg_sq),
            ];
            arrays.extend(settings.of.amsgrad.then_some(("max_exp_avg_sq", &want.max_exp_avg_sq)));
            for (array, want) in arrays {
                close(array, &self.optimizer.read(&name, array, ..)?, want, 5e-6)
                    .context(name.clone())?;
            }
            equal("the step count", self.optimizer.step_count(&name)?.into(), want.step)
                .context(name)
        })
    }
}

/// The norm over all of `grads`.
pub fn norm(grads: &Grads) -> f64 {
    grads.iter().flatten().map(|grad| oracle::sumsq(grad)).sum::<f64>().sqrt()
}

/// `grads` with `value` as the last element of tensor `index`.
pub fn spoiled(mut grads: Grads, index: usize, value: f32) -> Grads {
    grads[index].iter_mut().flat_map(|grad| grad.last_mut()).for_each(|last| *last = value);
    grads
}

/// All that Adam keeps for each tensor, in the order of the names, and then the loss scale.
pub fn snapshot(optimizer: &Optimizer) -> Result<Vec<f32>> {
    let names: std::collections::BTreeSet<_> =
        optimizer.parts().iter().map(|part| part.name()).collect();
    let mut values = Vec::new();
    for name in names {
        for array in ["weights", "exp_avg", "exp_avg_sq"] {
            values.extend(optimizer.read(name, array, ..)?);
        }
        values.push(optimizer.step_count(name)? as f32);
    }
    values.extend(optimizer.loss_scale().read::<f32>()?);
    Ok(values)
}

pub fn same_state(got: &Optimizer, want: &Optimizer) -> Result<()> {
    same_bits("the state", &snapshot(got)?, &snapshot(want)?)
}
