//! The suite, the benchmark and the examples as one program, for a GPU host with no Rust. Apart,
//! each would hold its own copy of LLVM.
//!
//! Each of them reads the process's own arguments. So this program starts itself again under the
//! name of the one that is wanted, with only the arguments that are meant for it.

mod chart;
#[path = "../crates/cubestep/examples/continue_torch.rs"]
mod continue_torch;
#[path = "../crates/cubestep/examples/digits/main.rs"]
mod digits;
#[path = "../crates/cubestep/examples/gated_delta/main.rs"]
mod gated_delta;
#[path = "../crates/cubestep/examples/lion/main.rs"]
mod lion;
#[path = "../crates/cubestep/examples/resume.rs"]
mod resume;
#[path = "../crates/cubestep/examples/splat/main.rs"]
mod splat;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, bail};
use cubestep_tests::harness::exit_code;

const USAGE: &str = "\
Usage: cubestep COMMAND [OPTIONS]

The commands are demo, example NAME, suite, vectors, programs, bench and chart. They take the options
that they take under `cargo xtask`, which `cubestep COMMAND --help` lists.
The examples are continue_torch, digits, gated_delta, lion, precisions, resume and splat.";

/// Each program's name, and its `main`.
type Program = (&'static str, fn() -> Result<()>);

const PROGRAMS: [Program; 8] = [
    ("bench", cubestep_bench::main),
    ("chart", chart::main),
    ("continue_torch", continue_torch::main),
    ("digits", digits::main),
    ("gated_delta", gated_delta::main),
    ("lion", lion::main),
    ("resume", resume::main),
    ("splat", splat::main),
];

fn program(name: &OsString) -> Option<Program> {
    PROGRAMS.into_iter().find(|(own_name, _)| name == own_name)
}

fn main() -> ExitCode {
    let mut args = std::env::args_os();
    if let Some((_, main)) = args.next().as_ref().and_then(program) {
        return exit_code(main());
    }
    let command = args.next().unwrap_or_default();
    let args: Vec<_> = args.collect();
    exit_code(match command.to_str() {
        Some("suite" | "vectors" | "programs") => return cubestep_tests::commands::main(),
        Some("demo") => start_again("digits", args),
        Some(name @ ("bench" | "chart")) => start_again(name, args),
        Some("example") => start_example(args),
        Some("" | "help" | "--help" | "-h") => {
            println!("{USAGE}");
            Ok(())
        }
        _ => Err(anyhow::anyhow!("there is no command {command:?}\n\n{USAGE}")),
    })
}

/// The example's name may come before or after `--backend`.
fn start_example(mut args: Vec<OsString>) -> Result<()> {
    let is_name = |arg: &OsString| arg == "precisions" || program(arg).is_some();
    let Some(place) = args.iter().position(is_name) else { bail!("name an example\n\n{USAGE}") };
    match program(&args.remove(place)) {
        Some((name, _)) => start_again(name, args),
        None => start_again("digits", [vec!["--every-precision".into()], args].concat()),
    }
}

#[cfg(unix)]
fn start_again(name: &str, args: Vec<OsString>) -> Result<()> {
    use std::os::unix::process::CommandExt;
    Err(std::process::Command::new(std::env::current_exe()?).arg0(name).args(args).exec().into())
}

#[cfg(not(unix))]
fn start_again(name: &str, _: Vec<OsString>) -> Result<()> {
    bail!("the bundle runs {name} only on Linux and macOS")
}
