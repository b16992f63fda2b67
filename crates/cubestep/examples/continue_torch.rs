//! Continues a PyTorch run: one step from a converted checkpoint, with gradients that PyTorch computed.
//! The optimizer is built from the checkpoint's own list of groups and tensors. The converter's tests and the
//! round trips in `tests` call it in a loop.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use cubestep::{
    AdamW, AnyRule, Backend, Buffer, Checkpoint, Device, LoadOptions, LossScale, Optimizer,
    Options, Parameter,
};
use safetensors::{Dtype, SafeTensors};

/// Take one step from a checkpoint that was converted from PyTorch
#[derive(Parser)]
struct Args {
    /// The default is the best backend that this build has
    #[arg(long)]
    backend: Option<Backend>,
    /// The checkpoint, which is replaced by the one after the step
    checkpoint: PathBuf,
    /// A safetensors file with the f32 gradient of each parameter that is not frozen
    grads: PathBuf,
    /// The learning rate that every group is saved with, for the step after this one
    #[arg(long)]
    next_lr: Option<f64>,
    /// The gradients are multiplied by the checkpoint's dynamic loss scale
    #[arg(long)]
    scaled: bool,
}

/// Adds a group, and makes the optimizer if there is none yet. The default group must come first.
fn add_group(
    optimizer: &mut Option<Optimizer>,
    (device, options): (&Device, Options),
    name: &str,
    rule: AnyRule,
) -> Result<()> {
    if name == Optimizer::DEFAULT_GROUP {
        *optimizer = Some(Optimizer::new(device, rule, options)?);
        return Ok(());
    }
    let optimizer = match optimizer {
        Some(optimizer) => optimizer,
        None => optimizer.insert(Optimizer::new(device, AdamW::new(), options)?),
    };
    Ok(optimizer.add_group(name, rule)?)
}

/// An optimizer with the groups and the tensors of `checkpoint`. A load brings their settings and values.
fn optimizer_for(device: &Device, checkpoint: &Checkpoint, options: Options) -> Result<Optimizer> {
    let mut groups: Vec<_> = checkpoint.groups().iter().collect();
    groups.sort_by_key(|group| group.name != Optimizer::DEFAULT_GROUP);
    let mut optimizer = None;
    for group in groups {
        if !checkpoint.tensors().iter().any(|tensor| tensor.group == group.name) {
            continue;
        }
        // A load cannot change which arrays a rule has, so each group starts with the checkpoint's settings.
        let settings: serde_json::Value = serde_json::from_str(&group.settings)?;
        let rule = serde_json::from_value(serde_json::json!({ &group.rule: settings }))?;
        add_group(&mut optimizer, (device, options), &group.name, rule)?;
    }
    let mut optimizer = optimizer.context("the checkpoint has no tensors")?;
    optimizer.add(checkpoint.tensors().iter().map(|tensor| {
        let parameter = Parameter::zeros(&tensor.name, tensor.len).group(&tensor.group);
        match &tensor.shape {
            Some(shape) => parameter.shape(shape),
            None => parameter,
        }
    }))?;
    Ok(optimizer)
}

pub(crate) fn main() -> Result<()> {
    let args = Args::parse();
    let device = &args.backend.map_or_else(Device::best, Device::open)?;
    let mut checkpoint = Checkpoint::open(&args.checkpoint)?;
    let options =
        if args.scaled { Options::new().loss_scale(LossScale::Dynamic) } else { Options::new() };
    let mut optimizer = optimizer_for(device, &checkpoint, options)?;
    let metadata = optimizer.restore(&mut checkpoint, &LoadOptions::new())?.metadata;

    let bytes = std::fs::read(&args.grads).with_context(|| args.grads.display().to_string())?;
    let mut grads: Vec<Option<Buffer>> = vec![None; checkpoint.tensors().len()];
    for (name, tensor) in SafeTensors::deserialize(&bytes)?.iter() {
        ensure!(tensor.dtype() == Dtype::F32, "the gradient of {name:?} is not f32");
        let index = checkpoint.tensors().iter().position(|own| own.name == name);
        let index = index.with_context(|| format!("the checkpoint has no tensor {name:?}"))?;
        let values: Vec<f32> = bytemuck::pod_collect_to_vec(tensor.data());
        grads[index] = Some(Buffer::from_slice(device, &values)?);
    }
    optimizer.step(&grads)?;

    if let Some(lr) = args.next_lr {
        let groups: Vec<String> = optimizer.groups().map(String::from).collect();
        groups.iter().try_for_each(|group| optimizer.set_lr(group, lr))?;
    }
    Ok(optimizer.save(&args.checkpoint, &metadata)?)
}
