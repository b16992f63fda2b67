//! What a recipe is told of a tensor, and what it chooses for that tensor.

use std::any::Any;

use crate::rules::{Average, Precision};
use crate::tensor::MatrixLayout;

/// A tensor as a [`Recipe`](crate::Recipe) sees it: a name and a shape.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ModelTensor<'a> {
    /// The tensor's name.
    pub name: &'a str,
    /// The tensor's shape, if it has one.
    pub shape: Option<&'a [usize]>,
    /// The other names of a tied tensor. A pattern that matches any of them takes the tensor.
    pub aliases: &'a [String],
    /// The group that the program has put the tensor in. It overrides the recipe's choice of rule.
    pub group: Option<&'a str>,
    /// What the program has said of the tensor's matrices. It overrides what the recipe says.
    pub layout: Option<&'a MatrixLayout>,
    /// What the framework knows of the tensor's layer.
    pub layer: Layer,
    /// For a LoRA adapter, the weight that it adapts.
    pub adapts: Option<&'a ModelTensor<'a>>,
    /// The framework's own object, for a closure that a user of an adapter wrote.
    pub native: Option<&'a dyn Any>,
}

/// What a framework knows of the layer that a tensor belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    /// The framework does not tell layers apart, so names and shapes decide.
    Unknown,
    /// The matrix of a linear layer, with its outputs on the last axis.
    Linear,
    /// The filters of a convolution, with their outputs on the first axis.
    Filters,
    /// The filters of a transposed convolution.
    TransposedFilters,
    /// None of those, such as an embedding or a bias.
    Other,
}

impl<'a> ModelTensor<'a> {
    /// A tensor with this name and this shape.
    pub fn new(name: &'a str, shape: &'a [usize]) -> Self {
        Self { shape: Some(shape), ..Self::shapeless(name) }
    }

    /// A tensor with no shape. A recipe that needs the tensor's rank refuses it.
    pub fn shapeless(name: &'a str) -> Self {
        Self {
            name,
            shape: None,
            aliases: &[],
            group: None,
            layout: None,
            layer: Layer::Unknown,
            adapts: None,
            native: None,
        }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        [self.name].into_iter().chain(self.aliases.iter().map(String::as_str))
    }
}

/// What a recipe chooses for one tensor. A `None` leaves that choice to the tensor's group.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Assignment {
    /// The group whose rule steps the tensor.
    pub group: String,
    /// The weight decay.
    pub weight_decay: Option<f64>,
    /// What the rate of the tensor's group is multiplied by.
    pub lr_factor: f64,
    /// How the tensor's state is held.
    pub precision: Option<Precision>,
    /// The average of the tensor's weights.
    pub average: Option<Average>,
    /// What Muon takes for the tensor's matrices.
    pub layout: MatrixLayout,
}

impl Assignment {
    /// The group `group`, and no choice beside it.
    pub(crate) fn to_group(group: &str) -> Self {
        let group = group.into();
        Self {
            group,
            weight_decay: None,
            lr_factor: 1.0,
            precision: None,
            average: None,
            layout: MatrixLayout::default(),
        }
    }
}
