//! Loads and stores of a few rows, from one of several bound allocations.

use cubecl::prelude::*;

use crate::format::{Format, UPPER_HALF, widen};
use crate::slots::{Slots, choose};
use crate::walk::{Burst, Span, Team};

/// The allocations of one argument, as 32-bit words. One of the two lists is empty.
#[derive(CubeType, CubeLaunch)]
pub struct Words {
    plain: Slots<u32>,
    /// For 16-bit arrays that are written, and in which a word may have two writers.
    atomic: Slots<Atomic<u32>>,
}

#[cube]
impl Words {
    /// The number of allocations.
    pub fn count(&self) -> comptime_type!(usize) {
        comptime!(self.plain.len() + self.atomic.len())
    }

    /// `slot` must be a constant, here and below.
    pub fn word(&self, slot: usize, index: usize) -> u32 {
        if comptime!(self.atomic.len() == 0) {
            self.plain.index(slot)[index]
        } else {
            self.atomic.index(slot)[index].load()
        }
    }

    pub fn set_word(&mut self, slot: usize, index: usize, word: u32) {
        if comptime!(self.atomic.len() == 0) {
            self.plain.index_mut(slot)[index] = word;
        } else {
            self.atomic.index_mut(slot)[index].store(word);
        }
    }

    /// Sets 16-bit element `index` to the upper half of `bits`. Its neighbour's bits are left alone.
    fn set_half(&mut self, slot: usize, index: usize, bits: u32) {
        let shift = (index % 2) as u32 * 16;
        let old = self.word(slot, index / 2);
        let change = (((old >> shift) ^ (bits >> 16)) & 0xffff) << shift;
        if comptime!(self.atomic.len() == 0) {
            self.plain.index_mut(slot)[index / 2] = old ^ change;
        } else {
            self.atomic.index_mut(slot)[index / 2].fetch_xor(change);
        }
    }
}

/// Vector number `index` of an allocation.
#[cube]
pub fn load_vector<N: Size>(
    words: &Words,
    slot: usize,
    index: usize,
    #[comptime] team: Team,
) -> Vector<u32, N> {
    let mut vector = Vector::<u32, N>::zeroed();
    if comptime!(team.vector_access && words.atomic.len() == 0) {
        vector = words.plain.index(slot).as_vectorized().with_vector_size::<N>()[index];
    } else {
        let lanes = N::value();
        #[unroll]
        for lane in 0..lanes {
            vector.insert(lane, words.word(slot, index * lanes + lane));
        }
    }
    vector
}

#[cube]
pub fn store_vector<N: Size>(
    words: &mut Words,
    slot: usize,
    index: usize,
    vector: Vector<u32, N>,
    #[comptime] team: Team,
) {
    if comptime!(team.vector_access && words.atomic.len() == 0) {
        words.plain.index_mut(slot).as_vectorized_mut().with_vector_size_mut::<N>()[index] = vector;
    } else {
        let lanes = N::value();
        #[unroll]
        for lane in 0..lanes {
            words.set_word(slot, index * lanes + lane, vector.extract(lane));
        }
    }
}

/// Where a segment lies in one array.
#[derive(CubeType, CubeLaunch, Clone, Copy)]
pub struct Place {
    /// Which of the allocations.
    pub slot: u32,
    /// The index of the span's position 0.
    pub origin: usize,
}

/// One unit's vectors in one burst of a segment.
#[derive(CubeType, Clone, Copy)]
pub struct Rows {
    pub span: Span,
    /// The burst's first position.
    pub first: usize,
    pub unit: usize,
    #[cube(comptime)]
    pub burst: Burst,
    /// Whether [`Span::is_whole`] holds for the burst.
    #[cube(comptime)]
    pub whole: bool,
}

#[cube]
impl Rows {
    pub fn new(
        span: &Span,
        first: usize,
        unit: usize,
        #[comptime] burst: Burst,
        #[comptime] whole: bool,
    ) -> Rows {
        let span = Span { start: span.start, end: span.end, aligned: span.aligned };
        Rows { span, first, unit, burst, whole }
    }

