//! Whether vector width matters to a bare AdamW kernel, on a card that is busy and on one that was idle.

use std::time::{Duration, Instant};

use anyhow::Result;
use cubecl::prelude::*;
use cubestep::{Buffer, Device};

use crate::input::{self, flat_shape};
use crate::timing::{Row, Table};

const UNITS: usize = 256;
/// As many as one axis of a WebGPU grid has.
const CUBES: u32 = 65_535;

/// Updates one vector a unit, and again for as long as the grid has not covered `vectors`.
#[cube(launch)]
fn bare<N: Size>(
    w: &mut [Vector<f32, N>],
    m: &mut [Vector<f32, N>],
    v: &mut [Vector<f32, N>],
    g: &[Vector<f32, N>],
    vectors: usize,
) {
    for i in range_stepped(ABSOLUTE_POS, vectors, CUBE_COUNT * UNITS) {
        let old = w[i];
        let grad = g[i];
        let first = Vector::new(0.9) * m[i] + Vector::new(0.1) * grad;
        let second = Vector::new(0.999) * v[i] + Vector::new(0.001) * grad * grad;
        w[i] = Vector::new(0.99999) * old
            - Vector::new(1e-3) * first / (second.sqrt() + Vector::new(1e-8));
        m[i] = first;
        v[i] = second;
    }
}

pub fn measure(device: &Device, table: &mut Table) -> Result<()> {
    let (len, buffers) = flat_shape(device);
    let len = (len / buffers).min(1 << 27);
    let random = |seed| input::upload(device, seed, 0..len);
    let zeros = || Buffer::zeros(device, len);
    let arrays = [random(0)?, zeros()?, zeros()?, random(1)?];
    let units = (UNITS as u32).min(device.client().properties().hardware.max_units_per_cube);
    anyhow::ensure!(units as usize == UNITS, "this workload is for GPUs");
    for lanes in [1, 4] {
        let step = || {
            // SAFETY: each array is a whole allocation of `len` elements.
            let arg = |array: &Buffer| unsafe {
                BufferArg::from_raw_parts(array.handle().0.clone(), len)
            };
            let ([w, m, v, g], grid) = (arrays.each_ref().map(arg), CubeCount::Static(CUBES, 1, 1));
            bare::launch(
                device.client(),
                grid,
                CubeDim::new_1d(units),
                lanes,
                w,
                m,
                v,
                g,
                len / lanes,
            );
            anyhow::Ok(())
        };
        let busy = Row::time(device, ("widths", &format!("{lanes} wide")), 28 * len, step, || {
            arrays[0].sync()
        })?;
        table.push(busy.clone());

        std::thread::sleep(Duration::from_secs(2));
        let start = Instant::now();
        (0..20).try_for_each(|_| step())?;
        arrays[0].sync()?;
        let micros = start.elapsed().as_secs_f64() * 1e6 / 20.0;
        table.push(Row { op: format!("{lanes} wide, after 2 s idle"), micros, ..busy });
    }
    Ok(())
}
