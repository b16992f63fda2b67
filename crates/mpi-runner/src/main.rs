//! One program for the sharded optimizer's demo and tests, so that nothing else needs MPI. It starts its own
//! ranks with `mpirun`. `cargo xtask` builds and calls it.

mod bench;
mod checkpoints;
mod demo;
mod handing_over;
mod launching;
mod model;
mod steps;
mod suite;
mod table;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use cubestep::{DType, Device};
use cubestep_mpi::mpi::{self, Threading, topology::SimpleCommunicator};
use cubestep_mpi::{Transport, local_device_on};
use cubestep_tests::backend::TestBackend;
use cubestep_tests::ranks::mpirun;

/// The sharded optimizer's demo and tests
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "cpu", global = true)]
    backend: TestBackend,
    /// Send gradients and weights by NCCL, on the backend cuda or foreign-cuda
    #[arg(long, global = true)]
    nccl: bool,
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
    /// Time the sharded step of GPT-2, and a plain optimizer's clipped step
    Bench {
        #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=64))]
        ranks: u32,
    },
    /// What the ranks of one test do
    #[command(hide = true)]
    Job { name: String, folder: PathBuf },
}

/// One rank's view of the run.
struct Rank {
    world: SimpleCommunicator,
    own: usize,
    count: usize,
    device: Device,
    transport: Transport,
}

fn as_rank(args: &Args, expected: u32, work: impl FnOnce(&Rank) -> Result<()>) -> Result<()> {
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
    let transport = if args.nccl { Transport::Nccl(DType::F32) } else { Transport::Host };
    let device = match args.backend {
        TestBackend::Library(backend) => local_device_on(&world, backend).map_err(Into::into),
        own_backend => own_backend.open(),
    };
    let outcome = device.and_then(|device| work(&Rank { world, own, count, device, transport }));
    if let Err(error) = outcome {
        // The others may be waiting for this one.
        eprintln!("error on rank {own}: {error:#}");
        universe.world().abort(1);
    }
    Ok(())
}

fn run(args: Args) -> Result<()> {
    match (&args.task, args.as_rank) {
        (Task::Demo { run, .. }, Some(ranks)) => {
            as_rank(&args, ranks, |rank| demo::run(rank, *run))
        }
        (Task::Bench { .. }, Some(ranks)) => as_rank(&args, ranks, bench::run),
        (Task::Demo { ranks, .. } | Task::Bench { ranks }, None) => {
            let again: Vec<OsString> =
                std::env::args_os().skip(1).chain([format!("--as-rank={ranks}").into()]).collect();
            let status = mpirun(*ranks, &again)?.status().context("mpirun did not start")?;
            ensure!(status.success(), "mpirun ended with {status}");
            Ok(())
        }
        (Task::Suite { filter }, _) => suite::run(args.backend, args.nccl, filter.clone()),
        (Task::Job { name, folder }, ranks) => {
            as_rank(&args, ranks.context("a job needs --as-rank")?, |rank| {
                suite::do_job(name, rank, folder)
            })
        }
    }
}

fn main() -> ExitCode {
    cubestep_examples::exit_code(run(Args::parse()))
}
