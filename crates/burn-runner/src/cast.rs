//! Changes the type of a model's parameters.

use burn::module::{ModuleMapper, Param};
use burn::prelude::*;
use burn::tensor::DType;

pub struct Cast(pub DType);

impl ModuleMapper for Cast {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| Tensor::from_inner(tensor.inner().cast(self.0)).require_grad())
    }
}
