//! The update kernel: any rule, over segments cut into tiles.
//!
//! In f32 an element moves 12 bytes, and 8 more for each state array. One segment comes in the
//! launch's own arguments. Many come in a [table]. Both run `update_tile`.

use cubecl::prelude::*;

use crate::codec::Codec;
use crate::control::plan_of_part;
use crate::memory::{Place, Row};
use crate::rule::Update;
use crate::slots::Slots;
use crate::table::{self, Segment};
use crate::walk::{Span, TILE, Team, share};

/// Where one segment lies in each array.
#[derive(CubeType, CubeLaunch)]
pub struct Places {
    pub span: Span,
    pub weights: Place,
    pub grad: Place,
    /// The origin in each state array.
    pub state: Sequence<usize>,
}

/// The numbers that hold for a whole segment in one step.
#[derive(CubeType, CubeLaunch)]
pub struct Factors {
    pub grad_scale: f32,
    pub lr: f32,
    pub k: Sequence<f32>,
}

/// One f32 in device memory, or none.
#[derive(CubeType, CubeLaunch)]
pub struct Cell {
    /// No allocation, or one.
    pub data: Slots<f32>,
    pub index: usize,
}

#[cube]
impl Cell {
    fn value_or(&self, otherwise: f32) -> f32 {
        if comptime!(self.data.len() == 0) { otherwise } else { self.data[0][self.index] }
    }
}

#[cube]
fn update_row<U: Update, W: Codec, G: Codec, S: Codec, N: Size>(
    weights: &mut Slots<W::Word>,
    state: &mut Slots<S::Word>,
    grads: &Slots<G::Word>,
    at: &Places,
    factors: &Factors,
    row: &Row,
) {
    // Every load comes before the first use, so that all are in flight together.
    let grad = G::load::<N>(grads, &at.grad, row);
    let old = W::load::<N>(&*weights, &at.weights, row);
    let mut values = Sequence::<Vector<f32, N>>::new();
    #[unroll]
    for array in 0..state.len() {
        #[allow(unused_mut, reason = "CubeCL makes a variable only of a `mut` binding")]
        let mut value = S::load::<N>(&*state, &state_place(at, array), row);
        values.push(value);
    }

    let grad = grad * Vector::new(factors.grad_scale);
    let new = U::apply::<N>(old, grad, &mut values, factors.lr, &factors.k);

    W::store::<N>(weights, &at.weights, row, new);
    #[unroll]
    for array in 0..state.len() {
        S::store::<N>(state, &state_place(at, array), row, values[array]);
    }
}

#[cube]
fn state_place(at: &Places, #[comptime] array: usize) -> Place {
    Place { slot: comptime!(array as u32), origin: at.state[array] }
}

/// Updates tile number `tile` of a segment.
#[cube]
fn update_tile<U: Update, W: Codec, G: Codec, S: Codec, N: Size>(
    weights: &mut Slots<W::Word>,
    state: &mut Slots<S::Word>,
    grads: &Slots<G::Word>,
    at: &Places,
    factors: &Factors,
    tile: usize,
    #[comptime] team: Team,
) {
    let lanes = N::value();
    let width = comptime!(team.units * lanes);
    for first in range_stepped(tile * TILE, at.span.tile_end(tile), width) {
        if at.span.is_whole(first, width) {
            let row = Row::new(&at.span, first, team, true);
            update_row::<U, W, G, S, N>(weights, state, grads, at, factors, &row);
        } else {
            let row = Row::new(&at.span, first, team, false);
            update_row::<U, W, G, S, N>(weights, state, grads, at, factors, &row);
        }
    }
}

/// Updates one segment. `lr` replaces the one in `factors`, and `grad_scale` multiplies it.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn update_one<U: Update, W: Codec, G: Codec, S: Codec, N: Size>(
    weights: &mut Slots<W::Word>,
    state: &mut Slots<S::Word>,
    grad: &Slots<G::Word>,
    lr: &Cell,
    grad_scale: &Cell,
    at: &Places,
    factors: &Factors,
    tiles: usize,
    #[comptime] team: Team,
) {
    let (first, end) = share(tiles, team);
    for tile in first..end {
        let factors = Factors {
            grad_scale: factors.grad_scale * grad_scale.value_or(1.0),
            lr: lr.value_or(factors.lr),
            k: factors.k.clone(),
        };
        update_tile::<U, W, G, S, N>(weights, state, grad, at, &factors, tile, team);
    }
}

/// Updates the segments of a table. `plans` is what [`advance`](crate::control::advance()) wrote,
/// with `coefficients` of them for each part.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn update_many<U: Update, W: Codec, G: Codec, S: Codec, N: Size>(
    weights: &mut Slots<W::Word>,
    state: &mut Slots<S::Word>,
    grads: &Slots<G::Word>,
    plans: &[f32],
    words: &[u32],
    tiles: &table::Tiles,
    #[comptime] coefficients: usize,
    #[comptime] team: Team,
) {
    let (first, end) = share(tiles.count, team);
    for job in first..end {
        let segment = Segment::of_tile(words, tiles, job);
        let (active, factors) = plan_of_part(plans, segment.part, coefficients);
        let mut origins = Sequence::<usize>::new();
        #[unroll]
        for _ in 0..state.len() {
            origins.push(segment.state);
        }
        let at = Places {
            span: segment.span,
            weights: segment.weights,
            grad: segment.grad,
            state: origins,
        };
        if active {
            update_tile::<U, W, G, S, N>(weights, state, grads, &at, &factors, segment.tile, team);
        }
    }
}
