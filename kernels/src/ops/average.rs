//! Puts the average of the weights in the place of the weights, and puts the weights back.
//!
//! A unit takes one word of the weights at a time, so no word has two writers.

use cubecl::prelude::*;

use crate::number::format::{Format, SIGN, UPPER_HALF, nearest, widen};
use crate::number::order::settled_one;
use crate::step::average::owed;
use crate::step::layout::clock;
use crate::tile::master::{Master, UPPER_BYTE, exact_weights};
use crate::tile::walk::{TILE, Team, member, team_jobs};
use crate::tile::words::Words;

/// One tensor's weights: `len` elements from index `first` on.
#[derive(CubeType, CubeLaunch)]
pub struct Run {
    pub first: usize,
    pub len: usize,
}

/// The elements that one word holds.
fn in_word(format: Format) -> usize {
    if format == Format::F32 { 1 } else { 2 }
}

/// The bits of element number `index`, given the word that holds it. A 16-bit number is returned
/// in the upper half.
#[cube]
fn element_of(word: u32, index: usize, #[comptime] format: Format) -> u32 {
    if comptime!(format == Format::F32) {
        word
    } else {
        select(index % 2 == 1, word & UPPER_HALF, word << 16)
    }
}

/// `word`, with `bits` for element number `index`.
#[cube]
fn with_element(word: u32, index: usize, bits: u32, #[comptime] format: Format) -> u32 {
    if comptime!(format == Format::F32) {
        bits
    } else {
        select(index % 2 == 1, word & 0xffff | bits & UPPER_HALF, word & UPPER_HALF | bits >> 16)
    }
}

#[cube]
fn number_of(bits: u32, #[comptime] format: Format) -> f32 {
    widen::<Const<1>>(Vector::new(bits), format).extract(0usize)
}

/// A tensor's master, which begins at index `origin`. If the tensor has none, nothing is bound.
#[derive(CubeType, CubeLaunch)]
pub struct BoundMaster {
    pub words: Words,
    pub origin: usize,
    #[cube(comptime)]
    pub kind: Master,
    /// The format of the tensor's weights.
    #[cube(comptime)]
    pub format: Format,
}

#[cube]
impl BoundMaster {
    /// The master's bits for element number `index`.
    fn bits(&self, index: usize) -> u32 {
        let place = self.origin + index;
        if comptime!(self.kind == Master::Split8) {
            let bytes = self.words.word(0, self.origin + index / 4);
            bytes << (24 - 8 * (index % 4) as u32) & UPPER_BYTE
        } else if comptime!(self.kind == Master::Split) {
            element_of(self.words.word(0, place / 2), place, comptime!(Format::Bf16))
        } else {
            self.words.word(0, place)
        }
    }

    /// What a step would take element number `index` to be, if its weight is `weight`.
    fn refine(&self, weight: f32, index: usize) -> f32 {
        let mut exact = weight;
        if comptime!(self.kind.is_held()) {
            let bits =
                nearest::<Const<1>>(Vector::new(weight), self.format) & Vector::new(UPPER_HALF);
            let held = Vector::new(self.bits(index));
            let joined = exact_weights::<Const<1>>(bits, held, self.kind, self.format);
            let is_a_weight = number_of(bits.extract(0usize), self.format) == weight;
            exact = select(is_a_weight, joined.extract(0usize), weight);
        }
        exact
    }
}

/// Replaces each number of `out` by the nearest to its average, which begins at index `origin`. A
/// number whose average has not started stays.
///
/// The average's clock begins at `clock_origin` in `factors`. What the average owes is taken from
/// `weights`, from `weights_origin` on. If no `weights` are bound, `out` holds them.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn write_average(
    out: &mut [u32],
    average: &[u32],
    weights: &Words,
    master: &BoundMaster,
    factors: &[u32],
    run: &Run,
    origin: usize,
    weights_origin: usize,
    clock_origin: usize,
    tiles: usize,
    #[comptime] format: Format,
    #[comptime] weights_format: Format,
    #[comptime] team: Team,
) {
    let per_word = comptime!(in_word(format));
    let weights_per_word = comptime!(in_word(weights_format));
    let bound_weights = weights.count();
    let end_word = (run.first + run.len).div_ceil(per_word);
    let (first, end) = team_jobs(tiles, team);
    for tile in first..end {
        let missed = owed(factors, clock_origin, factors[clock_origin + clock::RUN_LEN]);
        let start = run.first / per_word + tile * TILE;
        for index in
            range_stepped(start + member(team), min(start + TILE, end_word), comptime!(team.units))
        {
            let mut word = out[index];
            #[unroll]
            for half in 0..per_word {
                let element = index * per_word + half;
                if element >= run.first && element < run.first + run.len {
                    let bits = average[origin + (element - run.first)];
                    let weight = if comptime!(bound_weights == 0) {
                        number_of(element_of(word, element, format), format)
                    } else {
                        let place = weights_origin + (element - run.first);
                        let held = weights.word(0, place / weights_per_word);
                        number_of(element_of(held, place, weights_format), weights_format)
                    };
                    let weight = master.refine(weight, element - run.first);
                    let stored = f32::reinterpret(bits);
                    let moved = stored + settled_one(missed * (weight - stored));
                    let number =
                        select(missed == 0.0, stored, select(missed >= 1.0, weight, moved));
                    let rounded = nearest::<Const<1>>(Vector::new(number), format).extract(0usize);
                    word = select(bits == 0, word, with_element(word, element, rounded, format));
                }
            }
            out[index] = word;
        }
    }
}

