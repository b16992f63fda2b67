//! Fits a vector to a target with a recorded step, stops halfway, and resumes from a checkpoint.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, ensure};
use clap::Parser;
use cubestep::{AdamW, Backend, Buffer, Device, LossScale, Optimizer, Options, Parameter};

const TARGET: [f32; 4] = [1.0, -2.0, 3.0, 0.5];
const STEPS: u32 = 300;

/// Stop training, resume from a checkpoint, and get the same bits
#[derive(Parser)]
struct Args {
    /// The default is the best backend that this build has
    #[arg(long)]
    backend: Option<Backend>,
}

fn build(device: &Device) -> Result<Optimizer> {
    let options = Options::new().max_grad_norm(1.0).loss_scale(LossScale::Dynamic);
    let mut optimizer = Optimizer::new(device, AdamW::new().weight_decay(0.0), options)?;
    optimizer.add([Parameter::zeros("x", TARGET.len())])?;
    Ok(optimizer)
}

/// Takes `steps` on the scaled loss `|x - TARGET|^2`, and returns `x`.
fn train(optimizer: &mut Optimizer, steps: Range<u32>) -> Result<Vec<f32>> {
    let grad = Buffer::zeros(optimizer.device(), TARGET.len())?;
    let recording = optimizer.record([&grad])?;
    for step in steps {
        let x = optimizer.weights("x")?.read::<f32>()?;
        let scale = optimizer.loss_scale().read::<f32>()?[0];
        let slopes = x.iter().zip(TARGET).map(|(x, target)| scale * 2.0 * (x - target));
        grad.write(&slopes.collect::<Vec<_>>())?;
        optimizer.set_learning_rate(0.1 * f64::from(STEPS - step) / f64::from(STEPS))?;
        optimizer.replay(&recording)?;
    }
    Ok(optimizer.weights("x")?.read()?)
}

pub(crate) fn main() -> Result<()> {
    let args = Args::parse();
    let device = &args.backend.map_or_else(Device::best, Device::open)?;
    let unbroken = train(&mut build(device)?, 0..STEPS)?;

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("optimizer.safetensors");
    let mut first = build(device)?;
    train(&mut first, 0..20)?;
    first.save(&path, &BTreeMap::from([("next_step".into(), "20".into())]))?;

    let mut second = build(device)?;
    let next_step = second.load(&path)?["next_step"].parse()?;
    let resumed = train(&mut second, next_step..STEPS)?;

    println!("never stopped: {unbroken:?}\nresumed:       {resumed:?}");
    ensure!(resumed == unbroken, "the two runs differ");
    ensure!(
        resumed.iter().zip(TARGET).all(|(x, target)| (x - target).abs() < 1e-3),
        "the fit is poor"
    );
    Ok(())
}
