//! Puts other numbers in the place of a tensor's weights.

use cubestep_kernels::ops::average::{RunLaunch, replace_weights};
use cubestep_kernels::tile::walk::TILE;

use crate::plan::limits::{Work, address_for};
use crate::runtime::Buffer;
use crate::runtime::launch::{Binding, Launch};

/// What takes the place of the weights.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Replacement {
    /// An average in f32. It is rounded, and a weight whose average has not started stays.
    Average,
    /// Numbers of the weights' own type, bit for bit.
    Copy,
}

/// The launch that replaces `weights` by `source`.
///
/// # Safety
///
/// The two have one length, lie in different allocations, and have the types that `replacement` names.
pub(crate) unsafe fn replace<'a>(
    weights: &'a Buffer,
    source: &'a Buffer,
    replacement: Replacement,
) -> Launch<'a> {
    let (limits, len) = (weights.device().limits(), weights.len());
    let (tiles, address) = (len / TILE + 1, address_for(Buffer::reach([weights, source])));
    let shape = limits.shape(limits.vectors(false), Work::Stream, tiles, len, address);
    let bindings = [Binding::updates([weights]), Binding::reads([source])];
    // SAFETY: the kernel changes only the bits of `weights`, and reads as many elements of `source`.
    unsafe {
        Launch::new(
            shape,
            bindings,
            (weights.dtype().format(), replacement),
            move |call, [to, from], (format, replacement)| {
                let tiles = call.jobs(tiles);
                replace_weights::launch_unchecked(
                    call.client,
                    call.cubes,
                    call.units,
                    call.address,
                    to.slice(),
                    from.slice(),
                    RunLaunch::new(weights.offset(), len),
                    source.offset(),
                    tiles,
                    format,
                    replacement == Replacement::Average,
                    call.team,
                );
            },
        )
    }
}
