//! Loads and stores of a few rows, from one of several bound allocations.

use cubecl::prelude::*;

use crate::number::format::{Format, UPPER_HALF, widen};
use crate::number::lanes::LaneOrder;
use crate::tile::rows::UnitRows;
use crate::tile::slots::choose;
use crate::tile::walk::WIDE_LANES;
use crate::tile::words::{Words, load_run, load_vector, store_run, store_vector};

/// The words of a wide vector of 16-bit elements.
type WidePairs = Const<{ WIDE_LANES / 2 }>;

/// The words of a CPU's cache line.
const LINE_WORDS: usize = 16;

/// Where a segment lies in one array.
#[derive(CubeType, CubeLaunch, Clone, Copy)]
pub struct Origin {
    /// Which of the bound allocations.
    pub slot: u32,
    /// The index of the span's position 0.
    pub index: usize,
}

/// What [`load()`] fetched. No instruction has used the values yet, so more loads can start without a wait.
#[derive(CubeType)]
pub struct Loaded<N: Size> {
    rows: Sequence<Vector<u32, N>>,
    /// Used in place of `rows` for a whole burst of 16-bit elements: each row's four elements, in two words.
    pairs: Sequence<Vector<u32, Const<2>>>,
    #[cube(comptime)]
    format: Format,
}

#[cube]
impl<N: Size> Loaded<N> {
    /// One vector of words, as a row of its own.
    pub fn of_words(words: Vector<u32, N>) -> Loaded<N> {
        let mut rows = Sequence::<Vector<u32, N>>::new();
        rows.push(words);
        Loaded::<N>::of_rows(rows)
    }

    pub fn of_rows(rows: Sequence<Vector<u32, N>>) -> Loaded<N> {
        Loaded::<N> { rows, pairs: Sequence::new(), format: comptime!(Format::F32) }
    }

    /// A copy, in variables of its own.
    pub fn copied(&self) -> Loaded<N> {
        Loaded::<N> {
            rows: variables(&self.rows),
            pairs: variables(&self.pairs),
            format: comptime!(self.format),
        }
    }

    /// Overwrites these values with those of `other`. `self` must come from `copied`.
    pub fn replace(&mut self, other: &Loaded<N>) {
        #[unroll]
        for row in 0..self.rows.len() {
            self.rows[row] = other.rows[row];
        }
        #[unroll]
        for row in 0..self.pairs.len() {
            self.pairs[row] = other.pairs[row];
        }
    }

    /// The elements of row number `row`, as [`widen()`] takes them. Lanes outside the span are 0.
    pub fn bits(&self, #[comptime] row: usize) -> Vector<u32, N> {
        let mut bits = Vector::<u32, N>::zeroed();
        if comptime!(self.pairs.len() == 0) {
            bits = self.rows[row];
        } else {
            #[unroll]
            for word in 0..2usize {
                let pair = self.pairs[row].extract(word);
                bits.insert(comptime!(2 * word), pair << 16);
                bits.insert(comptime!(2 * word + 1), pair & UPPER_HALF);
            }
        }
        bits
    }

    pub fn row(&self, #[comptime] row: usize) -> Vector<f32, N> {
        widen(self.bits(row), self.format)
    }
}

#[cube]
#[allow(unused_mut, reason = "CubeCL makes a variable only of a `mut` binding")]
fn variables<N: Size>(values: &Sequence<Vector<u32, N>>) -> Sequence<Vector<u32, N>> {
    let mut variables = Sequence::<Vector<u32, N>>::new();
    #[unroll]
    for index in 0..values.len() {
        let mut variable = values[index];
        variables.push(variable);
    }
    variables
}

