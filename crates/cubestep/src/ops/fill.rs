//! Sets every element of a buffer.

use cubestep_kernels::fill::fill as kernel;

use crate::error::Checked;
use crate::launch::{self, Launch};
use crate::limits::Work;
use crate::plan::Span;
use crate::{Buffer, Element};

/// `out` must hold `T`.
pub(crate) fn fill<T: Element>(out: &Buffer, value: T) -> Checked {
    if out.is_empty() {
        return Ok(());
    }
    let limits = out.device().limits();
    let span = Span::new(out.len(), [out.offset()], limits);
    let team = limits.team(Work::Stream);
    let grid = limits.grid(team, span.tiles(), out.len(), span.address());
    // SAFETY: the kernel writes only the span, which is `out`.
    let launch = unsafe {
        Launch::new(grid, [Some(out)], (), |mut call| {
            let tiles = call.jobs(span.tiles());
            kernel::launch_unchecked::<T>(
                call.client,
                call.cubes,
                call.units,
                call.address,
                limits.lanes,
                call.args.slots(1),
                span.place(out),
                span.arg(),
                value,
                tiles,
                team,
            );
        })
    };
    launch::run(out.device(), &[launch])
}
