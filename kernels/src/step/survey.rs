//! The *survey*, which finds two norms over each tensor before its update.
//!
//! An element moves the size of each array that the rule's terms depend on. Where that saves the update a read of the
//! gradient, the survey also stores the new state, which must then be f32.

use cubecl::prelude::*;

use crate::number::mode::allow_ptx;
use crate::reduce::squares::{self, Lanes, Squares, merged};
use crate::reduce::sum::{team_sum, unit_sum};
use crate::rules::{Survey, Surveyed};
use crate::step::layout::factor;
use crate::step::update::{Route, factors_of, origins_of};
use crate::step::update_tile::{Factors, Formats, Origins, fetch, inputs};
use crate::tile::rows::UnitRows;
use crate::tile::state::State;
use crate::tile::table::{Records, Segment, Stretch, Tiles, field, tiles_of, word};
use crate::tile::walk::{Burst, TILE, Team, member, team_jobs};
use crate::tile::words::Words;

/// The words of scratch memory for a segment of `tiles` tiles: each tile's sum for the first term, and then for the second.
pub fn scratch_words(tiles: usize) -> usize {
    2 * 4 * tiles
}

/// The sums of squares of the two terms.
#[derive(CubeType)]
struct Sums<N: Size> {
    first: Lanes<N>,
    second: Lanes<N>,
}

#[cube]
fn add_rows<U: Survey, N: Size>(
    sums: &mut Sums<N>,
    weights: &Words,
    arrays: &mut Words,
    extras: &Words,
    grads: &Words,
    state: &mut State,
    at: &Origins,
    factors: &Factors,
    rows: &UnitRows,
    #[comptime] formats: Formats,
) {
    let loaded = fetch::<N>(weights, &*arrays, extras, grads, &*state, at, rows, formats);
    let mut firsts = Sequence::<Vector<f32, N>>::new();
    let mut seconds = Sequence::<Vector<f32, N>>::new();
    let mut new_state = Sequence::<Vector<f32, N>>::new();
    #[unroll]
    for row in 0..comptime!(rows.burst.rows) {
        let given = inputs::<N>(extras, &loaded, &*state, at, factors, rows, row, formats, false);
        let (first, second) = U::terms::<N>(given.weights, given.grad, &given.state, &factors.k);
        firsts.push(rows.masked::<N>(row, first, 0.0f32));
        seconds.push(rows.masked::<N>(row, second, 0.0f32));
        if comptime!(formats.stores_state) {
            let mut values = given.state;
            U::apply::<N>(given.weights, given.grad, &mut values, factors.lr, &factors.k);
            #[unroll]
            for array in 0..at.state.len() {
                new_state.push(values[array]);
            }
        }
    }
    if comptime!(formats.stores_state) {
        let no_noise = Vector::zeroed();
        state.store::<N>(arrays, rows, &new_state, no_noise, false);
    }
    sums.first.push_all(&firsts);
    sums.second.push_all(&seconds);
}