/// Starts to load this unit's vectors of `rows`.
#[cube]
#[allow(unused_mut, reason = "CubeCL makes a variable only of a `mut` binding")]
pub fn load<N: Size>(
    words: &Words,
    at: &Origin,
    rows: &UnitRows,
    #[comptime] format: Format,
) -> Loaded<N> {
    let lanes = N::value();
    let slots = words.count();
    let burst = comptime!(rows.burst);
    let is_wide = comptime!(rows.whole && burst.is_wide(lanes));
    let paired = comptime!(rows.whole && format != Format::F32 && !is_wide);
    let mut vectors = Sequence::<Vector<u32, N>>::new();
    let mut pairs = Sequence::<Vector<u32, Const<2>>>::new();
    #[unroll]
    for _ in 0..burst.rows {
        if comptime!(paired) {
            let mut pair = Vector::<u32, Const<2>>::zeroed();
            pairs.push(pair);
        } else {
            let mut vector = Vector::<u32, N>::zeroed();
            vectors.push(vector);
        }
    }

    if comptime!(is_wide) {
        choose(at.slot, slots, |slot| {
            #[unroll]
            for row in 0..burst.rows {
                let first = at.index + rows.position(lanes, row * lanes);
                vectors[row] = load_wide::<N>(words, slot, first, format, burst.order);
            }
        });
    } else if comptime!(rows.whole) {
        let first = (at.index + rows.first) / lanes + rows.unit;
        choose(at.slot, slots, |slot| {
            #[unroll]
            for row in 0..burst.rows {
                let index = first + comptime!(row * burst.units);
                if comptime!(paired) {
                    pairs[row] = load_vector::<Const<2>>(words, slot, index, burst.team);
                } else if comptime!(burst.team.adjacent_lanes()) {
                    vectors[row] = load_vector::<N>(words, slot, index, burst.team);
                } else {
                    let mut vector = Vector::<u32, N>::zeroed();
                    #[unroll]
                    for lane in 0..lanes {
                        let position = rows.position(lanes, row * lanes + lane);
                        vector.insert(lane, words.word(slot, at.index + position));
                    }
                    vectors[row] = vector;
                }
            }
        });
    } else {
        load_guarded::<N>(&mut vectors, words, at, rows, format);
    }
    Loaded::<N> { rows: vectors, pairs, format }
}

/// Asks the CPU for the cache lines of `count` positions from `first` on.
#[cube]
pub fn prefetch(
    words: &Words,
    at: &Origin,
    first: usize,
    #[comptime] count: usize,
    #[comptime] format: Format,
) {
    let in_word = comptime!(if format == Format::F32 { 1usize } else { 2usize });
    choose(at.slot, words.count(), |slot| {
        #[unroll]
        for line in 0..comptime!(count / in_word / LINE_WORDS) {
            words.prefetch(slot, (at.index + first) / in_word + line * LINE_WORDS);
        }
    });
}

/// The [bits](Loaded::bits) of the elements from `first` on. Only the CPU goes wide, and it has 16-bit integers.
#[cube]
fn load_wide<N: Size>(
    words: &Words,
    slot: usize,
    first: usize,
    #[comptime] format: Format,
    #[comptime] order: LaneOrder,
) -> Vector<u32, N> {
    if comptime!(format == Format::F32) {
        load_run::<N>(words, slot, first)
    } else if comptime!(order == LaneOrder::EvensFirst) {
        let pairs = load_run::<WidePairs>(words, slot, first / 2);
        let evens = pairs << Vector::new(16);
        let odds = pairs & Vector::new(UPPER_HALF);
        let mut bits = Vector::<u32, N>::zeroed();
        #[unroll]
        for word in 0..WIDE_LANES / 2 {
            bits.insert(word, evens.extract(word));
            bits.insert(comptime!(WIDE_LANES / 2 + word), odds.extract(word));
        }
        bits
    } else {
        let halves = Vector::<u16, N>::reinterpret(load_run::<WidePairs>(words, slot, first / 2));
        Vector::<u32, N>::cast_from(halves) << Vector::new(16)
    }
}

#[cube]
fn store_wide<N: Size>(
    words: &mut Words,
    slot: usize,
    first: usize,
    bits: Vector<u32, N>,
    #[comptime] format: Format,
    #[comptime] order: LaneOrder,
) {
    if comptime!(format == Format::F32) {
        store_run::<N>(words, slot, first, bits);
    } else if comptime!(order == LaneOrder::EvensFirst) {
        let mut evens = Vector::<u32, WidePairs>::zeroed();
        let mut odds = Vector::<u32, WidePairs>::zeroed();
        #[unroll]
        for word in 0..WIDE_LANES / 2 {
            evens.insert(word, bits.extract(word));
            odds.insert(word, bits.extract(comptime!(WIDE_LANES / 2 + word)));
        }
        let pairs = evens >> Vector::new(16) | odds & Vector::new(UPPER_HALF);
        store_run::<WidePairs>(words, slot, first / 2, pairs);
    } else {
        let halves = Vector::<u16, N>::cast_from(bits >> Vector::new(16));
        store_run::<WidePairs>(
            words,
            slot,
            first / 2,
            Vector::<u32, WidePairs>::reinterpret(halves),
        );
    }
}

