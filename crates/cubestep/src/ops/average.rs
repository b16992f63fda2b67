//! The launches that put other numbers in the place of a tensor's weights.

use std::ops::Range;

use cubestep_kernels::ops::average as kernels;
use cubestep_kernels::ops::average::{BoundMasterLaunch, RunLaunch};
use cubestep_kernels::tile::master::Master;
use cubestep_kernels::tile::walk::TILE;

use crate::dtype::DType;
use crate::error::Checked;
use crate::plan::limits::{LaunchShape, Work, address_for};
use crate::plan::span::pieces;
use crate::runtime::launch::{self, Argument, Binding, Launch, call_kernel};
use crate::runtime::{Buffer, Device};
use crate::tensor::state::Storage;

/// The elements of an average on the host that visit the device at a time.
const PIECE: usize = 256 * TILE;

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
    /// The master of the weights, if they have one, and its kind.
    pub master: Option<Buffer>,
    pub master_kind: Master,
    /// The type of the weights.
    pub dtype: DType,
}

impl HeldAverage {
    fn bound_master(&self, words: Argument) -> BoundMasterLaunch {
        let origin = self.master.as_ref().map_or(0, Buffer::offset);
        BoundMasterLaunch::new(words.words(), origin, self.master_kind, self.dtype.format())
    }

    /// The ranges that one launch each can take.
    fn pieces(&self) -> impl Iterator<Item = Range<usize>> {
        let len = self.numbers.len();
        pieces(len, if self.numbers.is_on_host() { PIECE } else { len.max(1) })
    }

    /// `range` of the average, whose `numbers` are on the device, with its master there too.
    fn piece(&self, range: &Range<usize>, numbers: Buffer) -> Checked<Self> {
        let storage = Storage::of_master(self.master_kind).unwrap_or(Storage::F32);
        let held = storage.buffer_len(range.start)..storage.buffer_len(range.end);
        let master =
            self.master.as_ref().map(|master| master.view(held).on_device()).transpose()?;
        Ok(Self { numbers, clock: self.clock.clone(), master, ..*self })
    }
}

/// A buffer that is to get the nearest numbers to an average. With no `weights`, `out` holds the weights.
pub(crate) struct AverageTarget<'a> {
    pub out: &'a Buffer,
    pub average: &'a HeldAverage,
    pub weights: Option<&'a Buffer>,
}

/// Writes each target. It waits for the device only if an average is on the host.
///
/// # Safety
///
/// In each target, `out`, `weights` and the average have one length, and `out` overlaps no other argument.
pub(crate) unsafe fn write_averages<'a>(
    device: &Device,
    targets: impl IntoIterator<Item = AverageTarget<'a>>,
) -> Checked {
    let (on_host, on_device): (Vec<_>, Vec<_>) =
        targets.into_iter().partition(|target| target.average.numbers.is_on_host());
    // SAFETY: the caller makes the same promise.
    let launches =
        on_device.iter().map(|own| unsafe { write_average(own.out, own.average, own.weights) });
    launch::run(device, &launches.collect::<Vec<_>>())?;
    for AverageTarget { out, average, weights } in on_host {
        for range in average.pieces() {
            let piece = average.piece(&range, average.numbers.view(range.clone()).on_device()?)?;
            let weights = weights.map(|weights| weights.view(range.clone()));
            let out = out.view(range);
            // SAFETY: these are the same elements of each argument.
            launch::run(device, &[unsafe { write_average(&out, &piece, weights.as_ref()) }])?;
        }
    }
    Ok(())
}

/// Moves `average` by all that it owes. It leaves the clock as it is.
///
/// # Safety
///
/// `weights` and the average have one length, and lie in different allocations.
pub(crate) unsafe fn pay_debt(average: &HeldAverage, weights: &Buffer) -> Checked {
    average.pieces().try_for_each(|range| {
        average.numbers.view(range.clone()).change_on_device(|numbers| {
            let piece = average.piece(&range, numbers.clone())?;
            let weights = weights.view(range);
            // SAFETY: these are the same elements of both arguments.
            launch::run(weights.device(), &[unsafe { payment(&piece, &weights) }])
        })
    })
}

/// The launch that writes the nearest numbers to `average` into `out`. With no `weights`, `out`
/// holds the weights.
///
/// # Safety
///
/// `out`, `weights` and the average have one length, and `out` overlaps no other argument.
unsafe fn write_average<'a>(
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
    let formats = (
        out.dtype().format(),
        weights.unwrap_or(out).dtype().format(),
        average.dtype.format(),
        average.master_kind,
    );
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
                    average.bound_master(master),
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

/// The launch of [`pay_debt`], for an average on the device.
///
/// # Safety
///
/// `weights` and the average have one length, and lie in different allocations.
unsafe fn payment<'a>(average: &'a HeldAverage, weights: &'a Buffer) -> Launch<'a> {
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
        Launch::new(
            shape,
            bindings,
            (format, average.master_kind),
            move |call, [to, from, master, clock], (format, _)| {
                call_kernel!(
                    call,
                    kernels::pay_debt::launch_unchecked,
                    to.slice(),
                    from.slice(),
                    average.bound_master(master),
                    clock.slice(),
                    RunLaunch::new(numbers.offset(), numbers.len()),
                    weights.offset(),
                    average.clock.offset(),
                    call.jobs(tiles),
                    format,
                    call.team,
                );
            },
        )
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
