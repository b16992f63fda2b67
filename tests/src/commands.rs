//! The commands `suite`, `vectors` and `programs`, which `cargo xtask` and the bundle offer.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::backend::TestBackend;
use crate::harness::{Harness, exit_code};
use crate::{offline, programs, suite, vectors};

/// cubestep's conformance tests
#[derive(Parser)]
enum Command {
    /// Run the conformance suite
    Suite {
        /// Run the cases and the vectors on this backend
        #[arg(long)]
        backend: Vec<TestBackend>,
        /// Add the cases that need a GPU with 48 GiB
        #[arg(long)]
        large: bool,
        /// Compile the cases' kernels for every kind of GPU, with no device
        #[arg(long, required_unless_present = "backend")]
        compile: bool,
        #[command(flatten)]
        harness: Harness,
    },
    /// Run random programs against a model of the optimizer
    Programs(programs::Args),
    /// Run conformance vectors
    Vectors {
        #[arg(long)]
        backend: TestBackend,
        /// Files, or folders to search for JSON files
        #[arg(required = true)]
        paths: Vec<PathBuf>,
    },
}

/// Runs the command that this process was given.
pub fn main() -> ExitCode {
    match Command::parse() {
        Command::Suite { backend, large, compile, harness } => {
            let mut tests: Vec<_> =
                backend.into_iter().flat_map(|backend| suite::trials(backend, large)).collect();
            if compile {
                tests.extend(offline::trials());
            }
            harness.requiring_tests().run(tests)
        }
        Command::Programs(args) => verdict(programs::run(&args)),
        Command::Vectors { backend, paths } => {
            verdict(backend.open().map(|device| vectors::run_paths(&device, &paths)))
        }
    }
}

/// A command that did not pass has printed why.
fn verdict(has_passed: Result<bool>) -> ExitCode {
    match has_passed {
        Ok(false) => ExitCode::FAILURE,
        outcome => exit_code(outcome.map(drop)),
    }
}