/// Loads a burst that is not whole. The loop's end is known only at run time, so that no compiler unrolls it.
/// Unrolled, this rare path would take enough registers to lower the whole kernel's occupancy.
#[cube]
fn load_guarded<N: Size>(
    vectors: &mut Sequence<Vector<u32, N>>,
    words: &Words,
    at: &Origin,
    rows: &UnitRows,
    #[comptime] format: Format,
) {
    let lanes = N::value();
    let slots = words.count();
    let mut lane_numbers = Vector::<u32, N>::zeroed();
    #[unroll]
    for lane in 0..lanes {
        lane_numbers.insert(lane, lane as u32);
    }
    let mut index = 0usize;
    while rows.reaches(lanes, index) {
        let position = rows.position(lanes, index);
        if position >= rows.span.start {
            let element = at.index + position;
            let place = if comptime!(format == Format::F32) { element } else { element / 2 };
            let mut word = 0u32;
            choose(at.slot, slots, |slot| {
                word = words.word(slot, place);
            });
            if comptime!(format != Format::F32) {
                word = select(element % 2 == 1, word & UPPER_HALF, word << 16);
            }
            #[unroll]
            for row in 0..vectors.len() {
                let here = lane_numbers.equal(&Vector::new(index as u32 - (row * lanes) as u32));
                vectors[row] = select_many(here, Vector::new(word), vectors[row]);
            }
        }
        index += 1;
    }
}

/// Writes this unit's vectors of `rows`, from their `bits`. Memory outside the span is left alone.
#[cube]
pub fn store<N: Size>(
    words: &mut Words,
    at: &Origin,
    rows: &UnitRows,
    bits: &Sequence<Vector<u32, N>>,
    #[comptime] format: Format,
) {
    let lanes = N::value();
    let slots = words.count();
    let burst = comptime!(rows.burst);
    if comptime!(rows.whole && burst.is_wide(lanes)) {
        choose(at.slot, slots, |slot| {
            #[unroll]
            for row in 0..burst.rows {
                let first = at.index + rows.position(lanes, row * lanes);
                store_wide::<N>(words, slot, first, bits[row], format, burst.order);
            }
        });
    } else if comptime!(rows.whole) {
        let mut pairs = Sequence::<Vector<u32, Const<2>>>::new();
        #[unroll]
        for row in 0..comptime!(if format == Format::F32 { 0 } else { burst.rows }) {
            pairs.push(paired(bits[row]));
        }
        let first = (at.index + rows.first) / lanes + rows.unit;
        choose(at.slot, slots, |slot| {
            #[unroll]
            for row in 0..burst.rows {
                let index = first + comptime!(row * burst.units);
                if comptime!(format != Format::F32) {
                    store_vector::<Const<2>>(words, slot, index, pairs[row], burst.team);
                } else if comptime!(burst.team.adjacent_lanes()) {
                    store_vector::<N>(words, slot, index, bits[row], burst.team);
                } else {
                    #[unroll]
                    for lane in 0..lanes {
                        let position = rows.position(lanes, row * lanes + lane);
                        words.set_word(slot, at.index + position, bits[row].extract(lane));
                    }
                }
            }
        });
    } else {
        store_guarded::<N>(words, at, rows, bits, format);
    }
}

#[cube]
fn store_guarded<N: Size>(
    words: &mut Words,
    at: &Origin,
    rows: &UnitRows,
    bits: &Sequence<Vector<u32, N>>,
    #[comptime] format: Format,
) {
    let lanes = N::value();
    let slots = words.count();
    let mut index = 0usize;
    while rows.reaches(lanes, index) {
        let position = rows.position(lanes, index);
        if position >= rows.span.start {
            let mut vector = bits[0];
            #[unroll]
            for row in 1..bits.len() {
                vector = select(index / lanes == row, bits[row], vector);
            }
            let word = vector.extract_dynamic(index % lanes);
            choose(at.slot, slots, |slot| {
                if comptime!(format == Format::F32) {
                    words.set_word(slot, at.index + position, word);
                } else {
                    words.set_half(slot, at.index + position, word);
                }
            });
        }
        index += 1;
    }
}

/// The upper halves of four lanes, in two words.
#[cube]
fn paired<N: Size>(bits: Vector<u32, N>) -> Vector<u32, Const<2>> {
    let mut pairs = Vector::<u32, Const<2>>::zeroed();
    #[unroll]
    for word in 0..2usize {
        let low = bits.extract(comptime!(2 * word));
        let high = bits.extract(comptime!(2 * word + 1));
        pairs.insert(word, low >> 16 | high & UPPER_HALF);
    }
    pairs
}
