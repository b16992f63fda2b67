//! The tensors of a model that the optimizer does not hold: running statistics, frozen parameters,
//! and tensors of integers or booleans.

use std::collections::BTreeMap;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType, Int, Tensor, TensorData};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::walk::{Trail, follow_trail};

/// A tensor that requires no gradient.
pub(super) struct Untrained<'a> {
    pub path: &'a str,
    pub id: ParamId,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Waits for the device, and returns the values.
    pub read: &'a dyn Fn() -> Result<TensorData>,
}

struct Mapper<F> {
    trail: Trail,
    change: F,
    outcome: Result,
}

impl<F: FnMut(Untrained) -> Result<Option<TensorData>>> Mapper<F> {
    /// The tensor that replaces `tensor`, if any does.
    fn changed<const D: usize, K: Basic>(
        &mut self,
        id: ParamId,
        tensor: &Tensor<D, K>,
    ) -> Option<Tensor<D, K>> {
        if self.outcome.is_err() {
            return None;
        }
        let read =
            || tensor.clone().try_into_data().map_err(|error| Error::Burn(error.to_string()));
        let dtype = tensor.dtype();
        let shape = tensor.shape().to_vec();
        match (self.change)(Untrained { path: &self.trail.text, id, dtype, shape, read: &read }) {
            Ok(data) => Some(Tensor::from_data(data?, (&tensor.device(), dtype))),
            Err(error) => {
                self.outcome = Err(error);
                None
            }
        }
    }
}

impl<F: FnMut(Untrained) -> Result<Option<TensorData>>> ModuleMapper for Mapper<F> {
    follow_trail!();

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if param.is_require_grad() {
            return param;
        }
        match self.changed(param.id, &param.base()) {
            Some(new) => param.map(|_| new),
            None => param,
        }
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        match self.changed(param.id, &param.base()) {
            Some(new) => param.map(|_| new),
            None => param,
        }
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        match self.changed(param.id, &param.base()) {
            Some(new) => param.map(|_| new),
            None => param,
        }
    }
}

/// `model`, with the values that `change` returns for its untrained tensors. It stops at an error.
pub(super) fn map_untrained<M: Module>(
    model: &M,
    change: impl FnMut(Untrained) -> Result<Option<TensorData>>,
) -> Result<M> {
    // `valid` folds in the running statistics that the last forward pass has left pending.
    drop(model.valid());
    let mut mapper = Mapper { trail: Trail::default(), change, outcome: Ok(()) };
    let model = model.clone().map(&mut mapper);
    mapper.outcome.map(|()| model)
}

/// The ids of `model`'s running statistics. A walk meets them as it meets frozen parameters, but
/// they keep their ids when a mapper gives them new ones.
fn statistic_ids(model: &impl Module) -> FxHashSet<ParamId> {
    struct NewIds;
    impl ModuleMapper for NewIds {
        fn map_float<const D: usize>(&mut self, mut param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.id = ParamId::new();
            param
        }
    }
    struct Ids(FxHashSet<ParamId>);
    impl ModuleVisitor for Ids {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.insert(param.id);
        }
    }
    let mut before = Ids(FxHashSet::default());
    let mut after = Ids(FxHashSet::default());
    model.visit(&mut before);
    model.valid().map(&mut NewIds).visit(&mut after);
    &before.0 & &after.0
}

/// What a sharded checkpoint has of the untrained tensors, each by its path.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Contents {
    pub statistics: BTreeMap<String, Statistic>,
    /// The CRC-32 of each other tensor. Those may be most of the model, and do not change.
    pub frozen_sums: BTreeMap<String, u32>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Statistic {
    pub shape: Vec<usize>,
    /// The bits of each value as an f32, since JSON has no NaN.
    pub bits: Vec<u32>,
}

impl Statistic {
    /// The values, which must be as many as the shape says.
    pub fn data(&self) -> TensorData {
        let values = self.bits.iter().map(|&bits| f32::from_bits(bits)).collect();
        TensorData::new::<f32, _>(values, self.shape.clone())
    }
}

impl Contents {
    /// Reads the untrained tensors of `model`, but for those whose paths the optimizer `holds`.
    pub fn of(model: &impl Module, holds: impl Fn(&str) -> bool) -> Result<Self> {
        let statistic_ids = statistic_ids(model);
        let mut contents = Self::default();
        map_untrained(model, |tensor| {
            if statistic_ids.contains(&tensor.id) {
                let bits = (tensor.read)()?.iter::<f32>().map(f32::to_bits).collect();
                let statistic = Statistic { shape: tensor.shape, bits };
                contents.statistics.insert(tensor.path.into(), statistic);
            } else if !holds(tensor.path) {
                let sum = crc32fast::hash((tensor.read)()?.as_bytes());
                contents.frozen_sums.insert(tensor.path.into(), sum);
            }
            Ok(None)
        })?;
        Ok(contents)
    }
}
