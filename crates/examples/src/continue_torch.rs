//! Continues a PyTorch run: one step from a converted checkpoint, with gradients that PyTorch computed.
//! `tests/torch_round_trip.py` calls it in a loop.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cubestep::{AdamW, Buffer, Device, Optimizer, Options, Parameter};
use safetensors::{Dtype, SafeTensors};

/// PyTorch's second parameter group, which the script gives this name.
const NO_DECAY: &str = "no_decay";

#[derive(clap::Args)]
pub struct Args {
    /// The checkpoint, which is replaced by the one after the step
    checkpoint: PathBuf,
    /// A safetensors file with each parameter's gradient. Those of one axis have no weight decay
    grads: PathBuf,
    /// The names and lengths of frozen parameters, which have state but no gradient
    #[arg(long, num_args = 2, value_names = ["NAME", "LENGTH"])]
    frozen: Vec<String>,
}

pub fn run(device: &Device, args: &Args) -> Result<()> {
    let bytes = std::fs::read(&args.grads).with_context(|| args.grads.display().to_string())?;
    let (mut parameters, mut grads) = (Vec::new(), Vec::new());
    for (name, tensor) in SafeTensors::deserialize(&bytes)?.iter() {
        ensure!(tensor.dtype() == Dtype::F32, "the gradient of {name:?} is not f32");
        let values: Vec<f32> = bytemuck::pod_collect_to_vec(tensor.data());
        let group = if tensor.shape().len() == 1 { NO_DECAY } else { Optimizer::DEFAULT_GROUP };
        parameters.push(Parameter::zeros(name, values.len()).group(group));
        grads.push(Some(Buffer::from_slice(device, &values)?));
    }
    for frozen in args.frozen.chunks(2) {
        parameters.push(Parameter::zeros(&frozen[0], frozen[1].parse()?));
        grads.push(None);
    }

    // The settings, like the weights and the moments, come from the file.
    let mut optimizer = Optimizer::new(device, AdamW::new(), Options::new())?;
    optimizer.add_group(NO_DECAY, AdamW::new())?;
    optimizer.add(parameters)?;
    let metadata = optimizer.load(&args.checkpoint)?;
    optimizer.step(&grads)?;
    Ok(optimizer.save(&args.checkpoint, &metadata)?)
}
