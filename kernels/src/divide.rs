//! Division and its backward pass.
//!
//! ```text
//! y  = a / b                      12 bytes an element
//! da = dy / b,   db = -da * y     20 bytes an element
//! ```
//!
//! `b * b` is never formed, since it leaves the range of f32 long before the result does.

use cubecl::prelude::*;

use crate::memory::{Place, Row, load, store};
use crate::slots::Slots;
use crate::walk::{Span, TILE, Team, share};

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
    let da = dy / b;
    (da, -da * quotient(a, b))
}

#[cube]
fn divide_row<N: Size>(
    outputs: &mut Slots<f32>,
    inputs: &Slots<f32>,
    origins: &Sequence<usize>,
    row: &Row,
) {
    let written = outputs.len();
    let mut x = Sequence::<Vector<f32, N>>::new();
    #[unroll]
    for input in 0..inputs.len() {
        let at = place(origins, input, comptime!(written + input));
        x.push(load::<f32, N>(inputs, &at, row));
    }
    if comptime!(written == 1) {
        store(outputs, &place(origins, 0usize, 0usize), row, quotient(x[0], x[1]));
    } else {
        let (da, db) = quotient_backward(x[0], x[1], x[2]);
        store(outputs, &place(origins, 0usize, 0usize), row, da);
        store(outputs, &place(origins, 1usize, 1usize), row, db);
    }
}

#[cube]
fn place(origins: &Sequence<usize>, #[comptime] slot: usize, #[comptime] array: usize) -> Place {
    Place { slot: comptime!(slot as u32), origin: origins[array] }
}

/// Writes `[y]` from `[a, b]`, or `[da, db]` from `[a, b, dy]`. `origins` lists the outputs first.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn divide<N: Size>(
    outputs: &mut Slots<f32>,
    inputs: &Slots<f32>,
    origins: &Sequence<usize>,
    span: &Span,
    tiles: usize,
    #[comptime] team: Team,
) {
    let lanes = N::value();
    let width = comptime!(team.units * lanes);
    let (first_tile, end) = share(tiles, team);
    for tile in first_tile..end {
        for first in range_stepped(tile * TILE, span.tile_end(tile), width) {
            if span.is_whole(first, width) {
                divide_row::<N>(outputs, inputs, origins, &Row::new(span, first, team, true));
            } else {
                divide_row::<N>(outputs, inputs, origins, &Row::new(span, first, team, false));
            }
        }
    }
}
