//! The demo alone, which `cargo xtask demo` builds without the suite and the benchmark.

use std::process::ExitCode;

use clap::Parser;
use cubestep_examples::demo::OnBackend;

/// Train a network on handwritten digits
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    demo: OnBackend,
}

fn main() -> ExitCode {
    cubestep_examples::exit_code(Args::parse().demo.run())
}
