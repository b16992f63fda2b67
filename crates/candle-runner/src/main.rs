//! One program for the candle adapter's tests, example and benchmark, so that nothing else needs candle.
//! `cargo xtask` builds and calls it.

mod bench;
mod continue_torch;
mod digits;
mod suite;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use candle_core::Device;
use clap::{Parser, Subcommand, ValueEnum};

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Cpu,
    Cuda,
}

/// The candle adapter's tests, example and benchmark
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "cpu", global = true)]
    backend: Backend,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run an example
    #[command(subcommand)]
    Example(Example),
    /// Run the adapter's tests
    Suite {
        /// Run only the tests whose names contain this
        filter: Option<String>,
    },
    /// Time candle's AdamW and ours
    Bench {
        /// What to measure; it may be repeated
        #[arg(long, default_values = ["gpt2", "lora"])]
        workload: Vec<bench::Workload>,
        /// Also write the rows to this file, as JSON
        #[arg(long, value_name = "FILE")]
        json: Option<PathBuf>,
    },
    /// The middle of a test that begins and ends in PyTorch
    #[command(hide = true)]
    ContinueTorch { folder: PathBuf },
    /// The second half of a test that resumes in a new process
    #[command(hide = true)]
    Resume { folder: PathBuf },
}

#[derive(Subcommand)]
#[command(rename_all = "snake_case")]
enum Example {
    /// Train a network on handwritten digits
    CandleDigits,
}

fn run(args: Args) -> Result<()> {
    let device = match args.backend {
        Backend::Cpu => Device::Cpu,
        Backend::Cuda => Device::new_cuda(0)?,
    };
    match args.command {
        Command::Example(Example::CandleDigits) => digits::run(&device),
        Command::Suite { filter } => suite::run(&device, filter),
        Command::Bench { workload, json } => bench::run(&device, &workload, json.as_deref()),
        Command::Resume { folder } => suite::fine_tuning::resume(&device, &folder),
        Command::ContinueTorch { folder } => continue_torch::run(&device, &folder),
    }
}

fn main() -> ExitCode {
    cubestep_examples::exit_code(run(Args::parse()))
}
