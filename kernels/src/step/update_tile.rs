//! The update of one tile: its bursts are loaded, handed to the rule as f32, rounded and stored.
//!
//! There are two loops over the bursts. The common loop takes the bursts that are *whole*: aligned, and fully
//! within the segment. The guarded loop takes all others, and has the code for every rare case.

use cubecl::ir::FastMath;
use cubecl::prelude::*;

use crate::number::format::{Format, are_ordinary, stochastic};
use crate::number::lanes::BLOCK_LANES;
use crate::number::mode::allow_ptx;
use crate::number::noise::{Noise, draw};
use crate::number::order::settled;
use crate::rules::Update;
use crate::step::average::Averaging;
use crate::tile::lines::Lines;
use crate::tile::master::{
    Master, exact_weights, load_master, master_bits, store_master, weights_and_master,
};
use crate::tile::memory::{Loaded, Origin, load, store};
use crate::tile::rows::UnitRows;
use crate::tile::state::{State, StateFormat};
use crate::tile::walk::{Burst, NARROW_BURST, NARROW_UNITS, Span, TILE, Team, member};
use crate::tile::words::Words;

/// How a launch's arrays hold their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Formats {
    pub weights: Format,
    pub grad: Format,
    pub state: StateFormat,
    pub master: Master,
    /// Whether the weights have an average in f32.
    pub average: bool,
    /// Whether the launch stores any state that it has. Of a survey and its update, only one does.
    pub stores_state: bool,
}

impl Formats {
    /// Whether any array has fewer than 32 bits an element.
    pub fn narrow(self) -> bool {
        (self.weights, self.grad, self.state) != (Format::F32, Format::F32, StateFormat::F32)
    }

    /// Whether every array has 16 bits an element.
    pub(super) fn are_all_halves(self) -> bool {
        let has_singles = [self.weights, self.grad].contains(&Format::F32)
            || self.master.is_held()
            || self.average;
        self.state == StateFormat::Bf16 && !has_singles
    }

    /// Whether a unit loads its next burst before it works on the present one. With narrow state there is
    /// so much arithmetic for each byte that other units do not hide the wait.
    fn loads_ahead(self) -> bool {
        self.state != StateFormat::F32 && !self.master.is_held() && !self.average
    }
}

/// Where one segment lies in each array.
#[derive(CubeType, CubeLaunch)]
pub struct Origins {
    pub span: Span,
    pub weights: Origin,
    pub grad: Origin,
    /// The origin in each state array.
    pub state: Sequence<usize>,
    /// The origins in the master and in the average, if there are any.
    pub master: usize,
    pub average: usize,
    /// The tensor's lines, if the rule has state for them.
    pub lines: Sequence<Lines>,
}

/// The numbers that hold for a whole segment in one step.
#[derive(CubeType, CubeLaunch)]
pub struct Factors {
    pub grad_scale: f32,
    /// A further scale, which is 1 unless the whole scale is past the range of f32.
    pub second_scale: f32,
    pub lr: f32,
    pub average: Averaging,
    pub k: Sequence<f32>,
}

/// Starts to load a burst of each of the rule's arrays, and then of the weights, the gradient, any master
/// and any average, in that order.
///
/// `extras` binds the master, the average and the scratch memory, as far as there are any.
#[cube]
pub(super) fn fetch<N: Size>(
    weights: &Words,
    arrays: &Words,
    extras: &Words,
    grads: &Words,
    state: &State,
    at: &Origins,
    rows: &UnitRows,
    #[comptime] formats: Formats,
) -> Sequence<Loaded<N>> {
    // Every load comes before the first use, so that all are in flight together.
    let grad = load::<N>(grads, &at.grad, rows, formats.grad);
    let old = load::<N>(weights, &at.weights, rows, formats.weights);
    let mut loaded = Sequence::<Loaded<N>>::new();
    state.fetch::<N>(arrays, rows, &mut loaded);
    loaded.push(old);
    loaded.push(grad);
    if comptime!(formats.master.is_held()) {
        loaded.push(load_master::<N>(extras, at.master, rows, formats.master));
    }
    if comptime!(formats.average) {
        loaded.push(load::<N>(extras, &average_origin(at, formats), rows, Format::F32));
    }
    loaded
}

