//! The demo and the examples. Each uses only cubestep's public API, and checks its own result.

pub mod choice;
mod continue_torch;
pub mod demo;
pub mod gated_delta;

pub mod lion;
mod precisions;
mod resume;
pub mod splat;

use std::process::ExitCode;

use anyhow::Result;
use cubestep::Device;
use indicatif::{ProgressBar, ProgressStyle};

/// An example, and its options.
#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub enum Example {
    /// Stop training, resume from a checkpoint, and get the same bits
    Resume,
    /// Take one step from a checkpoint that was converted from PyTorch
    ContinueTorch(continue_torch::Args),
    /// Fit 2D Gaussians to a picture, splitting and pruning on the way
    #[cfg(feature = "splat")]
    Splat(splat::files::Args),
    /// Train the demo's network in every precision, five times each
    Precisions,
    /// An update rule of one's own
    Lion,
    /// A kernel of one's own: the gated delta rule
    GatedDelta,
}

impl Example {
    /// Runs the example. It is an error if its result is wrong.
    pub fn run(self, device: &Device) -> Result<()> {
        match self {
            Self::Resume => resume::run(device),
            Self::ContinueTorch(args) => continue_torch::run(device, &args),
            #[cfg(feature = "splat")]
            Self::Splat(args) => splat::files::run(device, &args),
            Self::Precisions => precisions::run(device),
            Self::Lion => lion::run(device),
            Self::GatedDelta => gated_delta::run(device),
        }
    }
}

/// A bar for `steps` steps, which shows only on a terminal.
pub fn progress(steps: u32) -> Result<ProgressBar> {
    Ok(ProgressBar::new(steps.into())
        .with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len}")?))
}

/// Prints a program's error, if it has one, with its causes and no backtrace.
pub fn exit_code(outcome: Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
