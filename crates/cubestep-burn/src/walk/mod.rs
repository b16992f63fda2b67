//! Walks over a module: to list its parameters, to gather their tensors, and to put new tensors in.

mod census;
mod gather;
mod replace;

use burn::backend::{Shape, TensorMetadata};
use burn::module::ParamId;
use burn::tensor::{Device, Tensor};
use cubestep::{Muon, OutputAxis};

use crate::error::{Error, Result};
use crate::tensors::{Primitive, dtype_of, primitive_of};
pub(crate) use census::{Census, Identities, Place, TorchLayout, trained, untrained};
#[cfg(feature = "train")]
pub(crate) use gather::offer;
pub(crate) use gather::{
    Gathered, chosen_weights, stand_ins, take, visit_stand_ins, visit_with_gradients,
    warn_of_unreached,
};
#[cfg(feature = "train")]
pub(crate) use replace::retie;
pub(crate) use replace::{Tracking, replace};

/// One of a model's parameters, as a group's filter sees it.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub(crate) id: ParamId,
    pub(crate) path: String,
    pub(crate) shape: Shape,
    pub(crate) dtype: cubestep::DType,
    /// Known for the weights of a `Linear`, for their LoRA adapters, and for the filters of a
    /// convolution that is not transposed.
    pub(crate) output_axis: Option<OutputAxis>,
    pub(crate) is_transposed_filter: bool,
    /// For a LoRA adapter that a census found, the id of the weight that it adapts.
    pub(crate) adapted_id: Option<ParamId>,
}

impl Parameter {
    /// The names from the model down to the parameter, joined by dots: `layers.0.norm.gamma`.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The number of axes. Biases and the parameters of norms have one.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// Whether this is the weight of a `Linear`, or one of the two matrices of its LoRA adapter.
    /// The shape of each is [in, out].
    pub fn is_linear_weight(&self) -> bool {
        self.output_axis == Some(OutputAxis::Last)
    }

    /// For a LoRA adapter, a parameter with the path and the id of the weight that it adapts.
    pub(crate) fn adapted_weight(&self) -> Option<Self> {
        let path = self.path.strip_suffix(".lora.a").or(self.path.strip_suffix(".lora.b"))?;
        Some(Self { id: self.adapted_id.unwrap_or(self.id), path: path.into(), ..self.clone() })
    }

    /// Refuses a group of Muon that would read the parameter's outputs from the wrong axis.
    pub(crate) fn check_axis(&self, optimizer: &cubestep::Optimizer, group: &str) -> Result {
        let is_other =
            |axis: &_| optimizer.group(group).is_ok_and(|rule: &Muon| rule.output_axis != *axis);
        self.output_axis
            .filter(is_other)
            .map_or(Ok(()), |axis| Err(Error::OutputAxis(self.path.clone(), axis)))
    }
}

/// The primitive of a parameter or of its gradient, if cubestep takes its type and it is on a CubeCL backend.
pub(crate) fn primitive<const D: usize>(
    tensor: Tensor<D>,
    path: &str,
) -> Result<(Primitive, cubestep::DType)> {
    let dtype =
        dtype_of(tensor.dtype()).ok_or_else(|| Error::ElementType(path.into(), tensor.dtype()))?;
    let primitive = primitive_of(tensor.without_autodiff().into_dispatch());
    Ok((primitive.ok_or_else(|| Error::Backend(path.into()))?, dtype))
}

/// Checks that a parameter's weights and gradient can be stepped on `device`, which is one of CubeCL's.
pub(crate) fn check_pair<const D: usize>(
    path: &str,
    weights: &Tensor<D>,
    grad: &Tensor<D>,
    device: &Device,
) -> Result {
    if grad.shape() != weights.shape() {
        return Err(Error::Shape(path.into(), weights.shape().to_vec(), grad.shape().to_vec()));
    }
    match [weights, grad]
        .into_iter()
        .find(|tensor| dtype_of(tensor.dtype()).is_none() || tensor.device() != *device)
    {
        Some(unfit) => primitive(unfit.clone(), path).and(Err(Error::Device(path.into()))),
        None => Ok(()),
    }
}

/// The names from the model down to where a walk is, joined by dots.
#[derive(Default)]
pub(crate) struct Trail {
    pub text: String,
    /// For each field that has been entered: the length of `text` before it, and what it is.
    fields: Vec<(usize, Field)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Matrix(OutputAxis),
    TransposedFilter,
    /// What Burn attaches to the weight of a `Linear`, such as a LoRA adapter.
    Reparameterization,
    Other,
}

impl Trail {
    pub fn enter(&mut self, name: &str, container: &str) {
        let outer = self.fields.last().map(|&(_, field)| field);
        let field = match (name, container) {
            ("weight", "Struct:Linear") => Field::Matrix(OutputAxis::Last),
            (
                "weight",
                "Struct:Conv1d" | "Struct:Conv2d" | "Struct:Conv3d" | "Struct:DeformConv2d",
            ) => Field::Matrix(OutputAxis::First),
            (
                "weight",
                "Struct:ConvTranspose1d" | "Struct:ConvTranspose2d" | "Struct:ConvTranspose3d",
            ) => Field::TransposedFilter,
            (_, "Reparameterization") if outer == Some(Field::Matrix(OutputAxis::Last)) => {
                Field::Reparameterization
            }
            // The adapter adds `a` times `b` to the weight, so both are [in, out].
            ("a" | "b", "Struct:LoraAdapter") if outer == Some(Field::Reparameterization) => {
                Field::Matrix(OutputAxis::Last)
            }
            _ => Field::Other,
        };
        self.fields.push((self.text.len(), field));
        if outer.is_some() {
            self.text.push('.');
        }
        self.text.push_str(name);
    }

    pub fn exit(&mut self) {
        let length = self.fields.pop().map_or(0, |(length, _)| length);
        self.text.truncate(length);
    }

    fn output_axis(&self) -> Option<OutputAxis> {
        match self.fields.last() {
            Some(&(_, Field::Matrix(axis))) => Some(axis),
            _ => None,
        }
    }

    /// The parameter that the walk has come to, and its weights.
    fn parameter<const D: usize>(
        &self,
        id: ParamId,
        tensor: Tensor<D>,
    ) -> Result<(Parameter, Primitive)> {
        let (weights, dtype) = primitive(tensor, &self.text)?;
        let path = self.text.clone();
        let shape = weights.shape();
        let output_axis = self.output_axis();
        let is_transposed_filter = matches!(self.fields.last(), Some((_, Field::TransposedFilter)));
        Ok((
            Parameter {
                id,
                path,
                shape,
                dtype,
                output_axis,
                is_transposed_filter,
                adapted_id: None,
            },
            weights,
        ))
    }
}

/// The two methods by which a visitor or a mapper keeps its `trail`.
macro_rules! follow_trail {
    () => {
        fn enter_module(&mut self, name: &str, container: &str) {
            self.trail.enter(name, container);
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.trail.exit();
        }
    };
}
pub(crate) use follow_trail;
