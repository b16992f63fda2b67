//! Takes three steps of a run that PyTorch has saved, for PyTorch to load again.

use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Optimizer, VarBuilder, VarMap, linear};
use cubestep_candle::{AdamW, OptimizerConfig};

/// The model is a `Linear(5, 3)`, and the loss is the sum of the squares of its outputs for the identity.
pub fn run(device: &Device, folder: &Path) -> Result<()> {
    let (mut vars, [weights, state]) =
        (VarMap::new(), ["weights", "state"].map(|name| folder.join(name)));
    let model = linear(5, 3, VarBuilder::from_varmap(&vars, DType::F32, device))?;
    let mut optimizer = OptimizerConfig::new(AdamW::new()).init(&vars)?;
    vars.load(&weights)?;
    let metadata = optimizer.load(&state)?;
    for _ in 0..3 {
        optimizer.backward_step(
            &model.forward(&Tensor::eye(5, DType::F32, device)?)?.sqr()?.sum_all()?,
        )?;
    }
    vars.save(weights)?;
    Ok(optimizer.save(state, &metadata)?)
}
