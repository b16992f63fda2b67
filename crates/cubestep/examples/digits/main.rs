//! Trains a 64-64-10 network on handwritten digits. The forward and backward passes are host code,
//! and cubestep takes the optimizer's step.
//!
//! ```sh
//! cargo run --release --example digits --features cpu
//! ```

mod choice;
mod network;

use anyhow::{Result, ensure};
use clap::Parser;
use cubestep::{AdamW, Backend, Buffer, Device, Options, Parameter, Recipe, Schedule};
use indicatif::ProgressBar;

use choice::Choice;
use network::{NAMES, Weights};

const STEPS: usize = 200;
const WARM_UP_STEPS: usize = 20;
const PEAK_RATE: f64 = 0.02;

/// Train a network on handwritten digits
#[derive(Parser)]
struct Args {
    /// The default is the best backend that this build has
    #[arg(long)]
    backend: Option<Backend>,
    #[command(flatten)]
    choice: Choice,
    /// Seeds the initial weights and stochastic rounding
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Train five times in every precision, and compare each precision with f32
    #[arg(long, conflicts_with_all = ["weights", "moments", "rounding", "state_on_host", "seed"])]
    every_precision: bool,
}

pub(crate) fn main() -> Result<()> {
    let args = Args::parse();
    let device = args.backend.map_or_else(Device::best, Device::open)?;
    if args.every_precision {
        return compare_precisions(&device);
    }
    let outcome = train(&device, args.choice, args.seed, true)?;
    println!("accuracy {:.4}", outcome.accuracy);
    ensure!(outcome.accuracy >= 0.95, "the accuracy on the held-out digits is below 0.95");
    Ok(())
}

/// How a run ended.
struct Outcome {
    /// On the held-out digits.
    accuracy: f64,
    last_loss: f32,
}

fn train(device: &Device, choice: Choice, seed: u64, is_verbose: bool) -> Result<Outcome> {
    let training_digits = network::digits(|row| row % 5 != 0)?;
    let held_out_digits = network::digits(|row| row % 5 == 0)?;

    // These tensors are so small that they would keep f32 state, whatever the choice.
    let precision = choice.precision().f32_below(0);
    let recipe = Recipe::new(AdamW::new().lr(PEAK_RATE))
        .options(Options::new().max_grad_norm(1.0).precision(precision).seed(seed))
        .no_decay("*.bias");
    let initial_weights = network::initial_weights(seed);
    let parameters = NAMES
        .iter()
        .zip(&initial_weights)
        .map(|(name, values)| Parameter::owned(name, values).dtype(choice.dtype()));
    let mut optimizer = recipe.init(device, parameters)?;
    let schedule = Schedule::cosine(PEAK_RATE, WARM_UP_STEPS, STEPS)?;
    if is_verbose {
        let count = training_digits.labels.len();
        let bytes = optimizer.footprint().total();
        println!("training on {count} digits, with the optimizer in {bytes} bytes on {device}");
    }

    let bar = ProgressBar::new(STEPS as u64);
    let mut last_loss = f32::NAN;
    for step in 1..=STEPS {
        let (loss, grads) = network::backward(&download(&optimizer)?, &training_digits);
        let grads = grads.iter().map(|grad| Buffer::from_f32(device, choice.dtype(), grad));
        let grads = grads.collect::<Result<Vec<_>, _>>()?;
        optimizer.set_learning_rate(schedule.lr(step))?;
        optimizer.step(&grads)?;

        if is_verbose && (step == 1 || step % 20 == 0) {
            let norm = optimizer.report()?.norm.unwrap_or(f32::NAN);
            bar.suspend(|| println!("step {step:>3}  loss {loss:.4}  gradient norm {norm:.4}"));
        }
        last_loss = loss;
        bar.inc(1);
    }
    bar.finish_and_clear();

    let accuracy = network::accuracy(&download(&optimizer)?, &held_out_digits);
    Ok(Outcome { accuracy, last_loss })
}

/// The weights as a forward pass on the device would see them: in 16 bits, if that is their type.
fn download(optimizer: &cubestep::Optimizer) -> Result<Weights> {
    let [w1, b1, w2, b2] = NAMES.map(|name| optimizer.weights(name)?.read_f32());
    Ok([w1?, b1?, w2?, b2?])
}

fn compare_precisions(device: &Device) -> Result<()> {
    const SEEDS: u64 = 5;
    println!("{:<22} {:>8} {:>10}   (means over {SEEDS} seeds)", "choice", "accuracy", "last loss");
    let mut accuracy_in_f32 = None;
    for choice in Choice::all() {
        let mut accuracy = 0.0;
        let mut loss = 0.0;
        for seed in 1..=SEEDS {
            let outcome = train(device, choice, seed, false)?;
            accuracy += outcome.accuracy / SEEDS as f64;
            loss += outcome.last_loss / SEEDS as f32;
        }
        println!("{choice:<22} {accuracy:>8.4} {loss:>10.5}");
        // The first choice is f32.
        let gap = (accuracy - *accuracy_in_f32.get_or_insert(accuracy)).abs();
        ensure!(gap <= 0.01, "{choice} is {gap:.4} from the accuracy of f32");
    }
    Ok(())
}
