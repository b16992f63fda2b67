//! Division and its backward pass.

use cubestep_kernels::divide::divide as kernel;

use crate::Buffer;
use crate::check::{self, Named};
use crate::error::{Checked, Result, named};
use crate::launch::{self, Launch};
use crate::limits::Work;
use crate::plan::Span;

/// Writes `y = a / b`.
///
/// `a` and `b` may be the same buffer. Division by zero follows IEEE 754 where the backend does.
pub fn divide(a: &Buffer, b: &Buffer, y: &Buffer) -> Result<()> {
    named("divide", || divide_into(&[("y", y)], &[("a", a), ("b", b)]))
}

/// Writes the gradients of `y = a / b`, in one launch: `da = dy / b` and `db = -da * y`.
pub fn divide_backward(
    a: &Buffer,
    b: &Buffer,
    dy: &Buffer,
    da: &Buffer,
    db: &Buffer,
) -> Result<()> {
    named("divide_backward", || {
        divide_into(&[("da", da), ("db", db)], &[("a", a), ("b", b), ("dy", dy)])
    })
}

/// The forward pass for one output and two inputs, or the backward pass for two and three.
pub(crate) fn divide_into(outputs: &[Named], inputs: &[Named]) -> Checked {
    check::alike(inputs.iter().chain(outputs).copied())?;
    check::disjoint(outputs, inputs)?;
    let (device, len) = (inputs[0].1.device(), inputs[0].1.len());
    if len == 0 {
        return Ok(());
    }

    let limits = device.limits();
    let buffers = || outputs.iter().chain(inputs).map(|&(_, buffer)| buffer);
    let span = Span::new(len, buffers().map(Buffer::offset), limits);
    let team = limits.team(Work::Stream);
    let grid = limits.grid(team, span.tiles(), len, span.address());

    // SAFETY: every buffer has the span's length, and no output overlaps another argument.
    let launch = unsafe {
        Launch::new(grid, buffers().map(Some), (), |mut call| {
            let tiles = call.jobs(span.tiles());
            kernel::launch_unchecked(
                call.client,
                call.cubes,
                call.units,
                call.address,
                limits.lanes,
                call.args.slots(outputs.len()),
                call.args.slots(inputs.len()),
                buffers().map(|buffer| span.origin(buffer.offset())).collect(),
                span.arg(),
                tiles,
                team,
            );
        })
    };
    launch::run(device, &[launch])
}
