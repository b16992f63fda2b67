//! Plans Muon's iteration: which matrices share the work memory, and which kernel multiplies them.
//!
//! A *round* is some tensors with the same [matrices](Matrices), which are iterated together. Rounds
//! take turns in the *work memory*: two buffers for the matrices themselves, four for the squares of
//! their shorter side, and a *stage* for tensors that must be cut up or padded first.

mod engine;
mod layout;
mod room;

use cubestep_kernels::matrix::program::Program;

pub(crate) use engine::IterationKernel;
pub(crate) use layout::{BlockRun, Matrices, MatrixKind};
pub(crate) use room::{MatricesId, Turn, WorkPlan, WorkRoom};

/// What a group's iteration is made of. Its coefficients are on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Iteration {
    pub steps: usize,
    /// Whether each step has a triple of coefficients of its own.
    pub has_schedule: bool,
    pub outputs_last: bool,
    /// Whether the program lets the iteration run in f16, and whether its triples forbid that.
    pub matrix_instructions: bool,
    pub diverges_in_f16: bool,
    pub normuon: bool,
}

impl Iteration {
    pub fn program(&self, kind: MatrixKind) -> Program {
        Program {
            steps: self.steps,
            has_schedule: self.has_schedule,
            is_oblong: kind.long_side() - kind.short_side() > kind.short_side() / 4,
            is_tall: kind.rows > kind.columns,
        }
    }
}
