//! An update rule of one's own. All of the rule is in `rule.rs`. This file trains a linear
//! classifier with it.

mod rule;

use anyhow::{Result, ensure};
use clap::Parser;
use cubestep::{Backend, Buffer, Device, Optimizer, Options, Parameter, Schedule};

use rule::Lion;

const FEATURES: usize = 32;
const STEPS: usize = 200;

/// Train a classifier with an update rule of one's own
#[derive(Parser)]
struct Args {
    /// The default is the best backend that this build has
    #[arg(long)]
    backend: Option<Backend>,
}

/// A point, and the side of a hidden plane that it lies on: 1 or -1.
struct Sample {
    features: Vec<f32>,
    side: f32,
}

pub(crate) fn main() -> Result<()> {
    let args = Args::parse();
    let device = args.backend.map_or_else(Device::best, Device::open)?;
    let samples = samples(2500);
    let (training, held_out) = samples.split_at(2000);

    let lion = Lion { lr: 0.05, betas: (0.9, 0.9), weight_decay: 0.01 };
    let schedule = Schedule::cosine(lion.lr, 0, STEPS)?;
    let mut optimizer = Optimizer::new(&device, lion, Options::new().max_grad_norm(1.0))?;
    optimizer.add([Parameter::zeros("plane", FEATURES)])?;
    for step in 0..STEPS {
        let plane = optimizer.weights("plane")?.read()?;
        let grad = Buffer::from_slice(&device, &gradient(&plane, training))?;
        optimizer.set_learning_rate(schedule.lr(step))?;
        optimizer.step([&grad])?;
    }

    let plane = optimizer.weights("plane")?.read()?;
    let right = held_out.iter().filter(|sample| sample.side * dot(&plane, &sample.features) > 0.0);
    let accuracy = right.count() as f64 / held_out.len() as f64;
    println!("accuracy {accuracy:.4}");
    ensure!(accuracy >= 0.95, "the accuracy on the held-out points is below 0.95");
    Ok(())
}

fn samples(count: usize) -> Vec<Sample> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut point = || -> Vec<f32> { (0..FEATURES).map(|_| rng.f32() - 0.5).collect() };
    let hidden_plane = point();
    let sample = |_| {
        let features = point();
        Sample { side: dot(&hidden_plane, &features).signum(), features }
    };
    (0..count).map(sample).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The gradient of the mean logistic loss.
fn gradient(plane: &[f32], samples: &[Sample]) -> Vec<f32> {
    let mut grad = vec![0.0; FEATURES];
    for Sample { features, side } in samples {
        let slope = -side / (1.0 + (side * dot(plane, features)).exp());
        for (grad, feature) in grad.iter_mut().zip(features) {
            *grad += slope * feature / samples.len() as f32;
        }
    }
    grad
}
