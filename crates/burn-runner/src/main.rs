//! One program for the Burn adapter's tests, examples and benchmark, so that Burn is linked only once.
//! `cargo xtask` builds and calls it.

mod bench;
mod cast;
mod digits;
mod in_f32;
mod mixed;
mod sharded;
mod suite;
mod transformer;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use burn::tensor::{Device, DeviceKind};
use clap::{Parser, Subcommand, ValueEnum};

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Wgpu,
    #[cfg(feature = "cuda")]
    Cuda,
}

/// The Burn adapter's tests, examples and benchmark
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "wgpu", global = true)]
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
    /// Time Burn's AdamW and ours
    Bench {
        /// What to measure; it may be repeated
        #[arg(long, default_values = ["gpt2", "lora"])]
        workload: Vec<bench::Workload>,
        /// How to step; it may be repeated
        #[arg(long, default_values = ["step", "in_place", "burns"])]
        way: Vec<bench::Way>,
        /// Also write the rows to this file, as JSON
        #[arg(long, value_name = "FILE")]
        json: Option<PathBuf>,
    },
    /// The part of a test that runs in a new process
    #[command(hide = true)]
    Resume { which: suite::Resumed, folder: PathBuf },
}

#[derive(Subcommand)]
#[command(rename_all = "snake_case")]
#[expect(clippy::enum_variant_names, reason = "these are the names on the command line")]
enum Example {
    /// Train a network on handwritten digits
    BurnDigits,
    /// Train that network in f16 with a dynamic loss scale, in a loop and under a Learner
    BurnMixed,
    /// Train that network on several MPI ranks, each with its share of the digits and of the state
    BurnSharded(sharded::Args),
    /// Train a small language model on a text file
    BurnTransformer(transformer::Args),
}

fn run(args: Args) -> Result<()> {
    let device = match args.backend {
        Backend::Wgpu => Device::wgpu(DeviceKind::DefaultDevice),
        #[cfg(feature = "cuda")]
        Backend::Cuda => Device::cuda(0),
    }
    .autodiff();
    match args.command {
        Command::Example(Example::BurnDigits) => digits::run(&device),
        Command::Example(Example::BurnMixed) => mixed::run(&device),
        Command::Example(Example::BurnSharded(args)) => sharded::run(&device, &args),
        Command::Example(Example::BurnTransformer(args)) => transformer::run(&device, &args),
        Command::Suite { filter } => suite::run(&device, filter),
        Command::Bench { workload, way, json } => {
            bench::run(&device, &workload, &way, json.as_deref())
        }
        Command::Resume { which, folder } => suite::resume(&device, which, &folder),
    }
}

fn main() -> ExitCode {
    cubestep_examples::exit_code(run(Args::parse()))
}
