//! Trains a 64-64-10 network on handwritten digits. The passes are host code; the optimizer is cubestep.

mod network;

use std::f64::consts::PI;

use anyhow::{Result, ensure};
use cubestep::{AdamW, Device, Optimizer, Options, Parameter, Rule};

pub use network::Digit;
use network::{NAMES, Weights};

const STEPS: u32 = 200;
const WARM_UP: u32 = 20;

const BIASES: &str = "biases";

/// The share of the peak learning rate: a linear warm-up, then half a cosine down to 0.
fn schedule(step: u32) -> f64 {
    if step <= WARM_UP {
        return f64::from(step) / f64::from(WARM_UP);
    }
    0.5 * (1.0 + (PI * f64::from(step - WARM_UP) / f64::from(STEPS - WARM_UP)).cos())
}

/// The digits to train on, and every fifth one, which is held out.
pub fn digits() -> Result<(Vec<Digit>, Vec<Digit>)> {
    let csv = include_bytes!("../../data/digits.csv");
    let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(&csv[..]);
    let (mut train, mut test) = (Vec::new(), Vec::new());
    for (index, row) in reader.deserialize::<Vec<u8>>().enumerate() {
        if index % 5 == 0 { &mut test } else { &mut train }.push(Digit::new(&row?));
    }
    Ok((train, test))
}

fn download(optimizer: &Optimizer) -> Result<Weights> {
    let [w1, b1, w2, b2] = NAMES.map(|name| optimizer.weights(name)?.read());
    Ok([w1?, b1?, w2?, b2?])
}

/// Trains with AdamW, and prints the accuracy on the held-out digits last.
pub fn run(device: &Device) -> Result<()> {
    train(device, AdamW::new().lr(0.02), AdamW::new().lr(0.02).weight_decay(0.0))
}

/// `rule`'s learning rate is the schedule's peak, for the biases too.
pub(crate) fn train<R: Rule>(device: &Device, mut rule: R, for_biases: R) -> Result<()> {
    let peak = *rule.lr_mut();
    let (train, test) = digits()?;
    println!("training on {} digits, with the optimizer on {device}", train.len());

    let mut optimizer = Optimizer::new(device, rule, Options::new().max_grad_norm(1.0))?;
    optimizer.add_group(BIASES, for_biases)?;
    let start = network::initial_weights(1);
    optimizer.add(NAMES.iter().zip(&start).map(|(name, values)| {
        let group = if name.ends_with("bias") { BIASES } else { Optimizer::DEFAULT_GROUP };
        Parameter::owned(name, values).group(group)
    }))?;
    let slab = optimizer.gradient_slab()?;

    let bar = crate::progress(STEPS)?;
    for step in 1..=STEPS {
        let (loss, grads) = network::backward(&download(&optimizer)?, &train);
        slab.views().iter().zip(&grads).try_for_each(|(view, grad)| view.write(grad))?;
        for group in [Optimizer::DEFAULT_GROUP, BIASES] {
            optimizer.set_lr(group, peak * schedule(step))?;
        }
        optimizer.step(slab.views())?;
        if step == 1 || step % 20 == 0 {
            let norm = optimizer.report()?.norm.unwrap_or(f32::NAN);
            bar.suspend(|| println!("step {step:>3}  loss {loss:.4}  gradient norm {norm:.4}"));
        }
        bar.inc(1);
    }
    bar.finish_and_clear();

    let accuracy = network::accuracy(&download(&optimizer)?, &test);
    println!("accuracy {accuracy:.4}");
    ensure!(accuracy >= 0.95, "the accuracy on the held-out digits is below 0.95");
    Ok(())
}
