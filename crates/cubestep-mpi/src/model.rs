//! The tensors of a sharded optimizer, and this rank's share of them.

use std::collections::HashMap;

use cubestep::adapter::MAX_TENSORS;
use cubestep::adapter::{OptimizerExt, ParameterExt};
use cubestep::{
    Assignment, Axes, Buffer, Device, ErrorKind, ModelTensor, Muon, Options, OutputAxis, Parameter,
    Precision, Recipe, Rounding, Sgd,
};

use crate::error::Result;
use crate::shares::{Shares, Sharing};

/// A named tensor, of which every rank has all the weights.
#[derive(Clone, Debug)]
pub struct Tensor {
    name: String,
    group: Option<String>,
    shape: Option<Vec<usize>>,
    assignment: Option<Assignment>,
    weights: Buffer,
}

impl Tensor {
    /// `weights` hold f32, f16 or bf16. Each step updates them in place.
    pub fn new(name: &str, weights: &Buffer) -> Self {
        let weights = weights.clone();
        Self { name: name.into(), group: None, shape: None, assignment: None, weights }
    }

    /// Puts the tensor in this group, whatever group the recipe would choose.
    #[must_use]
    pub fn group(mut self, group: &str) -> Self {
        self.group = Some(group.into());
        self
    }

    /// Gives the tensor a shape, which checkpoints store and check. Muon, Adafactor and a choice by
    /// rank need it.
    #[must_use]
    pub fn shape(mut self, shape: &[usize]) -> Self {
        self.shape = Some(shape.to_vec());
        self
    }

    /// For an [adapter](cubestep::adapter) that resolves the recipe itself: gives the tensor what was chosen for it.
    #[must_use]
    pub fn assigned(mut self, assignment: Assignment) -> Self {
        self.assignment = Some(assignment);
        self
    }

    /// `tensors`, as far as needed to see that they are too many.
    pub(crate) fn list(tensors: impl IntoIterator<Item = Self>) -> Vec<Self> {
        tensors.into_iter().take(MAX_TENSORS + 1).collect()
    }

    fn as_recipe_sees_it(&self) -> ModelTensor<'_> {
        let mut tensor = ModelTensor::shapeless(&self.name);
        tensor.shape = self.shape.as_deref();
        tensor.group = self.group.as_deref();
        tensor
    }

    /// A group that does not exist, or a shape that does not fit, is refused when the tensor is added.
    fn sharing(&self, chosen: &Assignment, local: &cubestep::Optimizer) -> Sharing {
        let group = &chosen.group;
        let shape = self.shape.as_deref().unwrap_or_default();
        let matrix = match chosen.layout.axes {
            Some(Axes::Stack) => &shape[shape.len().saturating_sub(2)..],
            _ => shape,
        };
        if let (Ok(muon), [first, .., last]) = (local.group::<Muon>(group), matrix) {
            let outputs = *if muon.output_axis == OutputAxis::Last { last } else { first };
            let inputs = matrix.iter().copied().fold(1, usize::saturating_mul) / outputs.max(1);
            let blocks = chosen.layout.blocks.as_ref().map_or(1, Vec::len);
            let short_side = inputs.min(outputs / blocks.max(1));
            return Sharing::Matrix(self.weights.len() as u128 * short_side as u128);
        }
        if local.needs_whole_tensors(group).unwrap_or(false) {
            Sharing::Whole
        } else {
            Sharing::Cut
        }
    }
}

pub(crate) struct Model {
    recipe: Recipe,
    /// The optimizer of this rank's piece of every tensor, which may be empty. It updates the
    /// caller's weights.
    pub local: cubestep::Optimizer,
    /// An optimizer of the whole tensors, with no state. It never steps, and only sums micro-batches.
    pub sums: cubestep::Optimizer,
    pub shares: Shares,
    /// The caller's whole tensors, and the index of each name.
    pub weights: Vec<Buffer>,
    pub indices: HashMap<String, usize>,
}

/// Tensors that have passed the checks which change nothing.
pub(crate) struct Joining {
    tensors: Vec<(Tensor, Assignment)>,
    /// What [`Model::sums`] becomes.
    sums: cubestep::Optimizer,
}

