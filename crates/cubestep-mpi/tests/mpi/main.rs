//! The sharded optimizer's tests. Each test starts this program again as several ranks, with `mpirun`.

mod checkpoints;
mod handing_over;
mod launching;
mod model;
mod rank;
mod steps;
mod suite;
mod table;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use cubestep_tests::harness::{Harness, exit_code};

use rank::{Rank, RankOptions};

/// The sharded optimizer's tests
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    options: RankOptions,
    /// What this rank does for a test
    #[arg(long, hide = true, requires = "as_rank")]
    job: Option<String>,
    /// A folder that all the job's ranks see
    #[arg(long, hide = true, default_value = ".")]
    folder: PathBuf,
    #[command(flatten)]
    harness: Harness,
}

fn main() -> ExitCode {
    let Args { options, job, folder, harness } = Args::parse();
    match job {
        Some(job) => exit_code(options.work_as_rank(|rank| suite::do_job(&job, rank, &folder))),
        None => suite::run(options.backend, options.nccl, harness),
    }
}
