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
use cubestep_mpi::mpi::{self, Threading, topology::SimpleCommunicator};

/// The sharded optimizer's demo and tests
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "cpu", global = true)]
    backend: Backend,
    /// Be one of so many ranks that `mpirun` has started
    #[arg(long, global = true, value_name = "RANKS")]
    as_rank: Option<u32>,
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

/// What Open MPI needs to start ranks as MPICH does, which ignores these variables.
const OPEN_MPI: [(&str, &str); 6] = [
    // Versions 4 and 5 would each refuse more ranks than cores.
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    // They would bind a rank to one core, which all the CPU backend's workers would then share.
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("PRTE_MCA_hwloc_default_binding_policy", "none"),
    // They would refuse to run as root, which is the only user of many containers.
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
];

/// The command that runs this program as `started` ranks, each of which expects a world of `expected`.
fn mpirun(started: u32, expected: u32) -> Result<Command> {
    let mut command = Command::new("mpirun");
    command.envs(OPEN_MPI).args(["-n", &started.to_string()]);
    command.arg(std::env::current_exe()?).args(["--as-rank", &expected.to_string()]);
    Ok(command)
}

/// One rank's view of the run.
struct Rank {
    world: SimpleCommunicator,
    own: usize,
    count: usize,
    device: Device,
}

fn as_rank(backend: Backend, expected: u32, work: impl FnOnce(&Rank) -> Result<()>) -> Result<()> {
    use mpi::traits::Communicator;
    // CubeCL has threads of its own, though only this one calls MPI.
    let (universe, threading) = mpi::initialize_with_threading(Threading::Funneled)
        .context("MPI has been started already")?;
    ensure!(threading >= Threading::Funneled, "this MPI does not allow a process to have threads");
    let (world, own, count) =
        (universe.world(), universe.world().rank() as usize, universe.world().size() as usize);
    // An `mpirun` that does not fit the library starts worlds of one rank, in which nothing is sharded.
    ensure!(
        count == expected as usize,
        "the world's size is {count}, not {expected}; is `mpirun` of the MPI that this program was built with?"
    );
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
        Task::Demo { run, .. } if let Some(ranks) = args.as_rank => {
            as_rank(args.backend, ranks, |rank| demo::run(rank, run))
        }
        Task::Demo { ranks, .. } => {
            let status = mpirun(ranks, ranks)?.args(std::env::args_os().skip(1)).status();
            let status = status.context("mpirun did not start")?;
            ensure!(status.success(), "mpirun ended with {status}");
            Ok(())
        }
        Task::Suite { filter } => suite::run(args.backend, filter),
        Task::Job { name, folder } => {
            let ranks = args.as_rank.context("a job needs --as-rank")?;
            as_rank(args.backend, ranks, |rank| suite::job(&name)?(rank, &folder))
        }
    }
}

fn main() -> ExitCode {
    cubestep_examples::exit_code(run(Args::parse()))
}