/// Moves the average in `run` by all that it owes, which it takes from `weights`, from
/// `weights_origin` on. An average that has not started begins at the weights. The average's clock
/// begins at `clock_origin` in `factors`.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn pay_debt(
    average: &mut [u32],
    weights: &[u32],
    master: &BoundMaster,
    factors: &[u32],
    run: &Run,
    weights_origin: usize,
    clock_origin: usize,
    tiles: usize,
    #[comptime] weights_format: Format,
    #[comptime] team: Team,
) {
    let per_word = comptime!(in_word(weights_format));
    let (first, end) = team_jobs(tiles, team);
    for tile in first..end {
        let missed = owed(factors, clock_origin, factors[clock_origin + clock::RUN_LEN]);
        let start = tile * TILE;
        let stop = select(missed == 0.0, start, min(start + TILE, run.len));
        for index in range_stepped(start + member(team), stop, comptime!(team.units)) {
            let place = weights_origin + index;
            let held = element_of(weights[place / per_word], place, weights_format);
            let weight = master.refine(number_of(held, weights_format), index);
            let bits = average[run.first + index];
            let stored = f32::reinterpret(bits);
            let moved = stored + settled_one(missed * (weight - stored));
            let new = u32::reinterpret(select(bits == 0 || missed >= 1.0, weight, moved));
            // All zero bits would mean that the average has not started.
            average[run.first + index] = select(new == 0, SIGN, new);
        }
    }
}

/// Replaces each weight by its number in `source`, which begins at index `origin`. If `marks` binds
/// an array, and its word number `mark` is not 0, the weights stay.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn copy_weights(
    weights: &mut [u32],
    source: &[u32],
    marks: &Words,
    run: &Run,
    origin: usize,
    mark: usize,
    tiles: usize,
    #[comptime] format: Format,
    #[comptime] team: Team,
) {
    let per_word = comptime!(in_word(format));
    let bound_marks = marks.count();
    let (first, end) = team_jobs(tiles, team);
    for tile in first..end {
        let mut end_word = (run.first + run.len).div_ceil(per_word);
        if comptime!(bound_marks != 0) {
            end_word = select(marks.word(0, mark) == 0, end_word, 0);
        }
        let start = run.first / per_word + tile * TILE;
        for index in
            range_stepped(start + member(team), min(start + TILE, end_word), comptime!(team.units))
        {
            let mut word = weights[index];
            #[unroll]
            for half in 0..per_word {
                let element = index * per_word + half;
                if element >= run.first && element < run.first + run.len {
                    let place = origin + (element - run.first);
                    let bits = element_of(source[place / per_word], place, format);
                    word = with_element(word, element, bits, format);
                }
            }
            weights[index] = word;
        }
    }
}

/// Sets word number `mark` of `marks` to 1 if any weight has other bits than its number in
/// `expected`, which begins at index `origin`. All units that write, write the same value.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn mark_change(
    marks: &mut [u32],
    weights: &[u32],
    expected: &[u32],
    run: &Run,
    origin: usize,
    mark: usize,
    tiles: usize,
    #[comptime] format: Format,
    #[comptime] team: Team,
) {
    let per_word = comptime!(in_word(format));
    let (first, end) = team_jobs(tiles, team);
    for tile in first..end {
        let start = tile * TILE;
        for index in
            range_stepped(start + member(team), min(start + TILE, run.len), comptime!(team.units))
        {
            let place = run.first + index;
            let other = origin + index;
            let found = element_of(weights[place / per_word], place, format);
            if found != element_of(expected[other / per_word], other, format) {
                marks[mark] = 1;
            }
        }
    }
}
