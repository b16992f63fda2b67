//! The commands that build one program and run it.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xshell::Shell;

use crate::build::{Build, check_backend};
use crate::options::Options;
use crate::process::run;
use crate::rocm_on_cpu::{self, Emulator};
use crate::{ranks, setup};

const EXAMPLES: [&str; 15] = [
    "finetune",
    "digits",
    "precisions",
    "resume",
    "splat",
    "lion",
    "gated_delta",
    "continue_torch",
    "candle_digits",
    "candle_continue_torch",
    "mpi_digits",
    "burn_digits",
    "burn_mixed",
    "burn_sharded",
    "burn_transformer",
];

/// The backends that `options` name, or else `default`, once the machine has what they need to run.
fn ready_backends(shell: &Shell, options: &Options, default: &str) -> Result<Vec<String>> {
    let mut backends = options.backends()?;
    if backends.is_empty() {
        backends.push(default.into());
    }
    for backend in &backends {
        check_backend(backend)?;
        setup::backend(shell, backend)?;
    }
    Ok(backends)
}

/// The core, with the backends that `options` name.
fn core<'a>(shell: &'a Shell, options: &Options) -> Result<Build<'a>> {
    let backends = ready_backends(shell, options, "cpu")?;
    Build::new(shell).core(&backends.iter().map(String::as_str).collect::<Vec<_>>())
}

fn mpi<'a>(shell: &'a Shell, options: &Options) -> Result<Build<'a>> {
    core(shell, options)?.mpi(options.has("--nccl"))
}

fn candle<'a>(shell: &'a Shell, options: &Options) -> Result<Build<'a>> {
    Build::new(shell).candle(ready_backends(shell, options, "cpu")? == ["cuda"])
}

fn burn<'a>(shell: &'a Shell, options: &Options) -> Result<Build<'a>> {
    Build::new(shell).burn(ready_backends(shell, options, "wgpu")? == ["cuda"])
}

fn run_with(program: &Path, options: &Options) -> Result<()> {
    run(Command::new(program).args(&options.0))
}

/// `cargo xtask suite`, `vectors` or `programs`.
pub fn conformance(shell: &Shell, command: &str, mut options: Options) -> Result<()> {
    let card = options.take("--card")?.pop();
    let mut features = ready_backends(shell, &options, "cpu")?;
    if options.has("--compile") {
        setup::backend(shell, "compile")?;
        features.push("compile".into());
    }
    let card = rocm_on_cpu::card(card, &features)?;
    let features: Vec<_> = features.iter().map(String::as_str).collect();

    let mut program = Command::new(Build::new(shell).core(&features)?.program("test", "commands")?);
    if features.contains(&rocm_on_cpu::NAME) {
        program = Emulator::set_up(shell)?.on_card(&card, program);
    }
    run(program.arg(command).args(&options.0))
}

pub fn bench(shell: &Shell, options: &Options) -> Result<()> {
    run_with(&core(shell, options)?.profile("release").program("bench", "step")?, options)
}

pub fn chart(shell: &Shell, options: &Options) -> Result<()> {
    run_with(&core(shell, options)?.program("bench", "chart")?, options)
}

pub fn demo(shell: &Shell, options: Options) -> Result<()> {
    let has_ranks = !options.clone().take("--ranks")?.is_empty();
    run_example(shell, if has_ranks { "mpi_digits" } else { "digits" }, options)
}

pub fn example(shell: &Shell, mut options: Options) -> Result<()> {
    let name = options.take_one_of(&EXAMPLES);
    let name = name.with_context(|| { let known = EXAMPLES.join(", "); format!("name one of the examples {known}; run an example of your own with `cargo run --example`") })?;
    run_example(shell, name, options)
}

fn run_example(shell: &Shell, name: &str, mut options: Options) -> Result<()> {
    let build = match name {
        "precisions" => {
            options.0.push("--every-precision".into());
            return run_example(shell, "digits", options);
        }
        // A pretrained model needs an optimised candle.
        "finetune" => candle(shell, &options)?.profile("release"),
        "mpi_digits" => return run_on_ranks(&mpi(shell, &options)?, name, options),
        "burn_sharded" => return run_on_ranks(&burn(shell, &options)?, name, options),
        // This example prints how long a step takes.
        "burn_transformer" if !options.has("--tiny") => burn(shell, &options)?.profile("plain"),
        _ if name.starts_with("burn_") => burn(shell, &options)?,
        _ if name.starts_with("candle_") => candle(shell, &options)?,
        _ => core(shell, &options)?,
    };
    run_with(&build.program("example", name)?, &options)
}

/// Runs an example under `mpirun`, on as many ranks as `--ranks` says, or else on two.
fn run_on_ranks(build: &Build, example: &str, mut options: Options) -> Result<()> {
    let count = options.take("--ranks")?.pop().map_or(Ok(2), |count| count.parse());
    let count = count.ok().filter(|count| (1..=64).contains(count));
    let count = count.context("--ranks must be a number from 1 to 64")?;
    let program = build.program("example", example)?;
    run(&mut ranks::mpirun_program(count, &program, &options.0))
}

/// `cargo xtask burn`, `candle` or `mpi`. Each crate's test target has that name.
pub fn adapter(shell: &Shell, name: &str, mut options: Options) -> Result<()> {
    let task = options.take_one_of(&["suite", "bench"]);
    ensure!(task.is_some(), "`cargo xtask {name}` takes `suite` or `bench`");
    let (build, bench_profile) = match name {
        "burn" => (burn(shell, &options)?, "plain"),
        "candle" => (candle(shell, &options)?, "release"),
        _ => (mpi(shell, &options)?, "release"),
    };
    if task == Some("bench") {
        let program = build.profile(bench_profile).program("bench", &format!("{name}_step"))?;
        return run_with(&program, &options);
    }
    options.0.push("--require-tests".into());
    run_with(&build.program("test", name)?, &options)
}
