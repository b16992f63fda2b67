//! Trains a 64-64-10 network on handwritten digits. The passes are host code; the optimizer is cubestep.

pub mod network;

use std::f64::consts::PI;

use anyhow::{Result, ensure};
use cubestep::{AdamW, Backend, Buffer, Device, Optimizer, Options, Parameter, Report, Rule};

pub use network::Digit;
use network::{NAMES, Weights};

use crate::choice::Choice;

/// The length of a run.
pub const STEPS: u32 = 200;
const WARM_UP: u32 = 20;

/// The group of the matrices, and that of the biases.
pub const GROUPS: [&str; 2] = [Optimizer::DEFAULT_GROUP, "biases"];

/// The share of the peak learning rate: a linear warm-up, then half a cosine down to 0.
pub fn schedule(step: u32) -> f64 {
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

/// The demo's options.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Run {
    #[command(flatten)]
    #[allow(missing_docs, reason = "it would replace the command's own help")]
    pub choice: Choice,
    /// Seeds the initial weights and stochastic rounding
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
}

/// The demo's options, with the backend that it runs on.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct OnBackend {
    #[arg(long, default_value = "cpu")]
    backend: Backend,
    #[command(flatten)]
    run: Run,
}

impl OnBackend {
    /// Opens a device, and runs the demo on it.
    pub fn run(self) -> Result<()> {
        self.run.run(&Device::open(self.backend)?)
    }
}

/// How a run ended.
pub struct Outcome {
    /// On the held-out digits.
    pub accuracy: f64,
    /// Of the last step.
    pub loss: f32,
}

impl Outcome {
    /// Prints the accuracy, which must be 0.95 or more.
    pub fn conclude(&self) -> Result<()> {
        println!("accuracy {:.4}", self.accuracy);
        ensure!(self.accuracy >= 0.95, "the accuracy on the held-out digits is below 0.95");
        Ok(())
    }
}

/// The rule of the matrices, and that of the biases.
pub fn adamw() -> [AdamW; 2] {
    [AdamW::new().lr(0.02), AdamW::new().lr(0.02).weight_decay(0.0)]
}

/// The group of one of [`NAMES`].
pub fn group_of(name: &str) -> &'static str {
    GROUPS[usize::from(name.ends_with("bias"))]
}

/// The weights as a forward pass on the device would see them: in 16 bits, if that is their type.
pub fn download(weights: &[Buffer]) -> Result<Weights> {
    let [w1, b1, w2, b2] = std::array::from_fn(|index| weights[index].read_f32());
    Ok([w1?, b1?, w2?, b2?])
}

/// Whether a step's [`status`] is printed.
pub fn is_shown(step: u32) -> bool {
    step == 1 || step.is_multiple_of(20)
}

/// A line on a step.
pub fn status(step: u32, loss: f32, report: &Report) -> String {
    format!("step {step:>3}  loss {loss:.4}  gradient norm {:.4}", report.norm.unwrap_or(f32::NAN))
}

impl Run {
    /// Trains with AdamW, and prints the accuracy on the held-out digits last.
    pub fn run(self, device: &Device) -> Result<()> {
        self.train(device, adamw(), true)?.conclude()
    }

    /// Clipping, and the chosen precision for all tensors, however small.
    pub fn options(self) -> Options {
        let precision = self.choice.precision().f32_below(0);
        Options::new().max_grad_norm(1.0).precision(precision).seed(self.seed)
    }

    /// The first rule's learning rate is the schedule's peak, for the biases too.
    pub(crate) fn train<R: Rule>(
        self,
        device: &Device,
        [mut rule, for_biases]: [R; 2],
        verbose: bool,
    ) -> Result<Outcome> {
        let (peak, dtype) = (*rule.lr_mut(), self.choice.dtype());
        let (train, test) = digits()?;
        let mut optimizer = Optimizer::new(device, rule, self.options())?;
        optimizer.add_group(GROUPS[1], for_biases)?;
        let start = network::initial_weights(self.seed);
        optimizer.add(NAMES.iter().zip(&start).map(|(name, values)| {
            Parameter::owned(name, values).dtype(dtype).group(group_of(name))
        }))?;
        let weights: Vec<_> = optimizer.parts().iter().map(|part| part.weights().clone()).collect();
        if verbose {
            let bytes = optimizer.footprint().total();
            println!(
                "training on {} digits, with the optimizer in {bytes} bytes on {device}",
                train.len()
            );
        }

        let (bar, mut loss) = (crate::progress(STEPS)?, f32::NAN);
        for step in 1..=STEPS {
            let grads;
            (loss, grads) = network::backward(&download(&weights)?, &train);
            let grads = grads.iter().map(|grad| Buffer::from_f32(device, dtype, grad));
            GROUPS.iter().try_for_each(|group| optimizer.set_lr(group, peak * schedule(step)))?;
            optimizer.step(&grads.collect::<Result<Vec<_>, _>>()?)?;
            if verbose && is_shown(step) {
                let line = status(step, loss, &optimizer.report()?);
                bar.suspend(|| println!("{line}"));
            }
            bar.inc(1);
        }
        bar.finish_and_clear();

        Ok(Outcome { accuracy: network::accuracy(&download(&weights)?, &test), loss })
    }
}
