//! `cargo xtask`: installs what the machine lacks, and calls cargo with only the backends that a
//! command uses.
//!
//! It has few dependencies, so that it builds in seconds.

mod build;
mod bundle;
mod commands;
mod cross;
mod options;
mod process;
#[path = "../../tests/src/ranks.rs"]
#[expect(dead_code, reason = "only the tests start themselves again")]
mod ranks;
mod rocm_on_cpu;
mod setup;
mod test;
mod wheel;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};
use xshell::Shell;

use options::Options;

const USAGE: &str = "\
Usage: cargo xtask COMMAND

  demo [--backend B] [--weights f32|bf16|f16] [--moments f32|bf16|8bit]
       [--rounding master|stochastic|split|split8] [--state-on-host] [--seed N] [--ranks N [--nccl]]
                                 Train a network on handwritten digits; with --ranks, under mpirun
  test [--backend B]...          Test the core, by default on cpu
  test --all [--backend B]...    Test every crate, by default on every backend that needs no GPU
  vectors --backend B PATH...    Run conformance vectors
  suite --backend B [FILTER]...  Run some of the conformance suite
  programs --backend B [--count N] [--seed FIRST] [--seconds S] [--keep-going]
                                 Run random programs against a model of the optimizer
  bench --backend B [--workload NAME]... [--json FILE]
                                 Run the benchmark
  chart OURS TORCH OUT --hardware NAME
                                 Draw the benchmark's chart
  example finetune FILE [--backend cpu|cuda] [--steps N] [--help]
                                 Fine-tune a pretrained language model on a text file
  example NAME [--backend B]     Run another example: digits, precisions, resume, splat, lion,
                                 gated_delta, continue_torch, candle_digits, candle_continue_torch,
                                 mpi_digits, burn_digits, burn_mixed, burn_sharded or
                                 burn_transformer
  burn suite|bench [--backend B] Run the Burn adapter's tests or benchmark, on wgpu or cuda
  candle suite|bench [--backend B]
                                 Run the candle adapter's tests or benchmark, on cpu or cuda
  mpi suite|bench [--backend B] [--nccl]
                                 Run the sharded optimizer's tests or benchmark
  web [--port N]                 Serve a page on 127.0.0.1 that fits Gaussians to a picture
  setup                          Install what plain cargo needs to build every crate: LLVM and MPI
  cross                          Type-check the library for macOS and Windows, and lint what runs in a browser
  wheel [--out DIR] [--profile P]
                                 Build the wheels of cubestep_torch.optim, by default into target/wheels
  bundle [--out FILE]            Pack all that runs into an archive for a host with no Rust

Backends: cpu, cuda, rocm, metal, vulkan, wgpu. The tests have more:
  metal-on-cpu                   Metal's source on the CPU; for test, vectors, suite and programs
  rocm-on-cpu [--card C]         AMD's machine code on the CPU, for the card gfx942, gfx1100 or
                                 gfx1201; for the same commands
  foreign-cpu, foreign-cuda      The devices of cubestep-foreign; for those commands and mpi
  browser                        Headless Chromium; for test, vectors and suite

With CUBESTEP_NO_INSTALL=1, missing packages are named and not installed.";

/// The workspace.
fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

fn run() -> Result<()> {
    let shell = &Shell::new()?;
    let mut args = std::env::args_os().skip(1);
    let command = args.next().unwrap_or("help".into());
    let options = Options(args.collect());
    let is_in_browser = options.backends()? == [cross::BROWSER];
    match &*command.to_string_lossy() {
        "help" | "--help" | "-h" => {
            println!("{USAGE}");
            Ok(())
        }
        "demo" => commands::demo(shell, options),
        "example" => commands::example(shell, options),
        "test" => test::run(shell, options.0),
        command @ ("vectors" | "suite") if is_in_browser => {
            process::run(&mut cross::browser_command(shell, command, &options.0)?)
        }
        command @ ("vectors" | "suite" | "programs") => {
            commands::conformance(shell, command, options)
        }
        "bench" => commands::bench(shell, &options),
        "chart" => commands::chart(shell, &options),
        name @ ("burn" | "candle" | "mpi") => commands::adapter(shell, name, options),
        "web" => process::run(&mut cross::browser_command(shell, "web", &options.0)?),
        "setup" => setup::llvm(shell).and_then(|()| setup::mpi(shell)),
        "cross" => cross::check(shell),
        "wheel" => wheel::run(shell, options.0),
        "bundle" => bundle::run(shell, options.0),
        other => bail!("there is no command {other:?}\n\n{USAGE}"),
    }
}

fn main() -> ExitCode {
    let Err(error) = run() else {
        return ExitCode::SUCCESS;
    };
    match error.downcast_ref::<process::Failed>() {
        // The program has said why, and its last line stays the last.
        Some(failed) => failed.0.into(),
        None => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
