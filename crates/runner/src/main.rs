//! One program for everything that runs on a device, so that CubeCL and LLVM are linked only once.
//! `cargo xtask` builds and calls it.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use cubestep::{Backend, Device};
use cubestep_tests::backend::TestBackend;

/// cubestep's demo, examples, conformance suite and benchmark
#[derive(Parser)]
enum Command {
    /// Train a network on handwritten digits
    Demo(cubestep_examples::demo::OnBackend),
    /// Run an example, which checks its own result
    Example {
        #[arg(long, default_value = "cpu", global = true)]
        backend: Backend,
        #[command(subcommand)]
        example: cubestep_examples::Example,
    },
    /// Run the conformance suite
    Suite(cubestep_tests::suite::Selection),
    /// Run random programs against a model of the optimizer
    Programs(cubestep_tests::programs::Args),
    /// Run conformance vectors
    Vectors {
        #[arg(long)]
        backend: TestBackend,
        /// Files, or folders to search for JSON files
        #[arg(required = true)]
        paths: Vec<PathBuf>,
    },
    /// Run the benchmark
    Bench(cubestep_bench::Args),
    /// Draw the benchmark's chart
    Chart(cubestep_bench::chart::Args),
}

/// Whether the command passed.
fn run(command: Command) -> Result<bool> {
    match command {
        Command::Demo(demo) => demo.run()?,
        Command::Example { backend, example } => example.run(&Device::open(backend)?)?,
        Command::Suite(selection) => return Ok(cubestep_tests::suite::run(selection)),
        Command::Programs(args) => return cubestep_tests::programs::run(&args),
        Command::Vectors { backend, paths } => {
            return Ok(cubestep_tests::vectors::run_paths(&backend.open()?, &paths));
        }
        Command::Bench(args) => cubestep_bench::run(&args)?,
        Command::Chart(args) => cubestep_bench::chart::draw(&args)?,
    }
    Ok(true)
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(false) => ExitCode::FAILURE,
        outcome => cubestep_examples::exit_code(outcome.map(drop)),
    }
}
