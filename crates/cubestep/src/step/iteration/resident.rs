//! The launch that iterates each small matrix of a stack in one cube.

use cubestep_kernels::matrix::resident::{self, Piece, iterate_in_cubes};

use super::stack::Stack;
use crate::runtime::launch::{Binding, Launch, call_kernel};
use crate::step::slab::SlabOperands;

pub(super) fn launch<'a>(step: &SlabOperands<'a>, stack: Stack<'a>, piece: Piece) -> Launch<'a> {
    let shape = stack.limits().cubes_of(resident::UNITS, stack.count(), step.batches.address);
    let bindings = [
        Binding::updates([&stack.work.buffers[0]]),
        Binding::reads([step.factors]),
        Binding::reads([step.table]),
    ];
    // SAFETY: the stack was planned to fit the work memory, and the table has a record for each of
    // its tensors, whose part has the program's triples among its factors.
    unsafe {
        Launch::new(
            shape,
            bindings,
            (stack.program, piece),
            move |call, [data, factors, table], (program, piece)| {
                let stack = stack.argument(&call);
                call_kernel!(
                    call,
                    iterate_in_cubes::launch_unchecked,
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
