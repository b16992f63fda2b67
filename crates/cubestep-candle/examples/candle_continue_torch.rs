//! Takes three steps of a run that PyTorch has saved, for PyTorch to load again.
//!
//! The model is a `Linear(5, 3)`, and the loss is the sum of the squares of its outputs for the identity.

use std::path::PathBuf;

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Optimizer, VarBuilder, VarMap, linear};
use clap::Parser;
use cubestep_candle::{AdamW, OptimizerConfig};

/// Take three steps of a run that PyTorch has saved
#[derive(Parser)]
struct Args {
    /// The model's safetensors file, which is replaced
    weights: PathBuf,
    /// The optimizer's state from `cubestep_torch.save` with `owned=False`, which is replaced
    state: PathBuf,
}

fn main() -> Result<()> {
    let Args { weights, state } = Args::parse();
    let device = &Device::Cpu;
    let mut vars = VarMap::new();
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