impl Joining {
    /// The lines that all ranks must agree on.
    pub fn describe(&self) -> Vec<String> {
        let lines = self.tensors.iter().map(|(Tensor { name, shape, weights, .. }, chosen)| {
            let shape = shape.as_ref().map_or(String::new(), |own| format!(" with shape {own:?}"));
            let len = weights.len();
            let dtype = weights.dtype();
            let Assignment { group, weight_decay, lr_factor, precision, average, layout, .. } =
                chosen;
            let mut line =
                format!("tensor {name:?} of {len} {dtype} in group {group:?}{shape}{layout}");
            if weight_decay.is_some()
                || *lr_factor != 1.0
                || precision.is_some()
                || average.is_some()
            {
                line += &format!(", with {chosen:?}");
            }
            line
        });
        lines.collect()
    }
}

fn stateless(device: &Device) -> cubestep::Result<cubestep::Optimizer> {
    let options = Options::new().precision(Precision::new().rounding(Rounding::Stochastic));
    cubestep::Optimizer::new(device, Sgd::new(), options)
}

impl Model {
    /// A model with no tensors yet.
    pub fn new(device: &Device, recipe: Recipe, ranks: usize) -> Result<Self> {
        let options = recipe.get_options().skip_nonfinite();
        let recipe = recipe.options(options);
        Ok(Self {
            local: cubestep::Optimizer::with_recipe(device, &recipe)?,
            sums: stateless(device)?,
            recipe,
            shares: Shares::empty(ranks),
            weights: Vec::new(),
            indices: HashMap::new(),
        })
    }

    /// [`plan_more`](Self::plan_more) for the first tensors, of which each choice must take some.
    pub fn plan_first(&self, tensors: Vec<Tensor>) -> Result<Joining> {
        if tensors.iter().all(|tensor| tensor.assignment.is_none()) {
            self.recipe
                .resolve(&tensors.iter().map(Tensor::as_recipe_sees_it).collect::<Vec<_>>())?;
        }
        self.plan_more(tensors)
    }

    pub fn plan_more(&self, tensors: Vec<Tensor>) -> Result<Joining> {
        // This checks the tensors' names, types, device and overlaps, and holds next to nothing.
        let mut sums = stateless(self.local.device())?;
        let names = self.local.parts().iter().map(|part| part.name());
        let earlier = names.zip(&self.weights).map(|(name, own)| Parameter::adopted(name, own));
        let new = tensors.iter().map(|tensor| Parameter::adopted(&tensor.name, &tensor.weights));
        sums.add(earlier.chain(new))?;

        let tensors = tensors.into_iter().map(|mut tensor| {
            let chosen = match tensor.assignment.take() {
                Some(chosen) => chosen,
                None => self.recipe.assign(&tensor.as_recipe_sees_it())?,
            };
            Ok((tensor, chosen))
        });
        Ok(Joining { tensors: tensors.collect::<Result<_>>()?, sums })
    }

    /// Shares the tensors out, and adds the pieces of rank `own`. If that fails, nothing has changed.
    pub fn join(&mut self, Joining { tensors, sums }: Joining, own: usize) -> Result {
        let sharing = tensors
            .iter()
            .map(|(tensor, chosen)| (tensor.weights.len(), tensor.sharing(chosen, &self.local)));
        let shares = self.shares.with(&sharing.collect::<Vec<_>>());
        let mut shards = Vec::new();
        for (index, (tensor, chosen)) in (self.weights.len()..).zip(&tensors) {
            let range = shares.range(own, index);
            let piece = tensor.weights.slice(range.clone())?;
            let shard = Parameter::adopted_and_saved(&tensor.name, &piece)
                .range_of(range.start, tensor.weights.len())
                .assigned(chosen);
            shards.push(match &tensor.shape {
                Some(shape) => shard.shape(shape),
                None => shard,
            });
        }
        self.local.add(shards)?;

        self.shares = shares;
        self.sums = sums;
        for (tensor, _) in tensors {
            self.indices.insert(tensor.name, self.weights.len());
            self.weights.push(tensor.weights);
        }
        Ok(())
    }

    pub fn check_no_sums(&self) -> Result {
        if !self.sums.has_sums() {
            return Ok(());
        }
        Err(ErrorKind::Misuse {
            cause: "gradients have been accumulated, and this call would leave them out".into(),
            remedy: "call `step_accumulated` or `discard_accumulated` first".into(),
        }
        .into())
    }
}
