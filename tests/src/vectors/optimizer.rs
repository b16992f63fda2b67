//! The `optimizer` vectors.

use anyhow::{Context, Result, ensure};
use cubestep::{Buffer, Device, LossScale, Optimizer, Options, Parameter, Report};
use serde::Deserialize;

use super::Vector;
use super::format::{Array, Final, Group, Number, Step, Tensor};
use crate::compare::{equal, relatively_close};

#[derive(Deserialize)]
pub struct Model {
    groups: Vec<Group>,
    tensors: Vec<Tensor>,
    steps: Vec<Step>,
    max_grad_norm: Option<Number>,
    loss_scale: Option<Number>,
    #[serde(default)]
    skip_nonfinite: bool,
}

#[derive(Deserialize)]
pub struct Expected {
    tensors: Vec<Final<Array>>,
    skipped: Option<Vec<bool>>,
    norms: Option<Vec<Option<Number>>>,
}

impl Model {
    fn options(&self) -> Options {
        let mut options = Options::new();
        if let Some(max_norm) = self.max_grad_norm {
            options = options.max_grad_norm(max_norm.get());
        }
        if let Some(scale) = self.loss_scale {
            options = options.loss_scale(LossScale::Fixed(scale.get()));
        }
        if self.skip_nonfinite { options.skip_nonfinite() } else { options }
    }

    /// Groups and tensors are named by their indices.
    fn build(&self, device: &Device) -> cubestep::Result<Optimizer> {
        let mut optimizer = Optimizer::new(device, cubestep::AdamW::new(), self.options())?;
        for (index, group) in self.groups.iter().enumerate() {
            group.settings().add_group(&mut optimizer, &index.to_string())?;
        }
        let inputs =
            self.tensors.iter().map(|tensor| (tensor.values.f32(), tensor.group.to_string()));
        let inputs: Vec<_> = inputs.collect();
        let parameters = inputs.iter().enumerate();
        optimizer
            .add(parameters.map(|(i, (values, group))| {
                Parameter::owned(&i.to_string(), values).group(group)
            }))?;

        for (index, tensor) in self.tensors.iter().enumerate() {
            let name = index.to_string();
            optimizer.set_step_count(&name, tensor.step as u32)?;
            let arrays = [&tensor.exp_avg, &tensor.exp_avg_sq, &tensor.max_exp_avg_sq];
            for (array, values) in
                ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"].into_iter().zip(arrays)
            {
                values
                    .iter()
                    .try_for_each(|values| optimizer.write(&name, array, 0, &values.f32()))?;
            }
        }
        Ok(optimizer)
    }
}

/// A buffer for each part of each gradient. A tensor's last part takes whatever is left, so that a
/// gradient of the wrong length reaches the library as it is.
pub(super) fn upload(
    optimizer: &Optimizer,
    grads: &[Option<Array>],
) -> cubestep::Result<Vec<Option<Buffer>>> {
    let mut tensors = optimizer.parts().chunk_by(|a, b| a.name() == b.name());
    let mut buffers = Vec::new();
    for grad in grads {
        let parts = tensors.next().unwrap_or_default();
        let values = grad.as_ref().map(Array::f32);
        let mut rest = values.as_deref();
        for index in 0..parts.len().max(1) {
            let len = if index + 1 < parts.len() { parts[index].range().len() } else { usize::MAX };
            let piece = rest.as_mut().and_then(|rest| rest.split_off(..len.min(rest.len())));
            buffers.push(
                piece.map(|piece| Buffer::from_slice(optimizer.device(), piece)).transpose()?,
            );
        }
    }
    Ok(buffers)
}

impl Vector for Model {
    type Expected = Expected;
    type Got = (Vec<Final<Vec<f32>>>, Vec<Report>);

    fn validate(&self) -> Result<()> {
        ensure!(
            self.tensors.iter().all(|tensor| u32::try_from(tensor.step).is_ok()),
            "a step is past 2^32"
        );
        Ok(())
    }

    fn run(&self, device: &Device) -> cubestep::Result<Self::Got> {
        let mut optimizer = self.build(device)?;
        let mut reports = Vec::new();
        for step in &self.steps {
            for (group, lr) in step.lr.iter().enumerate() {
                optimizer.set_lr(&group.to_string(), lr.get())?;
            }
            let grads = upload(&optimizer, &step.grads)?;
            optimizer.step(&grads)?;
            reports.push(optimizer.report()?);
        }
        let tensors = (0..self.tensors.len()).map(|index| {
            let name = index.to_string();
            Ok(Final {
                values: optimizer.read(&name, "weights", ..)?,
                exp_avg: optimizer.read(&name, "exp_avg", ..)?,
                exp_avg_sq: optimizer.read(&name, "exp_avg_sq", ..)?,
                step: optimizer.step_count(&name)?.into(),
            })
        });
        Ok((tensors.collect::<cubestep::Result<_>>()?, reports))
    }

    fn compare((tensors, reports): Self::Got, want: Expected, tolerance: f64) -> Result<()> {
        equal("the number of tensors", tensors.len(), want.tensors.len())?;
        for (index, (got, want)) in tensors.iter().zip(&want.tensors).enumerate() {
            got.compare(want, tolerance).with_context(|| format!("tensor {index}"))?;
        }
        if let Some(skipped) = want.skipped {
            equal("skipped", reports.iter().map(|report| report.skipped).collect(), skipped)?;
        }
        let Some(norms) = want.norms else { return Ok(()) };
        equal("the number of norms", reports.len(), norms.len())?;
        let measured =
            reports.iter().zip(norms).filter_map(|(report, want)| Some((report.norm, want?.get())));
        let (got, want): (Vec<_>, Vec<_>) =
            measured.map(|(got, want)| (got.unwrap_or(f32::NAN), want)).unzip();
        relatively_close("norms", &got, &want, tolerance)
    }
}
