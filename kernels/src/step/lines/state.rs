//! The survey and the update of a tensor whose lines have no terms in scratch memory.
//!
//! A filter has about as many lines as elements, so its terms would take as much memory as its
//! state. Each element therefore works out its terms from the state of its row and of its column.

#![allow(clippy::type_complexity, reason = "`#[cube]` spells out the type that `terms` returns")]

use std::marker::PhantomData;

use cubecl::prelude::*;

use crate::number::order::settled;
use crate::rules::{Factored, Survey, Surveyed, Update};

/// The rule `U`, whose last three vectors of state are those of
/// [`Lines::push_values`](crate::tile::lines::Lines::push_values): the state of each element's
/// row, that of its column, and the mean of its matrix.
pub struct FromLineState<U>(PhantomData<U>);

/// `state` as `U` takes it: with the two terms in place of the last three vectors.
#[cube]
#[allow(unused_mut, reason = "CubeCL makes a variable only of a `mut` binding")]
fn with_terms<U: Factored, N: Size>(
    state: &Sequence<Vector<f32, N>>,
    k: &Sequence<f32>,
) -> Sequence<Vector<f32, N>> {
    let arrays = comptime!(state.len() - 3);
    let mut values = Sequence::<Vector<f32, N>>::new();
    #[unroll]
    for array in 0..arrays {
        let mut variable = state[array];
        values.push(variable);
    }
    let rows = state[arrays];
    let columns = state[comptime!(arrays + 1)];
    let means = state[comptime!(arrays + 2)];
    let mut row_terms = Vector::<f32, N>::zeroed();
    let mut column_terms = Vector::<f32, N>::zeroed();
    #[unroll]
    for lane in 0..N::value() {
        row_terms.insert(lane, U::row_term(rows.extract(lane), means.extract(lane), k));
        column_terms.insert(lane, U::column_term(columns.extract(lane), k));
    }
    // Fast-math could otherwise take one root of a product that overflows.
    values.push(settled(row_terms));
    values.push(settled(column_terms));
    values
}

#[cube]
impl<U: Factored> Update for FromLineState<U> {
    fn apply<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &mut Sequence<Vector<f32, N>>,
        lr: f32,
        k: &Sequence<f32>,
    ) -> Vector<f32, N> {
        let mut values = with_terms::<U, N>(&*state, k);
        let new_weights = U::apply::<N>(weights, grad, &mut values, lr, k);
        #[unroll]
        for array in 0..comptime!(state.len() - 3) {
            state[array] = values[array];
        }
        new_weights
    }

    fn prepare(k: &mut Sequence<f32>, step: u32) {
        U::prepare(k, step);
    }
}

#[cube]
impl<U: Factored> Survey for FromLineState<U> {
    fn terms<N: Size>(
        weights: Vector<f32, N>,
        grad: Vector<f32, N>,
        state: &Sequence<Vector<f32, N>>,
        k: &Sequence<f32>,
    ) -> (Vector<f32, N>, Vector<f32, N>) {
        let values = with_terms::<U, N>(state, k);
        U::terms::<N>(weights, grad, &values, k)
    }

    fn conclude(k: &mut Sequence<f32>, lr: f32, tensor: &Surveyed) {
        U::conclude(k, lr, tensor);
    }
}
