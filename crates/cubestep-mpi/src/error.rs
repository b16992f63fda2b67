//! What a collective call returns when it fails, which it does on every rank or on none.

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// cubestep refused this rank's arguments, or its device or a file failed.
    #[error(transparent)]
    Local(#[from] cubestep::Error),
    /// This rank's arguments do not fit.
    #[error(transparent)]
    Argument(#[from] cubestep::ErrorKind),
    /// Another rank failed.
    #[error("rank {rank} failed: {message}")]
    Peer {
        /// The lowest rank that failed.
        rank: usize,
        /// That rank's error.
        message: String,
    },
    /// The ranks differ in their tensors, their settings, or the call that they make.
    #[error("rank {rank} disagrees with rank 0: {difference}")]
    Disagreement {
        /// The lowest rank that differs from rank 0.
        rank: usize,
        /// The first thing that differs, as each of the two ranks has it.
        difference: String,
    },
    /// Some rank did not take part within this [timeout](crate::Config::timeout). Each later collective call returns
    /// this error too, and the weights mean nothing any more. Dropping MPI's `Universe` now aborts the job.
    #[error("some rank did not answer within {0:?}; start the job again from its last checkpoint")]
    Timeout(std::time::Duration),
    /// The launcher has started more processes than MPI has joined, so each of them would train a
    /// model of its own.
    #[error(
        "the launcher has started {started} processes, as {variable} says, but MPI's world has \
         {joined}, so they would train separate models; start the program with the `mpirun` of \
         the MPI library that it was built with, or with `srun` and the `--mpi` option for that \
         library. If the runs are meant to be separate, unset {variable}"
    )]
    World {
        /// The launcher's environment variable.
        variable: &'static str,
        /// The value of that variable.
        started: usize,
        /// The size of MPI's world.
        joined: usize,
    },
    /// No rank has a gradient for any tensor, so the step would train nothing.
    #[error(
        "no rank has a gradient for any tensor, so the step would train nothing; check that the \
         loss depends on the weights, and give the gradients to `step` or `hand_over`"
    )]
    NoGradients,
    /// NCCL is missing, or has failed.
    #[error("NCCL: {0}")]
    Nccl(String),
}

pub(crate) type Result<T = (), E = Error> = std::result::Result<T, E>;
