//! The fastest copy that the device can do, found by trying several. A slow one would flatter every share.

use anyhow::Result;
use cubecl::prelude::*;
use cubestep::{Buffer, Device};
use cubestep_tests::compare::same_bits;

use crate::input::{self, cpu_threads, ends, flat_shape};
use crate::timing::Row;

/// Each unit moves `each` vectors, `stride` apart, and its neighbour starts `spacing` vectors later.
#[cube(launch_unchecked)]
fn copy<N: Size>(
    to: &mut [Vector<f32, N>],
    from: &[Vector<f32, N>],
    spacing: usize,
    #[comptime] each: usize,
    #[comptime] stride: usize,
) {
    let first = CUBE_POS * CUBE_DIM as usize * each + UNIT_POS as usize * spacing;
    if comptime!(each <= 4) {
        let mut values = Sequence::<Vector<f32, N>>::new();
        #[unroll]
        for i in 0..each {
            values.push(from[first + i * stride]);
        }
        #[unroll]
        for i in 0..each {
            to[first + i * stride] = values[i];
        }
    } else {
        for i in 0..each {
            to[first + i * stride] = from[first + i * stride];
        }
    }
}

#[derive(Clone, Copy)]
struct Shape {
    lanes: usize,
    units: usize,
    each: usize,
    /// Whether a unit's vectors are neighbours, as a thread of the host wants them.
    runs: bool,
}

fn shapes(device: &Device, len: usize) -> Vec<Shape> {
    if let Some(threads) = cpu_threads(device) {
        let units = 1 << threads.ilog2();
        return vec![Shape { lanes: 16, units, each: len / 16 / units, runs: true }];
    }
    let most = device.client().properties().hardware.max_units_per_cube as usize;
    let tried = [
        (1, 256, 1),
        (1, 256, 4),
        (2, 256, 2),
        (4, 128, 1),
        (4, 256, 1),
        (4, 512, 1),
        (4, 256, 2),
        (4, 256, 4),
    ];
    let shapes =
        tried.into_iter().map(|(lanes, units, each)| Shape { lanes, units, each, runs: false });
    shapes.filter(|shape| shape.units <= most).collect()
}

fn launch(shape: Shape, from: &Buffer, to: &Buffer) {
    let Shape { lanes, units, each, runs } = shape;
    let cubes = (from.len() / (lanes * units * each)) as u32;
    let (spacing, stride) = if runs { (each, 1) } else { (1, units) };
    let across = cubes.min(1 << 15);
    // SAFETY: both are whole allocations of one length, a power of two that the grid covers exactly.
    unsafe {
        let arg =
            |buffer: &Buffer| BufferArg::from_raw_parts(buffer.handle().0.clone(), buffer.len());
        let grid = CubeCount::Static(across, cubes / across, 1);
        let units = CubeDim::new_1d(units as u32);
        copy::launch_unchecked(
            from.device().client(),
            grid,
            units,
            lanes,
            arg(to),
            arg(from),
            spacing,
            each,
            stride,
        );
    }
}

pub fn measure(device: &Device) -> Result<Vec<Row>> {
    let (len, buffers) = flat_shape(device);
    let piece = len / buffers;
    let pairs = (0..buffers)
        .map(|seed| Ok((input::upload(device, seed, 0..piece)?, Buffer::zeros(device, piece)?)));
    let pairs = pairs.collect::<Result<Vec<_>>>()?;
    let (from, to) = &pairs[buffers - 1];

    let mut rows = Vec::new();
    for shape in shapes(device, piece) {
        to.fill(0.0f32)?;
        let op = format!("{} wide, {} units, x{}", shape.lanes, shape.units, shape.each);
        let step = || {
            pairs.iter().for_each(|(from, to)| launch(shape, from, to));
            anyhow::Ok(())
        };
        rows.push(Row::time(device, ("copies", &op), 8 * len, step, || to.sync())?);
        for range in ends(piece) {
            same_bits("the copy", &to.slice(range.clone())?.read()?, &from.slice(range)?.read()?)?;
        }
    }
    if let Some(threads) = cpu_threads(device) {
        rows.push(memcpy(device, len, threads)?);
    }
    Ok(rows)
}

/// The C library's copy, which can write without first reading each cache line.
fn memcpy(device: &Device, len: usize, threads: usize) -> Result<Row> {
    let from = input::values(0, 0..len);
    let mut to = input::values(1, 0..len);
    let share = len.div_ceil(threads);
    let step = || {
        std::thread::scope(|scope| {
            for (to, from) in to.chunks_mut(share).zip(from.chunks(share)) {
                scope.spawn(|| std::hint::black_box(to).copy_from_slice(from));
            }
        });
        anyhow::Ok(())
    };
    Row::time(device, ("copies", "memcpy on each thread"), 8 * len, step, || anyhow::Ok(()))
}
