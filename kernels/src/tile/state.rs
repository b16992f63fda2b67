//! A rule's state arrays, as one unit loads and stores them over one tile.
//!
//! In 8 bits, a [block](blocks) is the 16 elements that one unit holds of a burst, so no unit waits for
//! another. Each tile of such an array has a word of headers for each unit, and then four words of codes for
//! each unit and burst. Byte `r` of a block's word `l` is the code of lane `l` in row `r`.

use cubecl::prelude::*;

use crate::number::blocks::{self, Code, FINE};
use crate::number::format::{Format, bf16_moment, bits_of, float_of};
use crate::number::noise::draw;
use crate::tile::memory::{Loaded, Origin, load, store};
use crate::tile::rows::UnitRows;
use crate::tile::walk::{NARROW_BURST, NARROW_UNITS, TILE};
use crate::tile::words::{Words, load_vector, store_vector};

/// How state arrays hold their numbers. Those that round do so stochastically, since the change that a
/// slow decay makes in a step is far below their spacing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StateFormat {
    F32,
    Bf16,
    /// With the code of each array. See [`blocks`].
    Blocks(&'static [Code]),
}

impl StateFormat {
    pub fn in_blocks(self) -> bool {
        matches!(self, Self::Blocks(_))
    }

    fn code(self, array: usize) -> Code {
        match self {
            Self::Blocks(codes) => codes[array],
            _ => Code::Signed,
        }
    }

    fn format(self) -> Format {
        if self == Self::Bf16 { Format::Bf16 } else { Format::F32 }
    }
}

#[derive(CubeType)]
pub struct State {
    origins: Sequence<usize>,
    /// In blocks: the unit's word of headers in each array.
    headers: Sequence<u32>,
    #[cube(comptime)]
    storage: StateFormat,
}

const INFINITY: u32 = f32::INFINITY.to_bits();

/// Words in a whole tile of an 8-bit array.
pub const TILE_WORDS: usize = NARROW_UNITS + TILE / 4;

/// The index of the word with a unit's headers in tile number `tile`. Byte `b` is that of burst `b`.
#[cube]
pub fn headers_index(tile: usize, unit: usize) -> usize {
    tile * TILE_WORDS + unit
}

/// The index of the first word of codes of the burst that begins at position `first`.
#[cube]
pub fn codes_index(first: usize) -> usize {
    first / TILE * TILE_WORDS + NARROW_UNITS + first % TILE / NARROW_BURST * (NARROW_BURST / 4)
}

/// Where a burst's header lies in its word.
#[cube]
fn header_shift(rows: &UnitRows) -> u32 {
    (rows.first % TILE / NARROW_BURST) as u32 * 8
}

#[cube]
impl State {
    /// The state of one unit in tile number `tile` of a segment, which begins at `at` in each of `arrays`.
    pub fn open(
        arrays: &Words,
        at: &Sequence<usize>,
        tile: usize,
        unit: usize,
        #[comptime] storage: StateFormat,
    ) -> State {
        let mut origins = Sequence::<usize>::new();
        let mut headers = Sequence::<u32>::new();
        #[unroll]
        for array in 0..at.len() {
            origins.push(at[array]);
            if comptime!(storage.in_blocks()) {
                #[allow(unused_mut, reason = "CubeCL makes a variable only of a `mut` binding")]
                let mut word = arrays.word(array, at[array] + headers_index(tile, unit));
                headers.push(word);
            }
        }
        State { origins, headers, storage }
    }

    pub fn close(&self, arrays: &mut Words, tile: usize, unit: usize) {
        #[unroll]
        for array in 0..self.headers.len() {
            let index = self.origins[array] + headers_index(tile, unit);
            arrays.set_word(array, index, self.headers[array]);
        }
    }

    fn origin(&self, #[comptime] array: usize) -> Origin {
        Origin { slot: comptime!(array as u32), index: self.origins[array] }
    }

    /// The index of the vector that holds this unit's codes.
    fn vector_of_codes(&self, rows: &UnitRows, #[comptime] array: usize) -> usize {
        (self.origins[array] + codes_index(rows.first)) / 4 + rows.unit
    }

    /// Starts to load a burst of each array, and appends them to `loaded`.
    pub fn fetch<N: Size>(
        &self,
        arrays: &Words,
        rows: &UnitRows,
        loaded: &mut Sequence<Loaded<N>>,
    ) {
        #[unroll]
        for array in 0..self.origins.len() {
            if comptime!(self.storage.in_blocks()) {
                let index = self.vector_of_codes(rows, array);
                let codes = load_vector::<N>(arrays, array, index, comptime!(rows.burst.team));
                loaded.push(Loaded::<N>::of_words(codes));
            } else {
                loaded.push(load::<N>(
                    arrays,
                    &self.origin(array),
                    rows,
                    comptime!(self.storage.format()),
                ));
            }
        }
    }

    /// Row number `row` of each array, as variables. `loaded` begins with what was fetched.
    pub fn values<N: Size>(
        &self,
        loaded: &Sequence<Loaded<N>>,
        rows: &UnitRows,
        #[comptime] row: usize,
    ) -> Sequence<Vector<f32, N>> {
        let mut values = Sequence::<Vector<f32, N>>::new();
        #[unroll]
        for array in 0..self.origins.len() {
            #[allow(unused_mut, reason = "CubeCL makes a variable only of a `mut` binding")]
            let mut value = if comptime!(self.storage.in_blocks()) {
                let header = (self.headers[array] >> header_shift(rows)) & 0xff;
                blocks::decode::<N>(
                    loaded[array].bits(0usize),
                    header,
                    row,
                    comptime!(self.storage.code(array)),
                )
            } else {
                loaded[array].row(row)
            };
            values.push(value);
        }
        values
    }

