//! Sets every element of a buffer.

use cubecl::prelude::{BufferArg, CubeCount, CubeDim};
use cubestep_kernels::fill::{fill as kernel, touch};

use crate::error::Checked;
use crate::launch::{self, Launch};
use crate::limits::Work;
use crate::plan::Span;
use crate::{Buffer, Element};

/// Sets each element of `out` to the bits of `value`, which has as many or is 0.
pub(crate) fn fill<T: Element>(out: &Buffer, value: T) -> Checked {
    if out.is_empty() {
        return Ok(());
    }
    let (format, bytes) = (out.dtype().format(), bytemuck::bytes_of(&value));
    let mut word = [0; 4];
    word[4 - bytes.len()..].copy_from_slice(bytes);
    let limits = &out.device().limits().of_launch(out.dtype().size() < 4);
    let span = Span::new(out.len(), [out.offset()], limits);
    let team = limits.team(Work::Stream);
    let grid = limits.grid(team, span.tiles(), out.len(), span.address());
    // SAFETY: the kernel writes only the span, which is `out`.
    let launch = unsafe {
        Launch::with_atomics(grid, out.is_ragged().into(), [Some(out)], format, |mut call| {
            let tiles = call.jobs(span.tiles());
            kernel::launch_unchecked(
                call.client,
                call.cubes,
                call.units,
                call.address,
                limits.lanes,
                call.args.words(1),
                span.place(out),
                span.arg(),
                u32::from_le_bytes(word),
                tiles,
                format,
                team,
            );
        })
    };
    launch::run(out.device(), &[launch])
}

/// Makes `buffer`'s allocation readable again, after a launch that would have written it did not run.
///
/// CubeCL takes its mark of failure off whatever a later launch is declared to write.
pub(crate) fn clear_failure(buffer: &Buffer) {
    let (one, binding) = (CubeCount::Static(1, 1, 1), buffer.allocation().binding().clone());
    // SAFETY: with a count of 0 the kernel touches no memory.
    unsafe {
        let out = BufferArg::from_raw_parts_binding(binding, 0);
        touch::launch_unchecked(buffer.device().client(), one, CubeDim::new_1d(1), out, 0);
    }
}
