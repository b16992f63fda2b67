//! One program for the sharded optimizer's demo and tests, so that nothing else needs MPI. It starts its own
//! ranks with `mpirun`. `cargo xtask` builds and calls it.

mod checkpoints;
mod demo;
mod model;
mod steps;
mod suite;

#[allow(warnings, clippy::all)]
#[rustfmt::skip]
#[path = "../../../tests/frozen/mpi.rs"]
mod frozen;

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use cubestep::{Backend, Device};
use cubestep_mpi::mpi::{self, topology::SimpleCommunicator};

/// The sharded optimizer's demo and tests
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "cpu", global = true)]
    backend: Backend,
    /// Be one of the ranks that `mpirun` has started
    #[arg(long, global = true)]
    as_rank: bool,
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Train a network on handwritten digits, with the digits and the state split over the ranks
    Demo {
        #[arg(long, value_parser = clap::value_parser!(u32).range(1..=64))]
        ranks: u32,
        #[command(flatten)]
        run: cubestep_examples::demo::Run,
    },
    /// Run the tests
    Suite {
        /// Run only the tests whose names contain this
        filter: Option<String>,
    },
    /// What the ranks of one test do
    #[command(hide = true)]
    Job { name: String, folder: PathBuf },
}

/// The command that runs this program as `ranks` ranks.
fn mpirun(ranks: u32) -> Result<Command> {
    let mut command = Command::new("mpirun");
    // Open MPI would refuse more ranks than cores.
    command.env("OMPI_MCA_rmaps_base_oversubscribe", "1").args(["-n", &ranks.to_string()]);
    command.arg(std::env::current_exe()?).arg("--as-rank");
    Ok(command)
}

/// One rank's view of the run.
struct Rank {
    world: SimpleCommunicator,
    own: usize,
    count: usize,
    device: Device,
}

fn as_rank(backend: Backend, work: impl FnOnce(&Rank) -> Result<()>) -> Result<()> {
    use mpi::traits::Communicator;
    let universe = mpi::initialize().context("MPI has been started already")?;
    let (world, own, count) =
        (universe.world(), universe.world().rank() as usize, universe.world().size() as usize);
    let outcome = Device::open(backend)
        .map_err(Into::into)
        .and_then(|device| work(&Rank { world, own, count, device }));
    if let Err(error) = outcome {
        // The others may be waiting for this one.
        eprintln!("error on rank {own}: {error:#}");
        universe.world().abort(1);
    }
    Ok(())
}

fn run(args: Args) -> Result<()> {
    match args.task {
        Task::Demo { run, .. } if args.as_rank => {
            as_rank(args.backend, |rank| demo::run(rank, run))
        }
        Task::Demo { ranks, .. } => {
            let status = mpirun(ranks)?.args(std::env::args_os().skip(1)).status();
            let status = status.context("mpirun did not start")?;
            ensure!(status.success(), "mpirun ended with {status}");
            Ok(())
        }
        Task::Suite { filter } => suite::run(args.backend, filter),
        Task::Job { name, folder } => {
            as_rank(args.backend, |rank| suite::job(&name)?(rank, &folder))
        }
    }
}

fn main() -> ExitCode {
    cubestep_examples::exit_code(run(Args::parse()))
}
