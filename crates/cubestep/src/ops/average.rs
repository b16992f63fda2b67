//! The launches that put other numbers in the place of a tensor's weights.

use cubestep_kernels::ops::average as kernels;
use cubestep_kernels::ops::average::{MasterLaunch, RunLaunch};
use cubestep_kernels::tile::walk::TILE;

use crate::dtype::DType;
use crate::plan::limits::{LaunchShape, Work, address_for};
use crate::runtime::Buffer;
use crate::runtime::launch::{Binding, Launch, call_kernel};

/// The number of tiles in a pass over `run`, and the shape of that pass, which reads `others` too.
fn pass_over<'a>(
    run: &'a Buffer,
    others: impl IntoIterator<Item = &'a Buffer>,
) -> (usize, LaunchShape) {
    let limits = run.device().limits();
    let tiles = run.len() / TILE + 1;
    let address = address_for(Buffer::reach(others.into_iter().chain([run])));
    (tiles, limits.shape(limits.vectors(false), Work::Stream, tiles, run.len(), address))
}

/// The average of one part.
pub(crate) struct HeldAverage {
    pub numbers: Buffer,
    /// The words of the average's clock.
    pub clock: Buffer,
    /// The master copy of the weights, if they have one.
    pub master: Option<Buffer>,
    /// The type of the weights.
    pub dtype: DType,
}

impl HeldAverage {
    fn master_origin(&self) -> usize {
        self.master.as_ref().map_or(0, Buffer::offset)
    }
}

/// The launch that writes the nearest numbers to `average` into `out`. With no `weights`, `out`
/// holds the weights.
///
/// # Safety
///
/// `out`, `weights` and the average have one length, and `out` overlaps no other argument.
pub(crate) unsafe fn write_average<'a>(
    out: &'a Buffer,
    average: &'a HeldAverage,
    weights: Option<&'a Buffer>,
) -> Launch<'a> {
    let others = weights.into_iter().chain(&average.master).chain([&average.numbers]);
    let (tiles, shape) = pass_over(out, others);
    let bindings = [
        Binding::updates([out]),
        Binding::reads([&average.numbers]),
        Binding::reads(weights),
        Binding::reads(&average.master),
        Binding::reads([&average.clock]),
    ];
    let formats =
        (out.dtype().format(), weights.unwrap_or(out).dtype().format(), average.dtype.format());
    // SAFETY: the kernel changes only the bits of `out`, and reads as many elements of the others.
    unsafe {
        Launch::new(
            shape,
            bindings,
            formats,
            move |call, [to, from, held, master, clock], formats| {
                let tiles = call.jobs(tiles);
                call_kernel!(
                    call,
                    kernels::write_average::launch_unchecked,
                    to.slice(),
                    from.slice(),
                    held.words(),
                    MasterLaunch::new(master.words(), average.master_origin(), formats.2),
                    clock.slice(),
                    RunLaunch::new(out.offset(), out.len()),
                    average.numbers.offset(),
                    weights.map_or(0, Buffer::offset),
                    average.clock.offset(),
                    tiles,
                    formats.0,
                    formats.1,
                    call.team,
                );
            },
        )
    }
}

/// The launch that moves `average` by all that it owes. It leaves the clock as it is.
///
/// # Safety
///
/// `weights` and the average have one length, and lie in different allocations.
pub(crate) unsafe fn pay_debt<'a>(average: &'a HeldAverage, weights: &'a Buffer) -> Launch<'a> {
    let numbers = &average.numbers;
    let (tiles, shape) = pass_over(numbers, average.master.iter().chain([weights]));
    let bindings = [
        Binding::updates([numbers]),
        Binding::reads([weights]),
        Binding::reads(&average.master),
        Binding::reads([&average.clock]),
    ];
    let format = weights.dtype().format();
    // SAFETY: the kernel changes only the average, and reads as many elements of `weights`.
    unsafe {
        Launch::new(shape, bindings, format, move |call, [to, from, master, clock], format| {
            call_kernel!(
                call,
                kernels::pay_debt::launch_unchecked,
                to.slice(),
                from.slice(),
                MasterLaunch::new(master.words(), average.master_origin(), format),
                clock.slice(),
                RunLaunch::new(numbers.offset(), numbers.len()),
                weights.offset(),
                average.clock.offset(),
                call.jobs(tiles),
                format,
                call.team,
            );
        })
    }
}

/// The launch that copies `source` to `weights`, bit for bit, unless the word `mark` is set.
///
/// # Safety
///
/// `weights` and `source` have one length and one type, and lie in different allocations.
pub(crate) unsafe fn copy_weights<'a>(
    weights: &'a Buffer,
    source: &'a Buffer,
    mark: Option<&'a Buffer>,
) -> Launch<'a> {
    let (tiles, shape) = pass_over(weights, [source]);
    let bindings = [Binding::updates([weights]), Binding::reads([source]), Binding::reads(mark)];
    let format = weights.dtype().format();
    // SAFETY: the kernel changes only the bits of `weights`, and reads as many elements of `source`.
    unsafe {
        Launch::new(shape, bindings, format, move |call, [to, from, marks], format| {
            let tiles = call.jobs(tiles);
            call_kernel!(
                call,
                kernels::copy_weights::launch_unchecked,
                to.slice(),
                from.slice(),
                marks.words(),
                RunLaunch::new(weights.offset(), weights.len()),
                source.offset(),
                mark.map_or(0, Buffer::offset),
                tiles,
                format,
                call.team,
            );
        })
    }
}

/// The launch that sets the word `mark` if `weights` differ from `expected` in any bit.
///
/// # Safety
///
/// `weights` and `expected` have one length and one type, and `mark` has an allocation apart.
pub(crate) unsafe fn mark_change<'a>(
    mark: &'a Buffer,
    weights: &'a Buffer,
    expected: &'a Buffer,
) -> Launch<'a> {
    let (tiles, shape) = pass_over(weights, [expected]);
    let bindings =
        [Binding::updates([mark]), Binding::reads([weights]), Binding::reads([expected])];
    let format = weights.dtype().format();
    // SAFETY: the kernel writes only `mark`, and reads as many elements of `expected` as of `weights`.
    unsafe {
        Launch::new(shape, bindings, format, move |call, [marks, found, wanted], format| {
            let tiles = call.jobs(tiles);
            call_kernel!(
                call,
                kernels::mark_change::launch_unchecked,
                marks.slice(),
                found.slice(),
                wanted.slice(),
                RunLaunch::new(weights.offset(), weights.len()),
                expected.offset(),
                mark.offset(),
                tiles,
                format,
                call.team,
            );
        })
    }
}
