//! Division and its backward pass.

use cubestep_kernels::ops::divide::divide as kernel;

use crate::check;
use crate::error::{Checked, Result, named};
use crate::plan::limits::Work;
use crate::plan::span::Span;
use crate::runtime::launch::{self, Binding, Launch, call_kernel};
use crate::runtime::operand::{self, Named};
use crate::runtime::{Buffer, check_disjoint};

/// Writes `y = a / b`.
///
/// The three buffers must have the same type: f32, f16 or bf16. The quotient is formed in f32, and rounded to the
/// nearest. `a` and `b` may be the same buffer. Division by zero follows IEEE 754 where the backend does.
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

/// The forward pass for one output and two inputs, or the backward pass for two outputs and three inputs.
pub(crate) fn divide_into(outputs: &[Named], inputs: &[Named]) -> Checked {
    let dtype = inputs[0].1.dtype();
    check::float_type(inputs[0].0, dtype)?;
    operand::alike(inputs.iter().chain(outputs).copied(), dtype)?;
    check_disjoint(outputs, inputs)?;
    let device = inputs[0].1.device();
    let len = inputs[0].1.len();
    if len == 0 {
        return Ok(());
    }

    let ragged = outputs.iter().any(|(_, output)| output.is_ragged());
    let buffers = || outputs.iter().chain(inputs).map(|&(_, buffer)| buffer);
    let span =
        Span::new(len, buffers().map(Buffer::offset), device.limits().vectors(dtype.size() < 4));
    let shape = span.shape(device.limits(), Work::Stream, 0);
    let bindings = [
        Binding::writes(buffers().take(outputs.len())).atomic(ragged),
        Binding::reads(buffers().skip(outputs.len())),
    ];
    // SAFETY: every buffer has the span's length, and no output overlaps another argument.
    let launch = unsafe {
        Launch::new(shape, bindings, dtype.format(), |call, [outputs, inputs], format| {
            let tiles = call.jobs(span.tiles());
            call_kernel!(
                call,
                kernel::launch_unchecked,
                call.lanes,
                outputs.words(),
                inputs.words(),
                buffers().map(|buffer| span.origin(buffer.offset())).collect(),
                span.arg(),
                tiles,
                format,
                call.team,
            );
        })
    };
    launch::run(device, &[launch])
}
