//! The `rule` vectors.

use anyhow::{Context, Result, bail};
use cubestep::{
    Adadelta, Adafactor, Adagrad, Adam, AdamW, Adamax, Device, Groups, Muon, NAdam, Optimizer,
    Options, Parameter, RAdam, RmsProp, Rule, Sgd,
};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Vector;
use super::format::{Array, Step};
use super::optimizer::upload;
use crate::compare::{close, equal};

/// PyTorch's keyword arguments that change no number.
const IGNORED: [&str; 4] = ["foreach", "fused", "capturable", "differentiable"];

#[derive(Deserialize)]
pub struct Run {
    #[serde(flatten)]
    rule: Named,
    tensors: Vec<Tensor>,
    steps: Vec<Step>,
}

/// A class of `torch.optim`, with its keyword arguments.
#[derive(Deserialize)]
#[serde(try_from = "Class")]
struct Named(Groups);

#[derive(Deserialize)]
struct Class {
    rule: String,
    #[serde(default)]
    settings: Map<String, Value>,
}

impl TryFrom<Class> for Named {
    type Error = anyhow::Error;

    fn try_from(Class { rule, mut settings }: Class) -> Result<Self> {
        settings.retain(|key, value| !value.is_null() && !IGNORED.contains(&&**key));
        macro_rules! one_of {
            ($($rule:ident),*) => {
                match &*rule {
                    $($rule::NAME => Groups::new($rule::deserialize(Value::Object(settings))?),)*
                    _ => bail!("unknown rule {rule:?}"),
                }
            };
        }
        Ok(Self(one_of!(
            Adadelta, Adafactor, Adagrad, Adam, AdamW, Adamax, Muon, NAdam, RAdam, RmsProp, Sgd
        )))
    }
}

#[derive(Deserialize)]
struct Tensor {
    shape: Vec<usize>,
    values: Array,
}

#[derive(Deserialize)]
pub struct Expected {
    tensors: Vec<Change>,
}

#[derive(Deserialize)]
struct Change {
    change: Array,
}

impl Vector for Run {
    type Expected = Expected;
    type Got = Vec<Vec<f32>>;

    fn run(&self, device: &Device) -> cubestep::Result<Self::Got> {
        let mut optimizer = Optimizer::with_groups(device, &self.rule.0, Options::new())?;
        let starts: Vec<_> = self.tensors.iter().map(|tensor| tensor.values.f32()).collect();
        let tensors = self.tensors.iter().zip(&starts).enumerate();
        optimizer.add(tensors.map(|(index, (tensor, start))| {
            Parameter::owned(&index.to_string(), start).shape(&tensor.shape)
        }))?;
        for step in &self.steps {
            let grads = upload(&optimizer, &step.grads)?;
            optimizer.step(&grads)?;
        }
        let changes = starts.iter().enumerate().map(|(index, start)| {
            let weights = optimizer.read(&index.to_string(), "weights", ..)?;
            Ok(weights.iter().zip(start).map(|(last, first)| last - first).collect())
        });
        changes.collect()
    }

    fn compare(got: Self::Got, want: Expected, tolerance: f64) -> Result<()> {
        equal("the number of tensors", got.len(), want.tensors.len())?;
        got.iter().zip(&want.tensors).enumerate().try_for_each(|(index, (got, want))| {
            close("change", got, &want.change.f64(), tolerance)
                .with_context(|| format!("tensor {index}"))
        })
    }
}
