//! A rule's state arrays, as one unit loads and stores them over one tile.
//!
//! In 8 bits, a [block](blocks) is the 16 elements that one unit holds of a burst, so no unit waits for
//! another. Each tile of such an array has a word of headers for each unit, and then four words of codes for
//! each unit and burst. Byte `r` of a block's word `l` is the code of lane `l` in row `r`.

use cubecl::prelude::*;

use crate::number::blocks::{self, Code, FINE};
use crate::number::format::{Format, INFINITE, are_ordinary, bf16_moment, bits_of, float_of};
use crate::number::noise::draw;
use crate::tile::memory::{Loaded, Origin, load, store};
use crate::tile::rows::UnitRows;
use crate::tile::walk::{NARROW_BURST, NARROW_ROWS, NARROW_UNITS, TILE};
use crate::tile::words::{Words, load_run, load_vector, store_run, store_vector};

/// How state arrays hold their numbers. The 16-bit and 8-bit formats round stochastically, since a slow decay
/// changes a number by far less than their spacing in one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StateFormat {
    F32,
    Bf16,
    /// 8-bit blocks, with the code of each array. See [`blocks`].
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
    /// With 8-bit state, the words of headers in the first array, then those in the second, and so on.
    headers: Sequence<u32>,
    /// The blocks that lie side by side in a vector. Each has a word of headers.
    #[cube(comptime)]
    blocks: usize,
    #[cube(comptime)]
    storage: StateFormat,
}

/// Words in a whole tile of an 8-bit array.
pub const TILE_WORDS: usize = NARROW_UNITS + TILE / 4;

