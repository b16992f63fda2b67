//! Walks over a module: to list its parameters, to gather their tensors, and to put new tensors in.

mod gather;
mod replace;
mod survey;

use burn::backend::{Shape, TensorMetadata};
use burn::module::ParamId;
use burn::tensor::{Device, Tensor};
use cubestep::{Muon, OutputAxis};

use crate::error::{Error, Result};
use crate::tensors::{Primitive, dtype_of, primitive_of};
#[cfg(feature = "train")]
pub(crate) use gather::offer;
pub(crate) use gather::{Gathered, take, visit_with_gradients};
#[cfg(feature = "train")]
pub(crate) use replace::retie;
pub(crate) use replace::{Tracking, replace};
pub(crate) use survey::{Devices, Identities, Place, Survey, trained, untrained};

/// One of a model's parameters, as a group's filter sees it.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub(crate) id: ParamId,
    pub(crate) path: String,
    pub(crate) shape: Shape,
    pub(crate) dtype: cubestep::DType,
    /// Known for the weights of a `Linear`, and of a convolution that is not transposed.
    pub(crate) output_axis: Option<OutputAxis>,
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

    /// Whether this is the weight of a `Linear`, whose shape is [in, out].
    pub fn is_linear_weight(&self) -> bool {
        self.output_axis == Some(OutputAxis::Last)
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
struct Trail {
    text: String,
    lengths: Vec<usize>,
    /// That of the last field that was entered.
    output_axis: Option<OutputAxis>,
}

impl Trail {
    fn enter(&mut self, name: &str, container: &str) {
        self.lengths.push(self.text.len());
        if self.lengths.len() > 1 {
            self.text.push('.');
        }
        self.text.push_str(name);
        self.output_axis = match (name, container.strip_prefix("Struct:")) {
            ("weight", Some("Linear")) => Some(OutputAxis::Last),
            ("weight", Some("Conv1d" | "Conv2d" | "Conv3d" | "DeformConv2d")) => {
                Some(OutputAxis::First)
            }
            _ => None,
        };
    }

    fn exit(&mut self) {
        self.text.truncate(self.lengths.pop().unwrap_or(0));
    }

    /// The parameter that the walk has come to, and its weights.
    fn parameter<const D: usize>(
        &self,
        id: ParamId,
        tensor: Tensor<D>,
    ) -> Result<(Parameter, Primitive)> {
        let (weights, dtype) = primitive(tensor, &self.text)?;
        let (path, shape) = (self.text.clone(), weights.shape());
        Ok((Parameter { id, path, shape, dtype, output_axis: self.output_axis }, weights))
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
use follow_trail;
