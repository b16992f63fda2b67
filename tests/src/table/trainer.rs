//! What the table needs of a framework.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cubestep::{LoadOptions, Overview, Recipe};

use crate::compare::close;

/// The name of each tensor, and its shape in PyTorch's layout.
pub const MODEL: [(&str, &[usize]); 7] = [
    ("embed.weight", &[10, 8]),
    ("head.bias", &[3]),
    ("head.weight", &[3, 12]),
    ("layers.0.bias", &[16]),
    ("layers.0.weight", &[16, 8]),
    ("layers.1.bias", &[12]),
    ("layers.1.weight", &[12, 16]),
];

/// The weights of [`MODEL`], and which of them are trained.
#[derive(Clone)]
pub struct Model {
    /// Each tensor's weights, in PyTorch's layout.
    pub weights: BTreeMap<String, Vec<f32>>,
    /// Whether the head is frozen until [`Trainer::unfreeze_head`].
    pub is_head_frozen: bool,
}

impl Model {
    /// A model whose weights are all `value`.
    pub fn filled(value: f32) -> Self {
        let tensors = MODEL.map(|(name, shape)| (name.into(), vec![value; shape.iter().product()]));
        Self { weights: tensors.into(), is_head_frozen: false }
    }

    /// Whether the tensor `name` is trained from the start.
    pub fn trains(&self, name: &str) -> bool {
        !(self.is_head_frozen && name.starts_with("head."))
    }
}

/// The gradient of each tensor that has one, which is the same for all its elements. It is that of
/// the loss before scaling.
pub type Grads<'a> = &'a dyn Fn(&str) -> Option<f32>;

/// Makes trainers.
pub trait Framework {
    /// An optimizer for `model`, whose one rate is that of the recipe's default rule.
    fn start(&self, recipe: Recipe, model: Model) -> Result<Box<dyn Trainer + '_>>;

    /// A path for a checkpoint, which all ranks see.
    fn checkpoint_path(&self) -> PathBuf;
}

/// A model with its optimizer. It scales its losses as its framework's docs say.
#[allow(missing_docs, reason = "each method is the optimizer's call of that name")]
pub trait Trainer {
    fn set_learning_rate(&mut self, lr: f64) -> Result<()>;
    fn step(&mut self, grads: Grads) -> Result<()>;
    fn accumulate(&mut self, grads: Grads) -> Result<()>;
    fn step_accumulated(&mut self) -> Result<()>;
    fn unfreeze_head(&mut self) -> Result<()>;
    /// Overwrites the head's bias in the way of the framework, without a word to the optimizer.
    fn fill_head_bias(&mut self, value: f32) -> Result<()>;
    fn overview(&self) -> Overview;
    fn loss_scale(&mut self) -> Result<f32>;
    fn weights(&mut self) -> Result<BTreeMap<String, Vec<f32>>>;
    fn averaged(&mut self) -> Result<BTreeMap<String, Vec<f32>>>;
    fn save(&mut self, path: &Path) -> Result<()>;
    fn restore(&mut self, path: &Path, options: &LoadOptions) -> Result<()>;
}

/// A gradient of -1 for every tensor, so that SGD adds each tensor's rate to its weights.
pub(super) fn upwards(_: &str) -> Option<f32> {
    Some(-1.0)
}

/// Every element of each tensor is what `want` gives for the tensor's name.
pub(super) fn all_are(
    tensors: &BTreeMap<String, Vec<f32>>,
    want: impl Fn(&str) -> f64,
) -> Result<()> {
    MODEL.iter().try_for_each(|&(name, shape)| {
        close(name, &tensors[name], &vec![want(name); shape.iter().product()], 1e-6)
    })
}

pub(super) fn is_head(name: &str) -> bool {
    name.starts_with("head.")
}

pub(super) fn is_bias(name: &str) -> bool {
    name.ends_with(".bias")
}