/// What a rule gets for one row of a burst.
#[derive(CubeType)]
pub(super) struct Inputs<N: Size> {
    pub weights: Vector<f32, N>,
    pub grad: Vector<f32, N>,
    pub state: Sequence<Vector<f32, N>>,
}

/// Row number `row` of what [`fetch()`] loaded.
#[cube]
pub(super) fn inputs<N: Size>(
    extras: &Words,
    loaded: &Sequence<Loaded<N>>,
    state: &State,
    at: &Origins,
    factors: &Factors,
    rows: &UnitRows,
    #[comptime] row: usize,
    #[comptime] formats: Formats,
    #[comptime] is_draft: bool,
) -> Inputs<N> {
    let count = comptime!(at.state.len());
    let old = loaded.index(count);
    let grad = loaded.index(comptime!(count + 1));
    let mut weights = old.row(row);
    if comptime!(formats.master.is_held()) {
        let master = master_bits::<N>(loaded.index(comptime!(count + 2)), row, formats.master);
        weights = exact_weights::<N>(old.bits(row), master, formats.master, formats.weights);
    }
    let mut values = state.values::<N>(loaded, rows, row, is_draft);
    #[unroll]
    for index in 0..at.lines.len() {
        at.lines[index].push_values::<N>(&mut values, extras, rows, row);
    }
    let mut scaled = settled(grad.row(row) * Vector::new(factors.grad_scale));
    if comptime!(!rows.whole) {
        scaled = settled(scaled * Vector::new(factors.second_scale));
    }
    Inputs::<N> { weights, grad: scaled, state: values }
}

/// Updates what [`fetch()`] loaded, and returns whether it stored the result. `hashes` has each lane's
/// [noise](Noise::of_lanes).
///
/// With narrow state, the common loop has no time to test each number for a rare case. It computes a
/// [draft](crate::number::mode::is_draft()), and leaves the burst to the guarded loop unless all of it is ordinary.
/// For a single row, that would cost more than the tests do.
#[cube]
pub(super) fn update_rows<U: Update, N: Size>(
    weights: &mut Words,
    arrays: &mut Words,
    extras: &mut Words,
    loaded: &Sequence<Loaded<N>>,
    state: &mut State,
    at: &Origins,
    factors: &Factors,
    rows: &UnitRows,
    hashes: Vector<u32, N>,
    #[comptime] formats: Formats,
) -> bool {
    let is_draft =
        comptime!(rows.whole && rows.burst.rows > 1 && formats.state != StateFormat::F32);
    let team = comptime!(rows.burst.team);
    allow_ptx(team.has_ptx);
    let mut new_weights = Sequence::<Vector<f32, N>>::new();
    let mut new_state = Sequence::<Vector<f32, N>>::new();
    let mut old_weights = Sequence::<Vector<f32, N>>::new();
    #[unroll]
    for row in 0..comptime!(rows.burst.rows) {
        let given =
            inputs::<N>(&*extras, loaded, &*state, at, factors, rows, row, formats, is_draft);
        let before = given.weights;
        let scaled = given.grad;
        let mut values = given.state;
        old_weights.push(before);
        new_weights.push(if comptime!(formats.state == StateFormat::F32) {
            U::apply::<N>(before, scaled, &mut values, factors.lr, &factors.k)
        } else if comptime!(is_draft) {
            apply_as_draft::<U, N>(before, scaled, &mut values, factors, team)
        } else {
            apply_approximately::<U, N>(before, scaled, &mut values, factors, team)
        });
        #[unroll]
        for array in 0..at.state.len() {
            new_state.push(values[array]);
        }
    }

    let mut is_stored = true;
    if comptime!(is_draft) {
        is_stored = are_ordinary::<N>(&new_weights) && state.are_ordinary::<N>(rows, &new_state);
    }
    if is_stored {
        store_weights::<N>(weights, extras, &new_weights, at, rows, hashes, formats, is_draft);
        if comptime!(formats.stores_state) {
            state.store::<N>(arrays, rows, &new_state, hashes, is_draft);
        }
        if comptime!(formats.average) {
            let (old, mut new) =
                (loaded.index(comptime!(loaded.len() - 1)), Sequence::<Vector<u32, N>>::new());
            #[unroll]
            for row in 0..new_weights.len() {
                let noise = factors.average.noise::<N>(rows, row);
                new.push(factors.average.moved::<N>(
                    old.bits(row),
                    old_weights[row],
                    new_weights[row],
                    noise,
                ));
            }
            store::<N>(extras, &average_origin(at, formats), rows, &new, Format::F32);
        }
    }
    is_stored
}

