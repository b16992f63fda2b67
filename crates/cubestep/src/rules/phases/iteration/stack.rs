//! A stack of matrices in the work memory, and the choice of the kernels that iterate it.

use cubestep_kernels::matrix::product::{OwnersLaunch, StackLaunch};
use cubestep_kernels::matrix::program::Program;
use cubestep_kernels::matrix::resident::{self, Piece, iterate_in_cubes};

use crate::plan::limits::Limits;
use crate::plan::rounds::{Engine, MatrixKind};
use crate::rules::phases::step::{SlabStep, WorkMemory};
use crate::runtime::launch::{Binding, Call, Launch};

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

    /// Appends the launches of the whole program, and returns the number of the buffer with the result.
    pub fn iterate(self, step: &SlabStep<'a>, launches: &mut Vec<Launch<'a>>) -> usize {
        if self.program.steps == 0 {
            return 0;
        }
        match self.kind.engine(self.limits()) {
            Engine::Resident(piece) => {
                launches.push(self.in_cubes(step, piece));
                return 0;
            }
            #[cfg(feature = "nvidia")]
            Engine::Hopper => launches.extend(super::hopper::launches(step, self)),
            Engine::EachProduct => {
                for instruction in self.program.instructions() {
                    launches.push(super::products::launch(step, self, instruction));
                }
            }
        }
        self.program.result()
    }

    fn in_cubes(self, step: &SlabStep<'a>, piece: Piece) -> Launch<'a> {
        let shape = self.limits().cubes_of(resident::UNITS, self.count(), step.batches.address);
        let bindings = [
            Binding::updates([&self.work.buffers[0]]),
            Binding::reads([step.factors]),
            Binding::reads([step.table]),
        ];
        // SAFETY: the stack was planned to fit the work memory, and the table has a record for each of
        // its tensors, whose part has the program's triples among its factors.
        unsafe {
            Launch::new(
                shape,
                bindings,
                (self.program, piece),
                move |call, [data, factors, table], (program, piece)| {
                    let stack = self.argument(&call);
                    iterate_in_cubes::launch_unchecked(
                        call.client,
                        call.cubes,
                        call.units,
                        call.address,
                        data.slice(),
                        factors.slice(),
                        table.slice(),
                        stack,
                        program,
                        piece,
                    );
                },
            )
        }
    }
}
