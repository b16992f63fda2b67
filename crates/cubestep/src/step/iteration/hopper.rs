//! The two launches that iterate a stack on Hopper.

use cubestep_kernels::matrix::nvidia::hopper::{
    PREPARING_UNITS, UNITS, iterate_on_hopper, prepare_signals, tiles_of_largest_product,
};

use super::stack::Stack;
use crate::runtime::launch::{Binding, Launch, call_kernel};
use crate::step::slab::SlabOperands;

pub(super) fn launches<'a>(step: &SlabOperands<'a>, stack: Stack<'a>) -> [Launch<'a>; 2] {
    let limits = stack.limits();
    let buffers = || Binding::updates(&stack.work.buffers);
    let signals = || Binding::updates([&stack.work.signals]);

    let shape = limits.cubes_of(PREPARING_UNITS, 1, step.batches.address);
    let is_tall = stack.program.is_tall;
    // SAFETY: the signals have room for as many matrices of this size as the squares hold.
    let prepare = unsafe {
        Launch::new(
            shape,
            [buffers(), signals()],
            is_tall,
            move |call, [buffers, signals], is_tall| {
                let stack = stack.argument(&call);
                call_kernel!(
                    call,
                    prepare_signals::launch_unchecked,
                    buffers.slots(),
                    signals.slice(),
                    stack,
                    is_tall,
                );
            },
        )
    };

    let jobs = stack.count() * tiles_of_largest_product(stack.kind.rows, stack.kind.columns);
    let shape = limits.cubes_of(UNITS, jobs.min(limits.processors), step.batches.address);
    let bindings =
        [buffers(), signals(), Binding::reads([step.factors]), Binding::reads([step.table])];
    // SAFETY: the stack was planned to fit the work memory, and the copy engine stays within the maps
    // that the launch before has made of it. The table has a record for each of the stack's tensors,
    // whose part has the program's triples among its factors.
    let iterate = unsafe {
        Launch::new(
            shape,
            bindings,
            stack.program,
            move |call, [buffers, signals, factors, table], program| {
                let stack = stack.argument(&call);
                call_kernel!(
                    call,
                    iterate_on_hopper::launch_unchecked,
                    buffers.slots(),
                    signals.slice(),
                    factors.slice(),
                    table.slice(),
                    stack,
                    program,
                );
            },
        )
    };
    [prepare, iterate]
}
