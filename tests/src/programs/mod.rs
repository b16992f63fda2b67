//! Random programs: a drawn model and drawn calls, checked after each call against one f64 model.
//!
//! The other cases vary one thing each. These find the faults that need several features at once.
//! `tests/README.md` says how to run them, and how a rule or a call joins.

mod arena;
mod check;
mod draw;
mod model;
mod palette;
mod program;
mod rules;
mod run;
mod shrink;
mod subject;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use anyhow::{Error, Result, anyhow};
use cubestep::Device;

use crate::backend::TestBackend;
use crate::suite::{Case, list};
use palette::Palette;
use program::Program;

/// The consecutive seeds that share a palette, and so their kernels.
const PER_PALETTE: u64 = 100;

/// These are not among the cases that are compiled for absent devices, since they need true results.
pub(crate) const CASES: &[Case] =
    list![adam_and_sgd_match_the_model, the_other_rules_match_the_model];

fn adam_and_sgd_match_the_model(device: &Device) -> Result<()> {
    fixed_sample(device, 0..rules::ADAM_AND_SGD)
}

fn the_other_rules_match_the_model(device: &Device) -> Result<()> {
    fixed_sample(device, rules::ADAM_AND_SGD..rules::FAMILIES.len())
}

/// Runs the first seeds of one lean palette for each of these families of settings.
fn fixed_sample(device: &Device, families: Range<usize>) -> Result<()> {
    let palettes = families.map(|family| family as u64 * PER_PALETTE);
    palettes.flat_map(|first| first..first + 12).try_for_each(|seed| {
        let program = draw::program(seed, Palette::lean(seed / PER_PALETTE));
        attempt(device, &program)
            .map_err(|error| anyhow!("with --lean, {}", explain(device, seed, program, error)))
    })
}

/// Which programs to run.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The backend to run them on
    #[arg(long)]
    backend: TestBackend,
    /// How many to run
    #[arg(long, default_value_t = 1000)]
    count: u64,
    /// The seed of the first one
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Start no program after this many seconds
    #[arg(long)]
    seconds: Option<f64>,
    /// How many consecutive seeds share their kernels. A seed's program depends on this
    #[arg(long, default_value_t = PER_PALETTE, value_parser = clap::value_parser!(u64).range(1..))]
    per_palette: u64,
    /// Use the palettes of the fixed sample, which need few kernels
    #[arg(long)]
    lean: bool,
    /// Print one line for each failure and go on, without shrinking it
    #[arg(long)]
    keep_going: bool,
    /// Print each program before it runs, as is needed to find one that ends the process
    #[arg(long)]
    print: bool,
}

/// Runs the programs, and returns whether there were some and all passed.
pub fn run(args: &Args) -> Result<bool> {
    let device = args.backend.open()?;
    let start = Instant::now();
    let mut ran = 0;
    let mut passed = 0;
    let seconds = || start.elapsed().as_secs_f64();
    for seed in args.seed..args.seed.saturating_add(args.count) {
        if args.seconds.is_some_and(|limit| seconds() > limit) {
            break;
        }
        let palette = if args.lean { Palette::lean } else { Palette::draw };
        let program = draw::program(seed, palette(seed / args.per_palette));
        if args.print {
            println!("The program of seed {seed}:\n{program}");
        }
        ran += 1;
        match attempt(&device, &program) {
            Ok(()) => passed += 1,
            Err(error) if args.keep_going => println!("seed {seed}: {error:#}"),
            Err(error) => {
                println!("{}", explain(&device, seed, program, error));
                break;
            }
        }
        if ran % 100 == 0 {
            eprintln!(
                "{ran} of {} programs, {} failed, {:.0} s",
                args.count,
                ran - passed,
                seconds()
            );
        }
    }
    println!("{passed} of {ran} programs passed on {}, in {:.0} s", args.backend, seconds());
    Ok(ran > 0 && passed == ran)
}

/// Runs a program. A panic is a failure too, so that its seed is printed.
fn attempt(device: &Device, program: &Program) -> Result<()> {
    let outcome = catch_unwind(AssertUnwindSafe(|| run::run(device, program)));
    outcome.unwrap_or_else(|_| Err(anyhow!("the program panicked")))
}

/// What was wrong in `error`, without the numbers.
fn kind(error: &Error) -> String {
    let cause = error.root_cause().to_string();
    cause.split(" is ").next().unwrap_or_default().replace(|c: char| c.is_ascii_digit(), "")
}

/// The seed, and the smallest program found that fails as its own did with `error`.
fn explain(device: &Device, seed: u64, program: Program, error: Error) -> String {
    let first = format!("{error:#}");
    let wanted = kind(&error);
    let mut last = error;
    let shrunk = shrink::shrink(program, |simpler| match attempt(device, simpler) {
        Err(error) if kind(&error) == wanted => {
            last = error;
            true
        }
        _ => false,
    });
    format!("seed {seed}: {first}\nIt shrinks to this program:\n{shrunk}\nThere, {last:#}")
}
