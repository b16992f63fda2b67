//! The gated delta rule of linear attention, launched with cubestep's checks.

mod kernel;
pub mod problem;

use anyhow::{Result, ensure};
use cubestep::Buffer;
use cubestep::cubecl::ir::features::Plane;
use cubestep::custom::Launch;

use kernel::{Fixed, SizesLaunch};

/// The sizes B, T, Hk, Hv, Dk and Dv.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Shape {
    pub batch: usize,
    pub steps: usize,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

/// `q` and `k` are `[B, T, Hk, Dk]`, `v` is `[B, T, Hv, Dv]`, and `g` and `beta` are `[B, T, Hv]`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Inputs<T> {
    pub q: T,
    pub k: T,
    pub v: T,
    pub g: T,
    pub beta: T,
}

/// The longest row that is kept in registers.
const MAX_KEY_DIM: usize = 512;

/// Writes `y`, which is `[B, T, Hv, Dv]`, and carries `state`, which is `[B, Hv, Dv, Dk]`, on in place.
pub fn gated_delta(
    shape: Shape,
    inputs: &Inputs<Buffer>,
    state: &Buffer,
    y: &Buffer,
) -> Result<()> {
    let Shape { batch, steps, key_heads, value_heads, key_dim, value_dim } = shape;
    ensure!(
        key_heads > 0 && value_heads.is_multiple_of(key_heads),
        "Hv is {value_heads}, which is no multiple of Hk, {key_heads}"
    );
    ensure!(
        (1..=MAX_KEY_DIM).contains(&key_dim),
        "Dk is {key_dim}, and must be from 1 to {MAX_KEY_DIM}"
    );
    let count =
        |sizes: &[usize]| sizes.iter().fold(1usize, |count, &size| count.saturating_mul(size));
    let rows = count(&[batch, value_heads, value_dim]);
    let gates = count(&[batch, steps, value_heads]);
    let keys = count(&[batch, steps, key_heads, key_dim]);
    let values = count(&[gates, value_dim]);

    let properties = y.device().client().properties();
    let hardware = &properties.hardware;
    let planes = properties.features.plane.contains(Plane::Ops);
    // A plane of one unit, as the CPU has, is no plane.
    let planes = planes && hardware.plane_size_min > 1;
    let (narrowest, widest) = if planes {
        (hardware.plane_size_min as usize, hardware.plane_size_max as usize)
    } else {
        (1, 1)
    };
    let teams = (hardware.max_units_per_cube.min(128) as usize / widest).max(1);
    let fixed = Fixed { key_dim, held: key_dim.div_ceil(narrowest), teams, narrowest, widest };

    let cubes = rows.div_ceil(teams).max(1);
    let grid = [cubes.min(1 << 15), cubes.div_ceil(1 << 15), 1];
    let mut launch = Launch::new(y.device(), "gated_delta", grid, [teams * widest, 1, 1])?;
    let y = launch.output("y", y, values)?;
    let state = launch.output("state", state, count(&[rows, key_dim]))?;
    let (q, k) = (launch.input("q", &inputs.q, keys)?, launch.input("k", &inputs.k, keys)?);
    let v = launch.input("v", &inputs.v, values)?;
    let g = launch.input("g", &inputs.g, gates)?;
    let beta = launch.input("beta", &inputs.beta, gates)?;
    let sizes = SizesLaunch::new(rows, steps, key_heads, value_heads, value_dim);
    Ok(launch.run(|client, cubes, units| {
        kernel::gated_delta::launch(client, cubes, units, y, state, q, k, v, g, beta, sizes, fixed);
    })?)
}