    /// `values` has each array's vector for the first row, then for the second, and so on. The first
    /// draws of `hash`, one for each row, are left to the weights.
    pub fn store<N: Size>(
        &mut self,
        arrays: &mut Words,
        rows: &UnitRows,
        values: &Sequence<Vector<f32, N>>,
        hash: u32,
    ) {
        if comptime!(self.storage.in_blocks()) {
            self.store_blocks::<N>(arrays, rows, values, hash);
        } else {
            let (count, height) = (self.origins.len(), comptime!(rows.burst.rows));
            #[unroll]
            for array in 0..count {
                let mut bits = Sequence::<Vector<u32, N>>::new();
                #[unroll]
                for row in 0..height {
                    let value = values[comptime!(row * count + array)];
                    if comptime!(self.storage == StateFormat::Bf16) {
                        let noise = draw::<N>(hash, comptime!((array + 1) * height + row));
                        bits.push(bf16_moment(value, noise));
                    } else {
                        bits.push(bits_of(value));
                    }
                }
                let format = comptime!(self.storage.format());
                store::<N>(arrays, &self.origin(array), rows, &bits, format);
            }
        }
    }

    fn store_blocks<N: Size>(
        &mut self,
        arrays: &mut Words,
        rows: &UnitRows,
        values: &Sequence<Vector<f32, N>>,
        hash: u32,
    ) {
        let count = self.origins.len();
        let mut own = Sequence::<Sequence<Vector<f32, N>>>::new();
        let mut largest = Sequence::<u32>::new();
        let mut spread = false;
        #[unroll]
        for array in 0..count {
            let code = comptime!(self.storage.code(array));
            let mut block = Sequence::<Vector<f32, N>>::new();
            #[unroll]
            for row in 0..comptime!(rows.burst.rows) {
                // What a rule makes of the padding must not move the block's window.
                block.push(rows.masked::<N>(row, values[comptime!(row * count + array)], 0.0f32));
            }
            largest.push(blocks::largest_of::<N>(&block, code));
            if comptime!(code == Code::Square) {
                // Nor is the padding a zero beside a spike.
                let mut padded = Sequence::<Vector<f32, N>>::new();
                #[unroll]
                for row in 0..block.len() {
                    padded.push(rows.masked::<N>(row, block[row], f32::MAX));
                }
                spread = spread || blocks::is_spread::<N>(&padded, largest[array]);
            }
            own.push(block);
        }
        if spread {
            self.store_coarse::<N>(arrays, rows, &own, hash);
        } else {
            self.store_on_grid::<N>(arrays, rows, &own, &largest, hash, false);
        }
    }

    /// Beside an infinite second moment, a first moment never moves its weight again. It is stored as 0, which
    /// leaves the window to its neighbours.
    fn store_coarse<N: Size>(
        &mut self,
        arrays: &mut Words,
        rows: &UnitRows,
        own: &Sequence<Sequence<Vector<f32, N>>>,
        hash: u32,
    ) {
        let count = self.origins.len();
        let mut kept = Sequence::<Sequence<Vector<f32, N>>>::new();
        let mut largest = Sequence::<u32>::new();
        #[unroll]
        for array in 0..count {
            let code = comptime!(self.storage.code(array));
            let mut block = Sequence::<Vector<f32, N>>::new();
            #[unroll]
            for row in 0..comptime!(rows.burst.rows) {
                let mut bits = bits_of(own.index(array)[row]);
                #[unroll]
                for other in 0..count {
                    if comptime!(code == Code::Signed && self.storage.code(other) == Code::Square) {
                        let overflowed =
                            bits_of(own.index(other)[row]).equal(&Vector::new(INFINITY));
                        bits = select_many(overflowed, Vector::zeroed(), bits);
                    }
                }
                block.push(float_of(bits));
            }
            largest.push(blocks::largest_of::<N>(&block, code));
            kept.push(block);
        }
        self.store_on_grid::<N>(arrays, rows, &kept, &largest, hash, true);
    }

    fn store_on_grid<N: Size>(
        &mut self,
        arrays: &mut Words,
        rows: &UnitRows,
        own: &Sequence<Sequence<Vector<f32, N>>>,
        largest: &Sequence<u32>,
        hash: u32,
        #[comptime] is_coarse: bool,
    ) {
        #[unroll]
        for array in 0..self.origins.len() {
            let first_draw = comptime!(rows.burst.rows * if is_coarse { 1 } else { array + 1 });
            let code = comptime!(self.storage.code(array));
            let grid = comptime!(if is_coarse { blocks::coarse(code) } else { FINE });
            let (codes, header) =
                blocks::encode::<N>(own.index(array), largest[array], hash, first_draw, code, grid);
            let index = self.vector_of_codes(rows, array);
            store_vector::<N>(arrays, array, index, codes, comptime!(rows.burst.team));
            let shift = header_shift(rows);
            self.headers[array] = self.headers[array] & !(0xffu32 << shift) | header << shift;
        }
    }
}
