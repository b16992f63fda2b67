//! Memory that the caller wraps. The conformance suite runs these cases too, beside all its own, on
//! the backends `foreign-cpu` and `foreign-cuda`.

mod any_device;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use std::process::ExitCode;

use clap::Parser;
use cubestep_tests::backend::TestBackend;
use cubestep_tests::harness::{Harness, trial};

/// The tests of cubestep-foreign
#[derive(Parser)]
struct Args {
    /// Test the CUDA device in place of the host's. It needs the feature cubestep-tests/foreign-cuda
    #[cfg(feature = "cuda")]
    #[arg(long)]
    cuda: bool,
    #[command(flatten)]
    harness: Harness,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let (backend, own_cases) = match args {
        #[cfg(feature = "cuda")]
        Args { cuda: true, .. } => (TestBackend::ForeignCuda, cuda::CASES),
        _ => (TestBackend::ForeignCpu, cpu::CASES),
    };
    let cases = any_device::CASES.iter().chain(own_cases);
    let tests =
        cases.map(|case| trial(case.function().into(), move || (case.run)(&backend.open()?)));
    args.harness.run(tests.collect())
}