/// Rounds and stores the rows of new weights, and stores their master if there is one.
#[cube]
fn store_weights<N: Size>(
    weights: &mut Words,
    extras: &mut Words,
    new: &Sequence<Vector<f32, N>>,
    at: &Origins,
    rows: &UnitRows,
    hashes: Vector<u32, N>,
    #[comptime] formats: Formats,
    #[comptime] is_ordinary: bool,
) {
    let mut rounded = Sequence::<Vector<u32, N>>::new();
    let mut held = Sequence::<Vector<u32, N>>::new();
    #[unroll]
    for row in 0..new.len() {
        let in_burst = comptime!(rows.burst.rows_before + row);
        let noise = draw::<N>(hashes, in_burst, comptime!(rows.burst.order));
        if comptime!(formats.master.is_held()) {
            let (nearest, master) = weights_and_master::<N>(
                new[row],
                noise,
                formats.master,
                formats.weights,
                is_ordinary,
            );
            rounded.push(nearest);
            held.push(master);
        } else {
            rounded.push(stochastic(new[row], noise, formats.weights, is_ordinary));
        }
    }
    store::<N>(weights, &at.weights, rows, &rounded, formats.weights);
    if comptime!(formats.master.is_held()) {
        store_master::<N>(extras, at.master, rows, &held, formats.master);
    }
}

/// See [`mode`](crate::number::mode).
#[cube(fast_math = FastMath::ReducedPrecision.into())]
fn apply_approximately<U: Update, N: Size>(
    weights: Vector<f32, N>,
    grad: Vector<f32, N>,
    state: &mut Sequence<Vector<f32, N>>,
    factors: &Factors,
    #[comptime] team: Team,
) -> Vector<f32, N> {
    allow_ptx(team.has_ptx);
    U::apply::<N>(weights, grad, state, factors.lr, &factors.k)
}

#[cube(fast_math = FastMath::ReducedPrecision | FastMath::AllowContraction)]
fn apply_as_draft<U: Update, N: Size>(
    weights: Vector<f32, N>,
    grad: Vector<f32, N>,
    state: &mut Sequence<Vector<f32, N>>,
    factors: &Factors,
    #[comptime] team: Team,
) -> Vector<f32, N> {
    allow_ptx(team.has_ptx);
    U::apply::<N>(weights, grad, state, factors.lr, &factors.k)
}

#[cube]
fn average_origin(at: &Origins, #[comptime] formats: Formats) -> Origin {
    Origin { slot: comptime!(formats.master.is_held() as u32), index: at.average }
}

#[cube]
fn copies<N: Size>(loaded: &Sequence<Loaded<N>>) -> Sequence<Loaded<N>> {
    let mut copies = Sequence::<Loaded<N>>::new();
    #[unroll]
    for array in 0..loaded.len() {
        copies.push(loaded[array].copied());
    }
    copies
}

/// The hashes of the lanes of `unit`, in the narrow burst at `first` in tile number `of_tensor` of the whole tensor.
#[cube]
pub(super) fn hashes_of<N: Size>(
    noise: &Noise,
    of_tensor: usize,
    first: usize,
    unit: usize,
    #[comptime] burst: Burst,
) -> Vector<u32, N> {
    let lanes = N::value();
    let blocks = comptime!(lanes.div_ceil(BLOCK_LANES));
    let number = of_tensor * (TILE / NARROW_BURST) + first % TILE / NARROW_BURST;
    noise.of_lanes::<N>((number * NARROW_UNITS + unit * blocks) as u32, comptime!(burst.order))
}

