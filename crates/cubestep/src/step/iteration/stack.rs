//! A stack of matrices in the work memory.

use cubestep_kernels::matrix::product::{OwnersLaunch, StackLaunch};
use cubestep_kernels::matrix::program::Program;

use crate::plan::limits::Limits;
use crate::plan::rounds::MatrixKind;
use crate::runtime::launch::Call;
use crate::step::slab::WorkMemory;

/// Some matrices of one kind, which begin in buffer 0 of the work memory.
#[derive(Clone, Copy)]
pub(super) struct Stack<'a> {
    pub kind: MatrixKind,
    pub program: Program,
    pub work: &'a WorkMemory,
    /// The tensors that the matrices belong to: the first one's record in the table, and their number.
    pub first_record: usize,
    pub tensors: usize,
    pub matrices_each: usize,
    pub factors_each: usize,
}

impl<'a> Stack<'a> {
    pub fn count(&self) -> usize {
        self.tensors * self.matrices_each
    }

    pub fn limits(&self) -> &'a Limits {
        self.work.stage.device().limits()
    }

    pub fn owners(&self) -> OwnersLaunch {
        OwnersLaunch::new(self.first_record, self.matrices_each, self.factors_each)
    }

    pub fn argument(&self, call: &Call) -> StackLaunch {
        let kind = self.kind;
        StackLaunch::new(
            kind.short_side(),
            kind.long_side(),
            call.jobs(self.count()),
            self.owners(),
        )
    }
}
