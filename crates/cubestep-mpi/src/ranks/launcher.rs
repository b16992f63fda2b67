//! Compares MPI's world with what the launcher has started.
//!
//! Under a launcher that it does not understand, an MPI library makes each process a world of one
//! rank, and reports nothing. The launcher's own count is still in the environment.

use mpi::topology::SimpleCommunicator;
use mpi::traits::Communicator;

use crate::error::{Error, Result};

const OPEN_MPI: &str = "OMPI_COMM_WORLD_SIZE";
const MVAPICH: &str = "MV2_COMM_WORLD_SIZE";
/// Hydra sets it, which is the `mpirun` of MPICH and of Intel MPI. So does `srun --mpi=pmi2`.
const PMI: &str = "PMI_SIZE";
/// Only `srun` sets it. `SLURM_NTASKS` is set in a whole allocation, whatever runs there.
const SLURM_STEP: &str = "SLURM_STEP_NUM_TASKS";
const TORCHRUN: &str = "WORLD_SIZE";

/// Refuses a world that lacks some of the processes that were started with this process.
pub(crate) fn check_world() -> Result {
    let joined = SimpleCommunicator::world().size() as usize;
    check(joined, |name| std::env::var(name).ok()?.trim().parse().ok())
}

/// `number` reads a variable. A count below `joined` does no harm: it is that of an outer launcher,
/// such as the `srun` that starts a daemon of `mpirun` on each host.
fn check(joined: usize, number: impl Fn(&str) -> Option<usize>) -> Result {
    for variable in counting_variables(&number) {
        if let Some(started) = number(variable)
            && started > joined
        {
            return Err(Error::World { variable, started, joined });
        }
    }
    Ok(())
}

/// The variables that count this program's processes, and not those of a step or a shell round it.
fn counting_variables(number: &impl Fn(&str) -> Option<usize>) -> Vec<&'static str> {
    let is_set = |name: &str| number(name).is_some();
    let mut variables = vec![OPEN_MPI, MVAPICH];
    let is_hydra = is_set("MPI_LOCALNRANKS");
    let is_pmi_of_slurm = !is_hydra && number(PMI) == number(SLURM_STEP);
    if !is_pmi_of_slurm {
        variables.push(PMI);
    }

    // An `mpirun` within a step has the last word. `srun --pty` starts a shell, not this program.
    let has_mpirun = variables.iter().any(|name| is_set(name));
    if !has_mpirun && !is_set("SLURM_PTY_PORT") {
        variables.push(SLURM_STEP);
    }
    // Job scripts export `WORLD_SIZE` ahead of time, but only a launcher gives a process a `RANK`.
    if is_set("RANK") {
        variables.push(TORCHRUN);
    }
    variables
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The variable that a world of `joined` ranks is refused for. `environment` is as in a shell.
    fn blamed(joined: usize, environment: &str) -> Option<&'static str> {
        let number = |name: &str| {
            let mut pairs = environment.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name)?.1.parse().ok()
        };
        match check(joined, number) {
            Err(Error::World { variable, .. }) => Some(variable),
            _ => None,
        }
    }

    #[test]
    fn a_world_that_lacks_processes_is_refused_under_each_launcher() {
        let cases = [
            (OPEN_MPI, "OMPI_COMM_WORLD_SIZE=8"),
            (OPEN_MPI, "OMPI_COMM_WORLD_SIZE=8 PMI_SIZE=1 MPI_LOCALNRANKS=1"),
            (MVAPICH, "MV2_COMM_WORLD_SIZE=8"),
            (PMI, "PMI_SIZE=8"),
            (PMI, "PMI_SIZE=8 MPI_LOCALNRANKS=8 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=4000"),
            (SLURM_STEP, "SLURM_STEP_NUM_TASKS=8"),
            (SLURM_STEP, "SLURM_STEP_NUM_TASKS=8 PMI_SIZE=8"),
            (TORCHRUN, "WORLD_SIZE=8 RANK=0 SLURM_STEP_NUM_TASKS=1"),
        ];
        for (variable, environment) in cases {
            assert_eq!(blamed(1, environment), Some(variable), "{environment}");
            assert_eq!(blamed(4, environment), Some(variable), "{environment}");
            assert_eq!(blamed(8, environment), None, "{environment}");
        }
    }

    #[test]
    fn the_count_of_an_allocation_a_shell_or_an_outer_step_is_no_refusal() {
        let cases = [
            (1, ""),
            (1, "SLURM_NTASKS=8 SLURM_NPROCS=8 SLURM_PROCID=0 WORLD_SIZE=8"),
            (1, "SLURM_STEP_NUM_TASKS=8 PMI_SIZE=8 SLURM_PTY_PORT=4000"),
            (2, "SLURM_STEP_NUM_TASKS=8 PMI_SIZE=8 OMPI_COMM_WORLD_SIZE=2"),
            (2, "SLURM_STEP_NUM_TASKS=8 PMI_SIZE=2 MPI_LOCALNRANKS=2"),
            (16, "SLURM_STEP_NUM_TASKS=2 OMPI_COMM_WORLD_SIZE=16 WORLD_SIZE=2 RANK=1"),
        ];
        for (joined, environment) in cases {
            assert_eq!(blamed(joined, environment), None, "{environment}");
        }
    }
}
