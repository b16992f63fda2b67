//! Writes some numbers of an 8-bit array. The blocks that they share with other numbers are coded again on the device.

use cubestep_kernels::number::blocks::Code;
use cubestep_kernels::ops::patch::{PlaceLaunch, patch, patch_beside};
use cubestep_kernels::tile::walk::TILE;

use crate::error::Checked;
use crate::plan::limits::{Work, address_for};
use crate::runtime::launch::{self, Binding, Launch, call_kernel};
use crate::runtime::{Buffer, Placement};

/// Replaces numbers from `start` on. `words` holds `len` numbers in `code`, among which the new ones must lie.
pub(crate) fn patch_blocks(
    words: &Buffer,
    len: usize,
    code: Code,
    start: usize,
    numbers: &[f32],
) -> Checked {
    let device = words.device();
    let tiles = len.div_ceil(TILE);
    let limits = device.limits();
    let values = Buffer::upload(device, numbers, Placement::Caller)?;
    let address = address_for(words.end().max(len));
    let shape = limits.shape(limits.vectors(true), Work::UpdateOne, tiles, len, address);
    let bindings = [Binding::updates([words]), Binding::reads([&values])];
    // SAFETY: the kernel touches the words of `len` numbers, and reads `numbers.len()` values.
    let launch = unsafe {
        Launch::new(shape, bindings, code, |call, [array, values], code| {
            call_kernel!(
                call,
                patch::launch_unchecked,
                array.slice(),
                values.slice(),
                PlaceLaunch::new(words.offset(), len, start, start + numbers.len()),
                call.jobs(tiles),
                code,
                call.team,
            );
        })
    };
    launch::run(device, &[launch])
}

/// [`patch_blocks`] for first moments. `squares` holds the `len` second moments beside them. With
/// `has_other_squares`, the rule has more second moments, so the first moments can show a spike too.
pub(crate) fn patch_first_moments(
    words: &Buffer,
    squares: &Buffer,
    len: usize,
    start: usize,
    numbers: &[f32],
    has_other_squares: bool,
) -> Checked {
    let device = words.device();
    let limits = device.limits();
    let tiles = len.div_ceil(TILE);
    let values = Buffer::upload(device, numbers, Placement::Caller)?;
    let address = address_for(words.end().max(squares.end()).max(len));
    let shape = limits.shape(limits.vectors(true), Work::UpdateOne, tiles, len, address);
    let bindings =
        [Binding::updates([words]), Binding::reads([squares]), Binding::reads([&values])];
    // SAFETY: the kernel touches the words of `len` numbers in both arrays, and reads
    // `numbers.len()` values.
    let launch = unsafe {
        Launch::new(shape, bindings, (), |call, [array, beside, values], ()| {
            call_kernel!(
                call,
                patch_beside::launch_unchecked,
                array.slice(),
                beside.slice(),
                values.slice(),
                PlaceLaunch::new(words.offset(), len, start, start + numbers.len()),
                squares.offset(),
                u32::from(has_other_squares),
                call.jobs(tiles),
                call.team,
            );
        })
    };
    launch::run(device, &[launch])
}
