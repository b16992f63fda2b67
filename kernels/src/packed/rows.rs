//! The kernels in which a unit takes a whole row: a row's one second moment, and the reset of moments.
//!
//! ```text
//! v = min(b2 * clean(v, huge) + (1 - b2) * mean(g * g over the row), huge)
//! ```
//!
//! That reads the gradient, 4 bytes an element, before the step reads it again.

use cubecl::prelude::*;

use crate::number::order::settled_one;
use crate::packed::adam::{Clamps, Column, Mask, Region, clean, saturating};
use crate::packed::strided::Strided;
use crate::rules::adam::k;
use crate::tile::walk::{Team, member, team_jobs};

/// The rows that a team takes at a time.
pub const ROWS_IN_JOB: usize = 256;

/// The first row of this unit, and the end of its team's rows.
#[cube]
fn unit_rows(rows: usize, #[comptime] team: Team) -> (usize, usize) {
    let (first, end) = team_jobs(rows.div_ceil(ROWS_IN_JOB), team);
    (first * ROWS_IN_JOB + member(team), min(end * ROWS_IN_JOB, rows))
}

#[cube]
fn is_chosen<M: Numeric>(mask: &Mask<M>, row: usize) -> bool {
    if comptime!(mask.data.len() == 1) { mask.shows(row) } else { true.runtime() }
}

/// Updates the `v` of each visible row, which lies in column `width` of the moments.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn row_moments<M: Numeric>(
    moments: &mut [f32],
    grad: &[f32],
    columns: &[Column],
    mask: &Mask<M>,
    region: &Region,
    clamps: &Clamps,
    rows: usize,
    width: usize,
    #[comptime] team: Team,
) {
    let (first, end) = unit_rows(rows, team);
    for row in range_stepped(first, end, team.units) {
        let is_visible = is_chosen::<M>(mask, row);
        if is_visible {
            let share = clamps.k[k::REST2] / width as f32;
            let mut fresh = 0.0f32;
            for column in 0..width {
                let index = region.weights.index(row, column) - region.weights.origin;
                let limit = columns[region.first_column + column].extract(1usize);
                let g = clean(grad[region.grad_origin + index], limit);
                fresh += settled_one(share * g) * g;
            }
            let index = region.pairs.index(row, width);
            let old = moments[index];
            let new = clamps.k[k::BETA2] * clean(old, clamps.huge) + fresh;
            moments[index] = saturating(old, new, clamps.huge);
        }
    }
}

/// Zeroes `width` columns of the rows that `mask` chooses.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn zero_rows<M: Numeric>(
    target: &mut [f32],
    mask: &Mask<M>,
    table: &Strided,
    rows: usize,
    width: usize,
    #[comptime] team: Team,
) {
    let (first, end) = unit_rows(rows, team);
    for row in range_stepped(first, end, team.units) {
        let is_reset = is_chosen::<M>(mask, row);
        if is_reset {
            for column in 0..width {
                target[table.index(row, column)] = 0.0;
            }
        }
    }
}