/// The index of the word with a unit's headers in tile number `tile`. Byte `b` is the header of burst `b`.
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
        #[comptime] blocks: usize,
        #[comptime] storage: StateFormat,
    ) -> State {
        let mut origins = Sequence::<usize>::new();
        let mut headers = Sequence::<u32>::new();
        #[unroll]
        for array in 0..at.len() {
            origins.push(at[array]);
            #[unroll]
            for block in 0..comptime!(if storage.in_blocks() { blocks } else { 0 }) {
                #[allow(unused_mut, reason = "CubeCL makes a variable only of a `mut` binding")]
                let mut word =
                    arrays.word(array, at[array] + headers_index(tile, unit * blocks + block));
                headers.push(word);
            }
        }
        State { origins, headers, blocks, storage }
    }

    pub fn close(&self, arrays: &mut Words, tile: usize, unit: usize) {
        #[unroll]
        for word in 0..self.headers.len() {
            let blocks = comptime!(self.blocks);
            let array = comptime!(word / blocks);
            let block = comptime!(word % blocks);
            let index = self.origins[array] + headers_index(tile, unit * blocks + block);
            arrays.set_word(array, index, self.headers[word]);
        }
    }

    fn origin(&self, #[comptime] array: usize) -> Origin {
        Origin { slot: comptime!(array as u32), index: self.origins[array] }
    }

    fn headers_of(&self, rows: &UnitRows, #[comptime] array: usize) -> Sequence<u32> {
        let mut headers = Sequence::<u32>::new();
        #[unroll]
        for block in 0..comptime!(self.blocks) {
            let word = self.headers[comptime!(array * self.blocks + block)];
            headers.push((word >> header_shift(rows)) & 0xff);
        }
        headers
    }

    fn load_codes<N: Size>(
        &self,
        arrays: &Words,
        rows: &UnitRows,
        #[comptime] array: usize,
    ) -> Vector<u32, N> {
        let first = self.origins[array] + codes_index(rows.first);
        let lanes = N::value();
        if comptime!(rows.burst.is_wide(lanes)) {
            load_run::<N>(arrays, array, first + rows.unit * lanes)
        } else {
            load_vector::<N>(arrays, array, first / lanes + rows.unit, comptime!(rows.burst.team))
        }
    }

    fn store_codes<N: Size>(
        &self,
        arrays: &mut Words,
        rows: &UnitRows,
        codes: Vector<u32, N>,
        #[comptime] array: usize,
    ) {
        let first = self.origins[array] + codes_index(rows.first);
        let lanes = N::value();
        if comptime!(rows.burst.is_wide(lanes)) {
            store_run::<N>(arrays, array, first + rows.unit * lanes, codes);
        } else {
            store_vector::<N>(
                arrays,
                array,
                first / lanes + rows.unit,
                codes,
                comptime!(rows.burst.team),
            );
        }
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
                loaded.push(Loaded::<N>::of_words(self.load_codes::<N>(arrays, rows, array)));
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
        #[comptime] is_ordinary: bool,
    ) -> Sequence<Vector<f32, N>> {
        let mut values = Sequence::<Vector<f32, N>>::new();
        #[unroll]
        for array in 0..self.origins.len() {
            #[allow(unused_mut, reason = "CubeCL makes a variable only of a `mut` binding")]
            let mut value = if comptime!(self.storage.in_blocks()) {
                blocks::decode::<N>(
                    loaded[array].bits(0usize),
                    &self.headers_of(rows, array),
                    row,
                    comptime!(self.storage.code(array)),
                    is_ordinary,
                )
            } else {
                loaded[array].row(row)
            };
            values.push(value);
        }
        values
    }

    /// Whether the burst is ordinary, given its new `values`: it is not on the coarse grid, and it needs neither
    /// that grid nor saturation.
    pub fn are_ordinary<N: Size>(
        &self,
        rows: &UnitRows,
        values: &Sequence<Vector<f32, N>>,
    ) -> bool {
        if comptime!(self.storage.in_blocks()) {
            let mut is_fine = !self.is_spread::<N>(rows, values);
            #[unroll]
            for word in 0..self.headers.len() {
                is_fine =
                    is_fine && blocks::is_fine((self.headers[word] >> header_shift(rows)) & 0xff);
            }
            is_fine
        } else {
            are_ordinary::<N>(values)
        }
    }

    /// Rounds and stores a burst of each array. `values` has each array's vector for the first row, then for the
    /// second, and so on. The first draws of each block's hash, one for each row, are left to the weights.
    pub fn store<N: Size>(
        &mut self,
        arrays: &mut Words,
        rows: &UnitRows,
        values: &Sequence<Vector<f32, N>>,
        hashes: Vector<u32, N>,
        #[comptime] is_ordinary: bool,
    ) {
        if comptime!(self.storage.in_blocks() && is_ordinary) {
            self.store_blocks::<N>(arrays, rows, values, hashes, false);
        } else if comptime!(self.storage.in_blocks()) {
            if self.is_spread::<N>(rows, values) {
                let kept = self.without_dead_moments::<N>(values);
                self.store_blocks::<N>(arrays, rows, &kept, hashes, true);
            } else {
                self.store_blocks::<N>(arrays, rows, values, hashes, false);
            }
        } else {
            let count = self.origins.len();
            let height = comptime!(rows.burst.rows);
            #[unroll]
            for array in 0..count {
                let mut bits = Sequence::<Vector<u32, N>>::new();
                #[unroll]
                for row in 0..height {
                    let value = values[comptime!(row * count + array)];
                    if comptime!(self.storage == StateFormat::Bf16) {
                        let in_burst = comptime!(rows.burst.rows_before + row);
                        let noise = draw::<N>(
                            hashes,
                            comptime!((array + 1) * NARROW_ROWS + in_burst),
                            comptime!(rows.burst.order),
                        );
                        bits.push(bf16_moment(value, noise, is_ordinary));
                    } else {
                        bits.push(bits_of(value));
                    }
                }
                let format = comptime!(self.storage.format());
                store::<N>(arrays, &self.origin(array), rows, &bits, format);
            }
        }
    }

    /// The rows of one array, with `padding` in the lanes outside the segment.
    fn block<N: Size>(
        &self,
        rows: &UnitRows,
        values: &Sequence<Vector<f32, N>>,
        #[comptime] array: usize,
        padding: f32,
    ) -> Sequence<Vector<f32, N>> {
        let (count, mut block) = (self.origins.len(), Sequence::<Vector<f32, N>>::new());
        #[unroll]
        for row in 0..comptime!(rows.burst.rows) {
            block.push(rows.masked::<N>(row, values[comptime!(row * count + array)], padding));
        }
        block
    }

    /// Whether some array of second moments needs the coarse grid.
    fn is_spread<N: Size>(&self, rows: &UnitRows, values: &Sequence<Vector<f32, N>>) -> bool {
        let mut spread = false;
        #[unroll]
        for array in 0..self.origins.len() {
            if comptime!(self.storage.code(array) == Code::Square) {
                // The padding is neither the largest number nor the smallest.
                let largest = blocks::largest_of::<N>(
                    &self.block::<N>(rows, values, array, 0.0f32),
                    Code::Square,
                );
                spread = spread
                    || blocks::is_spread::<N>(
                        &self.block::<N>(rows, values, array, f32::MAX),
                        &largest,
                    );
            }
        }
        spread
    }

    /// Beside an infinite second moment, a first moment never moves its weight again. Such a first moment becomes
    /// 0, so that it does not hold the block's window above its neighbours.
    fn without_dead_moments<N: Size>(
        &self,
        values: &Sequence<Vector<f32, N>>,
    ) -> Sequence<Vector<f32, N>> {
        let (count, mut kept) = (self.origins.len(), Sequence::<Vector<f32, N>>::new());
        #[unroll]
        for index in 0..values.len() {
            let array = comptime!(index % count);
            let mut bits = bits_of(values[index]);
            #[unroll]
            for other in 0..count {
                if comptime!(
                    self.storage.code(array) == Code::Signed
                        && self.storage.code(other) == Code::Square
                ) {
                    let second = bits_of(values[comptime!(index - array + other)]);
                    bits =
                        select_many(second.equal(&Vector::new(INFINITE)), Vector::zeroed(), bits);
                }
            }
            kept.push(float_of(bits));
        }
        kept
    }

    fn store_blocks<N: Size>(
        &mut self,
        arrays: &mut Words,
        rows: &UnitRows,
        values: &Sequence<Vector<f32, N>>,
        hashes: Vector<u32, N>,
        #[comptime] is_coarse: bool,
    ) {
        #[unroll]
        for array in 0..self.origins.len() {
            let first_draw = comptime!(rows.burst.rows * if is_coarse { 1 } else { array + 1 });
            let code = comptime!(self.storage.code(array));
            let grid = comptime!(if is_coarse { blocks::coarse(code) } else { FINE });
            // What a rule makes of the padding must not move the block's window.
            let block = self.block::<N>(rows, values, array, 0.0f32);
            let largest = blocks::largest_of::<N>(&block, code);
            let (codes, headers) =
                blocks::encode::<N>(&block, &largest, hashes, first_draw, code, grid);
            self.store_codes::<N>(arrays, rows, codes, array);
            let shift = header_shift(rows);
            #[unroll]
            for block in 0..headers.len() {
                let word = comptime!(array * self.blocks + block);
                self.headers[word] =
                    self.headers[word] & !(0xffu32 << shift) | headers[block] << shift;
            }
        }
    }
}
