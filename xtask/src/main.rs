//! `cargo xtask`: sets up what is missing, builds the runner, and calls it.
//!
//! It has few dependencies, so that it builds in seconds. The runner parses each command's options.

mod bundle;
mod cross;
mod runner;
mod setup;
mod test;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};
use xshell::Shell;

use runner::{Runner, mentions};

const USAGE: &str = "\
Usage: cargo xtask COMMAND

  demo [--backend B] [--weights f32|bf16|f16] [--moments f32|bf16|8bit]
       [--rounding master|stochastic] [--seed N] [--ranks N [--nccl]]
                                 Train a network on handwritten digits; with --ranks, under mpirun
  test [--backend B]...          Run all tests; by default on cpu and wgpu
  vectors --backend B PATH...    Run conformance vectors
  suite --backend B [FILTER]...  Run some of the conformance suite
  programs --backend B [--count N] [--seed FIRST] [--seconds S] [--keep-going]
                                 Run random programs against a model of the optimizer
  bench --backend B [--workload NAME]... [--json FILE]
                                 Run the benchmark
  chart OURS TORCH OUT --hardware NAME
                                 Draw the benchmark's chart
  example NAME [--backend B]     Run an example: resume, splat, lion, gated_delta, continue_torch,
                                 precisions, candle_digits, burn_digits, burn_mixed, burn_sharded
                                 or burn_transformer
  burn suite|bench [--backend B] Run the Burn adapter's tests or benchmark, on wgpu or cuda
  candle suite|bench [--backend B]
                                 Run the candle adapter's tests or benchmark, on cpu or cuda
  mpi suite|bench [--backend B] [--nccl]
                                 Run the sharded optimizer's tests or benchmark
  web [--port N]                 Serve a page on 127.0.0.1 that fits Gaussians to a picture
  cross                          Type-check the library for macOS and Windows, and lint what runs in a browser
  bundle [--out FILE]            Pack all that runs into an archive for a host with no Rust

Backends: cpu, cuda, rocm, metal, vulkan, wgpu. On Linux, test, vectors, suite and programs
also take metal-on-cpu, which runs Metal's source on the CPU. test, vectors and suite also take
browser, which is headless Chromium. vectors, suite, programs and mpi also take foreign-cpu and
foreign-cuda, which are the devices of cubestep-foreign.
With CUBESTEP_NO_INSTALL=1, missing packages are named and not installed.";

const BURN_EXAMPLES: [&str; 4] = ["burn_digits", "burn_mixed", "burn_sharded", "burn_transformer"];

/// The workspace.
fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

/// A filter or a path may be called `browser` too.
fn names_browser(args: &[OsString]) -> bool {
    args.windows(2).any(|pair| pair == ["--backend", cross::BROWSER])
        || args.contains(&"--backend=browser".into())
}

fn run(args: &[OsString]) -> Result<()> {
    let shell = Shell::new()?;
    match args.first().and_then(|command| command.to_str()) {
        None | Some("help" | "--help" | "-h") => println!("{USAGE}"),
        Some("test") => test::run(&shell, args[1..].to_vec())?,
        Some("bundle") => bundle::run(&shell, args[1..].to_vec())?,
        Some("cross") => cross::check(&shell)?,
        Some("web") => cross::run_in_browser(&shell, args)?,
        Some("vectors" | "suite") if names_browser(args) => cross::run_in_browser(&shell, args)?,
        Some("burn") => Runner::burn(&shell, args)?.run(&args[1..])?,
        Some("candle") => Runner::candle(&shell, args)?.run(&args[1..])?,
        Some("example") if mentions(args, "candle_digits") => {
            Runner::candle(&shell, args)?.run(args)?
        }
        Some("mpi") => Runner::mpi(&shell)?.run(&args[1..])?,
        Some("demo") if args.iter().any(|arg| arg.to_string_lossy().starts_with("--ranks")) => {
            Runner::mpi(&shell)?.run(args)?;
        }
        Some("example") if BURN_EXAMPLES.iter().any(|name| mentions(args, name)) => {
            Runner::burn(&shell, args)?.run(args)?;
        }
        Some("demo") => Runner::demo(&shell)?.run(&args[1..])?,
        Some("vectors" | "suite" | "programs" | "bench" | "chart" | "example") => {
            Runner::core(&shell)?.run(args)?;
        }
        Some(other) => bail!("there is no command {other:?}\n\n{USAGE}"),
    }
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run(&std::env::args_os().skip(1).collect::<Vec<_>>()) else {
        return ExitCode::SUCCESS;
    };
    match error.downcast_ref::<runner::Failed>() {
        // The runner has said why, and its last line stays the last.
        Some(failed) => failed.0.into(),
        None => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