/// Writes the two partial sums of each tile to the scratch memory, which is the last of `extras`. The arguments are
/// those of [`update_many`](crate::step::update::update_many()).
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn survey_many<U: Survey, N: Size>(
    weights: &mut Words,
    arrays: &mut Words,
    extras: &mut Words,
    grads: &Words,
    all_factors: &[u32],
    words: &[u32],
    tiles: &Tiles,
    stretch: &Stretch,
    #[comptime] coefficients: usize,
    #[comptime] formats: Formats,
    #[comptime] route: Route,
    #[comptime] team: Team,
) {
    let lanes = N::value();
    let count = arrays.count();
    let slots = extras.count();
    // With few arrays to read, one row would keep too few bytes in flight.
    let burst = comptime!(match team.narrow || team.solo() {
        true => Burst::of_update(team, lanes),
        false => Burst::new(team, 2),
    });
    let width = comptime!(burst.positions(lanes));
    // The registers of the rare path would lower the whole kernel's occupancy, so it takes few rows at a time.
    let guarded = comptime!(Burst::of_update(team, lanes));
    let guarded_width = comptime!(guarded.positions(lanes));
    allow_ptx(team.has_ptx);
    let (first_job, end_job) = team_jobs(tiles.count, team);
    for job in first_job..end_job {
        let segment = Segment::in_stretch(words, tiles, stretch, job);
        let (step, factors) = factors_of(all_factors, segment.part, coefficients);
        let at = origins_of(&segment, words, count, route);
        let tile = segment.tile;
        let mut sums = Sums::<N> { first: Lanes::<N>::zero(), second: Lanes::<N>::zero() };
        if step != 0 {
            let weights = weights.for_slot(at.weights.slot, words);
            let grads = grads.for_slot(at.grad.slot, words);
            for turn in 0..comptime!(burst.units / team.units) {
                let unit = turn * team.units + member(team);
                let mut state = State::open(&*arrays, &at.state, tile, unit, 1usize, formats.state);
                let start = tile * TILE;
                let end = at.span.tile_end(tile);
                let (first_whole, aligned_end) = at.span.whole_bursts(start, end, width);
                let whole_end = select(factors.second_scale == 1.0, aligned_end, 0);
                for first in range_stepped(first_whole, whole_end, width) {
                    let rows = UnitRows::new(&at.span, first, unit, burst, true);
                    add_rows::<U, N>(
                        &mut sums, &weights, arrays, &*extras, &grads, &mut state, &at, &factors,
                        &rows, formats,
                    );
                }
                for first in range_stepped(start, end, guarded_width) {
                    if first < first_whole || first >= whole_end {
                        let rows = UnitRows::new(&at.span, first, unit, guarded, false);
                        add_rows::<U, N>(
                            &mut sums, &weights, arrays, &*extras, &grads, &mut state, &at,
                            &factors, &rows, formats,
                        );
                    }
                }
            }
        }
        let first = team_sum(sums.first.fold(), team);
        let second = team_sum(sums.second.fold(), team);
        if member(team) == 0 {
            let index = word(words, segment.record + field::SURVEY) + tile;
            let other = index + tiles_of(words, segment.record);
            #[unroll]
            for lane in 0..4usize {
                extras.set_word(
                    comptime!(slots - 1),
                    4 * index + lane,
                    u32::reinterpret(first.extract(lane)),
                );
                extras.set_word(
                    comptime!(slots - 1),
                    4 * other + lane,
                    u32::reinterpret(second.extract(lane)),
                );
            }
        }
    }
}

/// Adds up the partial sums of each segment's whole tensor, and lets the rule fill in the segment's coefficients.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn conclude<U: Survey>(
    all_factors: &mut [u32],
    scratch: &[Squares],
    words: &[u32],
    records: &Records,
    #[comptime] coefficients: usize,
    #[comptime] team: Team,
) {
    let (first_job, end_job) = team_jobs(records.count, team);
    for job in first_job..end_job {
        let record = records.index(job);
        let mut firsts = Squares::zeroed();
        let mut seconds = Squares::zeroed();
        let mut len = 0.0f32;
        let mut next = word(words, record + field::FIRST_PART);
        while next != 0 {
            let start = word(words, next + field::SURVEY);
            let tiles = tiles_of(words, next);
            firsts = merged(firsts, unit_sum(scratch, start, start + tiles, team));
            seconds = merged(seconds, unit_sum(scratch, start + tiles, start + 2 * tiles, team));
            len += (word(words, next + field::END) - word(words, next + field::START)) as f32;
            next = word(words, next + field::NEXT_PART);
        }
        let first = team_sum(firsts, team);
        let second = team_sum(seconds, team);
        // The record of a segment with no elements is all zeros, and names no part.
        if member(team) == 0 && len != 0.0 {
            let own = word(words, record + field::PART) * (factor::COUNT + coefficients);
            let mut k = Sequence::<f32>::new();
            #[unroll]
            for i in 0..coefficients {
                #[allow(unused_mut, reason = "CubeCL makes a variable only of a `mut` binding")]
                let mut value = f32::reinterpret(all_factors[own + factor::COUNT + i]);
                k.push(value);
            }
            let columns = word(words, record + field::COLUMNS);
            let tensor = Surveyed {
                first_norm: squares::norm(first),
                second_norm: squares::norm(second),
                len,
                rows: word(words, record + field::ROWS) as f32,
                columns: select(columns == 0, len, columns as f32),
            };
            U::conclude(&mut k, f32::reinterpret(all_factors[own + factor::LR]), &tensor);
            #[unroll]
            for i in 0..coefficients {
                all_factors[own + factor::COUNT + i] = u32::reinterpret(k[i]);
            }
        }
    }
}
