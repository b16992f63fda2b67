//! How a process of the tests or of the benchmark becomes a rank.

use anyhow::{Context, Result, ensure};
use cubestep::{DType, Device};
use cubestep_mpi::mpi::traits::Communicator;
use cubestep_mpi::mpi::{self, Threading, topology::SimpleCommunicator};
use cubestep_mpi::{Transport, local_device_on};
use cubestep_tests::backend::TestBackend;

#[derive(clap::Args)]
pub struct RankOptions {
    #[arg(long, default_value = "cpu")]
    pub backend: TestBackend,
    /// Send gradients and weights by NCCL, on the backend cuda or foreign-cuda
    #[arg(long)]
    pub nccl: bool,
    /// Be one of so many ranks that `mpirun` has started
    #[arg(long, hide = true, value_name = "RANKS")]
    pub as_rank: Option<u32>,
}

/// One rank's view of the run.
pub struct Rank {
    pub world: SimpleCommunicator,
    pub own: usize,
    pub count: usize,
    pub device: Device,
    pub transport: Transport,
}

impl RankOptions {
    /// Starts MPI, opens this rank's device, and does `work`. An error there ends all ranks.
    pub fn work_as_rank(&self, work: impl FnOnce(&Rank) -> Result<()>) -> Result<()> {
        let expected = self.as_rank.context("a rank needs --as-rank")?;
        // CubeCL has threads of its own, though only this one calls MPI.
        let (universe, threading) = mpi::initialize_with_threading(Threading::Funneled)
            .context("MPI has been started already")?;
        ensure!(
            threading >= Threading::Funneled,
            "this MPI does not allow a process to have threads"
        );
        let world = universe.world();
        let own = world.rank() as usize;
        let count = world.size() as usize;
        // An `mpirun` that does not fit the library starts worlds of one rank, in which nothing is sharded.
        ensure!(
            count == expected as usize,
            "the world's size is {count}, not {expected}; is `mpirun` of the MPI that this program was built with?"
        );
        let transport = if self.nccl { Transport::Nccl(DType::F32) } else { Transport::Host };
        let device = match self.backend {
            TestBackend::Library(backend) => local_device_on(&world, backend).map_err(Into::into),
            own_backend => own_backend.open(),
        };
        let outcome =
            device.and_then(|device| work(&Rank { world, own, count, device, transport }));
        if let Err(error) = outcome {
            // The others may be waiting for this one.
            eprintln!("error on rank {own}: {error:#}");
            universe.world().abort(1);
        }
        Ok(())
    }
}
