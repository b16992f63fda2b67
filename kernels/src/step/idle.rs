//! Moves the averages of the *idle* parts, which are those with no gradient in this step.
//!
//! The caller may overwrite the weights before the next step, so an average cannot wait for that step. An element moves
//! 8 bytes of its average, its weight and any master.

use cubecl::prelude::*;

use crate::number::format::Format;
use crate::number::noise::Noise;
use crate::step::average::{Averaging, seed_of, take_debt};
use crate::step::layout::{clock, control, factor};
use crate::step::update_tile::Formats;
use crate::tile::master::{exact_weights, load_master, master_bits};
use crate::tile::memory::{Origin, load, store};
use crate::tile::rows::UnitRows;
use crate::tile::table::{Segment, Stretch, Tiles, entry, word};
use crate::tile::walk::{Burst, TILE, Team, member, team_jobs};
use crate::tile::words::Words;

/// Hands the debt of each of `count` parts to [`move_averages()`]. A skipped step adds no debt.
///
/// From `first` on, `table` has an [entry] for each part. Each part has `stride` words of `factors`.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn take_debts(
    factors: &mut [u32],
    controls: &[f32],
    table: &[u32],
    first: usize,
    count: usize,
    stride: usize,
    #[comptime] team: Team,
) {
    let (first_job, end) = team_jobs(count.div_ceil(team.units), team);
    for job in first_job..end {
        let segment = job * team.units + member(team);
        if segment < count {
            let own = word(table, first + entry::COUNT * segment + entry::PART) * stride;
            let mut share = 0.0f32;
            if controls[control::HOLD] == 0.0 {
                share = take_debt(factors, own);
            }
            factors[own + factor::AVERAGE_MISSED] = u32::reinterpret(share);
        }
    }
}

#[cube]
fn move_rows<N: Size>(
    copies: &mut Words,
    weights: &Words,
    segment: &Segment,
    averaging: &Averaging,
    rows: &UnitRows,
    #[comptime] formats: Formats,
) {
    let in_average =
        Origin { slot: comptime!(formats.master.is_held() as u32), index: segment.average };
    let held = load::<N>(weights, &segment.weights, rows, formats.weights);
    let old = load::<N>(&*copies, &in_average, rows, Format::F32);
    let mut exact = held.row(0usize);
    if comptime!(formats.master.is_held()) {
        let loaded = load_master::<N>(&*copies, segment.master, rows, formats.master);
        let master = master_bits::<N>(&loaded, 0usize, formats.master);
        exact = exact_weights::<N>(held.bits(0usize), master, formats.master, formats.weights);
    }
    let mut new = Sequence::<Vector<u32, N>>::new();
    new.push(averaging.moved::<N>(
        old.bits(0usize),
        exact,
        exact,
        averaging.noise::<N>(rows, 0usize),
    ));
    store::<N>(copies, &in_average, rows, &new, Format::F32);
}

/// Moves the average of each segment of a table by the share that [`take_debts()`] found.
///
/// `copies` binds any master, and then the average. Each part has `stride` words of `factors`.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn move_averages<N: Size>(
    copies: &mut Words,
    weights: &Words,
    factors: &[u32],
    words: &[u32],
    tiles: &Tiles,
    stretch: &Stretch,
    stride: usize,
    #[comptime] formats: Formats,
    #[comptime] team: Team,
) {
    let lanes = N::value();
    let burst = comptime!(Burst::new(team, 1));
    let width = comptime!(burst.positions(lanes));
    let (first_job, end) = team_jobs(tiles.count, team);
    for job in first_job..end {
        let segment = Segment::in_stretch(words, tiles, stretch, job);
        let own = segment.part * stride;
        let share = f32::reinterpret(factors[own + factor::AVERAGE_MISSED]);
        if share != 0.0 {
            // The update counts a part's own steps up from 1, so counting down gives other noise.
            let step = u32::MAX - factors[own + factor::CLOCK + clock::STEPS];
            let noise = Noise::new(segment.key_low, segment.key_high, step);
            let seed = seed_of(&noise, segment.tiles_before);
            let averaging = Averaging { missed: 0.0f32, rate: share, seed };
            let weights = weights.for_slot(segment.weights.slot, words);
            let span = &segment.span;
            for first in range_stepped(segment.tile * TILE, span.tile_end(segment.tile), width) {
                if span.is_whole(first, width) {
                    let rows = UnitRows::new(span, first, member(team), burst, true);
                    move_rows::<N>(copies, &weights, &segment, &averaging, &rows, formats);
                } else {
                    let rows = UnitRows::new(span, first, member(team), burst, false);
                    move_rows::<N>(copies, &weights, &segment, &averaging, &rows, formats);
                }
            }
        }
    }
}
