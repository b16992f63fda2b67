//! The gated delta rule. For each batch, value head and time step, with S of shape [Dv, Dk]:
//!
//! ```text
//! S = g * S;   S += beta * (v - S k) k^T;   y = S q
//! ```
//!
//! The rows of S never meet, so each has a team of its own, which keeps it in registers through all
//! the time steps. A team is a plane where the device has planes, and else one unit.

use cubestep::cubecl::{self, prelude::*};
use cubestep::custom::{Input, Output};

/// The sizes that the kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fixed {
    pub key_dim: usize,
    /// The most elements of a row that one unit holds, which is at the narrowest plane.
    pub held: usize,
    /// Rows in a cube.
    pub teams: usize,
    /// The widths that a team can have. Both are 1 where there are no planes.
    pub narrowest: usize,
    pub widest: usize,
}

#[derive(CubeType, CubeLaunch)]
pub struct Sizes {
    /// Of all batches and heads together.
    pub rows: usize,
    pub steps: usize,
    pub key_heads: usize,
    pub value_heads: usize,
    pub value_dim: usize,
}

#[cube]
fn team_sum(own: f32, #[comptime] fixed: Fixed) -> f32 {
    if comptime!(fixed.widest > 1) { plane_sum(own) } else { own }
}

#[cube(launch)]
pub fn gated_delta(
    y: &mut Output<f32>,
    state: &mut Output<f32>,
    q: &Input<f32>,
    k: &Input<f32>,
    v: &Input<f32>,
    g: &Input<f32>,
    beta: &Input<f32>,
    sizes: &Sizes,
    #[comptime] fixed: Fixed,
) {
    // Not `PLANE_POS` and its kin: CubeCL declares those in a way that Vulkan's validator refuses.
    let width = if comptime!(fixed.narrowest == fixed.widest) {
        fixed.widest.runtime()
    } else {
        plane_sum(1u32) as usize
    };
    let team = UNIT_POS as usize / width;
    let lane = UNIT_POS as usize % width;
    let row = CUBE_POS * fixed.teams + team;
    // With planes narrower than the widest, a cube has more of them than it needs.
    if team < fixed.teams && row < sizes.rows {
        let head = row / sizes.value_dim % sizes.value_heads;
        let batch = row / sizes.value_dim / sizes.value_heads;
        let key_head = head / (sizes.value_heads / sizes.key_heads);

        let mut s = Array::<f32>::new(fixed.held);
        let mut key = Array::<f32>::new(fixed.held);
        #[unroll]
        for i in 0..fixed.held {
            s[i] = element(
                state.read(row * fixed.key_dim + lane + i * width),
                lane + i * width,
                fixed,
            );
        }
        for step in batch * sizes.steps..(batch + 1) * sizes.steps {
            let gate = step * sizes.value_heads + head;
            let keys = (step * sizes.key_heads + key_head) * fixed.key_dim + lane;
            let value = gate * sizes.value_dim + row % sizes.value_dim;

            let decay = g.read(gate);
            let mut recalled = 0.0f32;
            #[unroll]
            for i in 0..fixed.held {
                key[i] = element(k.read(keys + i * width), lane + i * width, fixed);
                s[i] *= decay;
                recalled += s[i] * key[i];
            }
            let delta = beta.read(gate) * (v.read(value) - team_sum(recalled, fixed));
            let mut out = 0.0f32;
            #[unroll]
            for i in 0..fixed.held {
                s[i] += delta * key[i];
                out += s[i] * element(q.read(keys + i * width), lane + i * width, fixed);
            }
            let out = team_sum(out, fixed);
            if lane == 0 {
                y.write(value, out);
            }
        }
        #[unroll]
        for i in 0..fixed.held {
            if lane + i * width < fixed.key_dim {
                state.write(row * fixed.key_dim + lane + i * width, s[i]);
            }
        }
    }
}

/// `value` if `column` is one of the row's, else 0.
#[cube]
fn element(value: f32, column: usize, #[comptime] fixed: Fixed) -> f32 {
    select(column < fixed.key_dim, value, 0.0f32)
}
