//! Trains the demo's network with every choice of precision, and compares each with f32.

use anyhow::{Result, ensure};
use cubestep::Device;

use crate::choice::Choice;
use crate::demo::{Run, adamw};

const SEEDS: u64 = 5;

pub fn run(device: &Device) -> Result<()> {
    println!("{:<22} {:>8} {:>10}   (means over {SEEDS} seeds)", "choice", "accuracy", "last loss");
    let mut of_f32 = None;
    for choice in Choice::all() {
        let (mut accuracy, mut loss) = (0.0, 0.0);
        for seed in 1..=SEEDS {
            let outcome = Run { choice, seed }.train(device, adamw(), false)?;
            accuracy += outcome.accuracy / SEEDS as f64;
            loss += outcome.loss / SEEDS as f32;
        }
        println!("{choice:<22} {accuracy:>8.4} {loss:>10.5}");
        let gap = (accuracy - *of_f32.get_or_insert(accuracy)).abs();
        ensure!(gap <= 0.01, "{choice} is {gap:.4} from the accuracy of f32");
    }
    Ok(())
}