    /// The position of a lane that is moved as a scalar, where `index` counts the lanes of all rows. If all
    /// arrays are f32, neighbouring units take neighbouring elements, so that each instruction still covers
    /// whole cache lines.
    fn position(&self, #[comptime] lanes: usize, index: usize) -> usize {
        let units = comptime!(self.burst.units);
        if comptime!(self.burst.team.narrow) {
            self.first + (index / lanes * units + self.unit) * lanes + index % lanes
        } else {
            self.first + index * units + self.unit
        }
    }

    fn holds(&self, position: usize) -> bool {
        position >= self.span.start && position < self.span.end
    }

    /// `value`, with 0 in the lanes of row number `row` that lie outside the span.
    pub fn masked<N: Size>(&self, #[comptime] row: usize, value: Vector<f32, N>) -> Vector<f32, N> {
        let (lanes, mut masked) = (N::value(), value);
        #[unroll]
        for lane in 0..comptime!(if self.whole { 0 } else { lanes }) {
            let inside = self.holds(self.position(lanes, row * lanes + lane));
            masked.insert(lane, select(inside, value.extract(lane), 0.0f32));
        }
        masked
    }
}

/// What [`load()`] fetched. Nothing has waited for it yet, so that more loads can follow at once.
#[derive(CubeType)]
pub struct Loaded<N: Size> {
    rows: Sequence<Vector<u32, N>>,
    /// In place of `rows`: four 16-bit elements for each.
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

    /// Makes a [copy](Self::copied) one of `other`.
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
    at: &Place,
    rows: &Rows,
    #[comptime] format: Format,
) -> Loaded<N> {
    let (lanes, slots) = (N::value(), words.count());
    let burst = comptime!(rows.burst);
    let paired = comptime!(rows.whole && format != Format::F32);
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

    if comptime!(rows.whole) {
        let first = (at.origin + rows.first) / lanes + rows.unit;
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
                        vector.insert(lane, words.word(slot, at.origin + position));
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

/// The loops of a burst that is not whole end at a position, so that no compiler unrolls them: the
/// registers that this rare path would then take cost the whole kernel its occupancy.
#[cube]
fn load_guarded<N: Size>(
    vectors: &mut Sequence<Vector<u32, N>>,
    words: &Words,
    at: &Place,
    rows: &Rows,
    #[comptime] format: Format,
) {
    let (lanes, slots) = (N::value(), words.count());
    let mut lane_numbers = Vector::<u32, N>::zeroed();
    #[unroll]
    for lane in 0..lanes {
        lane_numbers.insert(lane, lane as u32);
    }
    let mut index = 0usize;
    while index < comptime!(rows.burst.rows * lanes) && rows.position(lanes, index) < rows.span.end
    {
        let position = rows.position(lanes, index);
        if position >= rows.span.start {
            let element = at.origin + position;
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

/// Writes this unit's vectors of `rows`, from their `bits`. Memory outside the span keeps its own.
#[cube]
pub fn store<N: Size>(
    words: &mut Words,
    at: &Place,
    rows: &Rows,
    bits: &Sequence<Vector<u32, N>>,
    #[comptime] format: Format,
) {
    let (lanes, slots) = (N::value(), words.count());
    let burst = comptime!(rows.burst);
    if comptime!(rows.whole) {
        let mut pairs = Sequence::<Vector<u32, Const<2>>>::new();
        #[unroll]
        for row in 0..comptime!(if format == Format::F32 { 0 } else { burst.rows }) {
            pairs.push(paired(bits[row]));
        }
        let first = (at.origin + rows.first) / lanes + rows.unit;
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
                        words.set_word(slot, at.origin + position, bits[row].extract(lane));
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
    at: &Place,
    rows: &Rows,
    bits: &Sequence<Vector<u32, N>>,
    #[comptime] format: Format,
) {
    let (lanes, slots) = (N::value(), words.count());
    let mut index = 0usize;
    while index < comptime!(rows.burst.rows * lanes) && rows.position(lanes, index) < rows.span.end
    {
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
                    words.set_word(slot, at.origin + position, word);
                } else {
                    words.set_half(slot, at.origin + position, word);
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
        let (low, high) =
            (bits.extract(comptime!(2 * word)), bits.extract(comptime!(2 * word + 1)));
        pairs.insert(word, low >> 16 | high & UPPER_HALF);
    }
    pairs
}