/// The bit for the narrow burst at `first`, in a mask with one bit for each burst of a tile.
#[cube]
fn burst_bit(first: usize) -> u32 {
    1u32 << (first % TILE / NARROW_BURST) as u32
}

/// Updates tile number `tile` of a segment, which is tile number `of_tensor` of the whole tensor.
#[cube]
pub fn update_tile<U: Update, N: Size>(
    weights: &mut Words,
    arrays: &mut Words,
    extras: &mut Words,
    grads: &Words,
    at: &Origins,
    factors: &Factors,
    noise: &Noise,
    tile: usize,
    of_tensor: usize,
    #[comptime] formats: Formats,
    #[comptime] team: Team,
) {
    let lanes = N::value();
    let burst = comptime!(Burst::of_update(team, lanes));
    let width = comptime!(burst.positions(lanes));
    // A team that is smaller than a row plays each of its units in turn.
    for turn in 0..comptime!(burst.units / team.units) {
        let unit = turn * team.units + member(team);
        let mut state = State::open(&*arrays, &at.state, tile, unit, 1usize, formats.state);
        let start = tile * TILE;
        let end = at.span.tile_end(tile);
        let (first_whole, aligned_end) = at.span.whole_bursts(start, end, width);
        // Only the guarded loop applies a second scale, so that the common loop saves a product.
        let whole_end = select(factors.second_scale == 1.0, aligned_end, 0);
        // A bit for each burst whose draft was dropped.
        let mut dropped = 0u32;

        if first_whole < whole_end {
            let mut next = if comptime!(formats.loads_ahead()) {
                let rows = UnitRows::new(&at.span, first_whole, unit, burst, true);
                copies(&fetch::<N>(
                    &*weights, &*arrays, &*extras, grads, &state, at, &rows, formats,
                ))
            } else {
                Sequence::<Loaded<N>>::new()
            };
            for first in range_stepped(first_whole, whole_end, width) {
                let rows = UnitRows::new(&at.span, first, unit, burst, true);
                let loaded = if comptime!(formats.loads_ahead()) {
                    copies(&next)
                } else {
                    fetch::<N>(&*weights, &*arrays, &*extras, grads, &state, at, &rows, formats)
                };
                #[allow(
                    clippy::collapsible_if,
                    reason = "only the outer one is decided as the kernel is built"
                )]
                if comptime!(formats.loads_ahead()) {
                    if first + width < whole_end {
                        let rows = UnitRows::new(&at.span, first + width, unit, burst, true);
                        let ahead = fetch::<N>(
                            &*weights, &*arrays, &*extras, grads, &state, at, &rows, formats,
                        );
                        #[unroll]
                        for array in 0..next.len() {
                            next.index_mut(array).replace(ahead.index(array));
                        }
                    }
                }
                let hashes = hashes_of::<N>(noise, of_tensor, first, unit, burst);
                let is_stored = update_rows::<U, N>(
                    weights, arrays, extras, &loaded, &mut state, at, factors, &rows, hashes,
                    formats,
                );
                dropped |= select(is_stored, 0u32, burst_bit(first));
            }
        }
        // The guarded loop. As a branch of the common loop, it would cost registers: a compiler hoists all that two
        // branches share.
        for first in range_stepped(start, end, width) {
            if first < first_whole || first >= whole_end || dropped & burst_bit(first) != 0 {
                let rows = UnitRows::new(&at.span, first, unit, burst, false);
                let loaded =
                    fetch::<N>(&*weights, &*arrays, &*extras, grads, &state, at, &rows, formats);
                let hashes = hashes_of::<N>(noise, of_tensor, first, unit, burst);
                update_rows::<U, N>(
                    weights, arrays, extras, &loaded, &mut state, at, factors, &rows, hashes,
                    formats,
                );
            }
        }
        state.close(arrays, tile, unit);
    }
}
