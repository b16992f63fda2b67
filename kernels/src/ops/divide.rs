//! Division and its backward pass.
//!
//! ```text
//! y  = a / b                      12 bytes an f32 element
//! da = dy / b,   db = -da * y     20 bytes an f32 element
//! ```
//!
//! `b * b` is never formed, since it leaves the range of f32 long before the result does.

use cubecl::prelude::*;

use crate::number::format::{Format, nearest};
use crate::number::order::settled;
use crate::tile::memory::{Loaded, Origin, load, store};
use crate::tile::rows::UnitRows;
use crate::tile::walk::{Burst, Span, TILE, Team, member, team_jobs};
use crate::tile::words::Words;

/// `a / b`.
#[cube]
pub fn quotient<N: Size>(a: Vector<f32, N>, b: Vector<f32, N>) -> Vector<f32, N> {
    a / b
}

/// The gradients `(da, db)` of `a / b`, given the gradient `dy` of the result.
#[cube]
pub fn quotient_backward<N: Size>(
    a: Vector<f32, N>,
    b: Vector<f32, N>,
    dy: Vector<f32, N>,
) -> (Vector<f32, N>, Vector<f32, N>) {
    let da = settled(quotient(dy, b));
    (da, -da * settled(quotient(a, settled(b))))
}

#[cube]
fn divide_rows<N: Size>(
    outputs: &mut Words,
    inputs: &Words,
    origins: &Sequence<usize>,
    rows: &UnitRows,
    #[comptime] format: Format,
) {
    let written = outputs.count();
    let read = inputs.count();
    let mut x = Sequence::<Loaded<N>>::new();
    #[unroll]
    for input in 0..read {
        x.push(load::<N>(
            inputs,
            &origin(origins, input, comptime!(written + input)),
            rows,
            format,
        ));
    }
    let mut first = Sequence::<Vector<u32, N>>::new();
    let mut second = Sequence::<Vector<u32, N>>::new();
    #[unroll]
    for row in 0..comptime!(rows.burst.rows) {
        if comptime!(written == 1) {
            first.push(nearest(quotient(x[0].row(row), x[1].row(row)), format));
        } else {
            let (da, db) = quotient_backward(x[0].row(row), x[1].row(row), x[2].row(row));
            first.push(nearest(da, format));
            second.push(nearest(db, format));
        }
    }
    store(outputs, &origin(origins, 0usize, 0usize), rows, &first, format);
    if comptime!(written == 2) {
        store(outputs, &origin(origins, 1usize, 1usize), rows, &second, format);
    }
}

#[cube]
fn origin(origins: &Sequence<usize>, #[comptime] slot: usize, #[comptime] array: usize) -> Origin {
    Origin { slot: comptime!(slot as u32), index: origins[array] }
}

/// Writes `[y]` from `[a, b]`, or `[da, db]` from `[a, b, dy]`. `origins` lists the outputs first.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn divide<N: Size>(
    outputs: &mut Words,
    inputs: &Words,
    origins: &Sequence<usize>,
    span: &Span,
    tiles: usize,
    #[comptime] format: Format,
    #[comptime] team: Team,
) {
    let lanes = N::value();
    let burst = comptime!(Burst::new(team, if team.narrow { 2 } else { 1 }));
    let width = comptime!(burst.positions(lanes));
    let (first_tile, end) = team_jobs(tiles, team);
    for tile in first_tile..end {
        for first in range_stepped(tile * TILE, span.tile_end(tile), width) {
            if span.is_whole(first, width) {
                let rows = UnitRows::new(span, first, member(team), burst, true);
                divide_rows::<N>(outputs, inputs, origins, &rows, format);
            } else {
                let rows = UnitRows::new(span, first, member(team), burst, false);
                divide_rows::<N>(outputs, inputs, origins, &rows, format);
            }
        }
    }
}
