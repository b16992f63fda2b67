//! A rule's state arrays, as one unit loads and stores them over one tile.

use cubecl::prelude::*;

use crate::blocks::{self, Code, headers_index};
use crate::format::{Format, bf16_moment, bits_of};
use crate::memory::{Loaded, Place, load, store};
use crate::noise::draw;
use crate::rows::Rows;
use crate::walk::{NARROW_BURST, TILE};
use crate::words::Words;

/// How state arrays hold their numbers. Those that round do so stochastically, since the change that a
/// slow decay makes in a step is far below their spacing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    F32,
    Bf16,
    /// With the code of each array. See [`blocks`].
    Blocks(&'static [Code]),
}

impl Storage {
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
    storage: Storage,
}

/// Where a burst's header lies in its word.
#[cube]
fn header_shift(rows: &Rows) -> u32 {
    (rows.first % TILE / NARROW_BURST) as u32 * 8
}

#[cube]
impl State {
    /// The first `count` of `arrays`, in which the segment begins at `at`.
    pub fn open(
        arrays: &Words,
        at: &Sequence<usize>,
        tile: usize,
        unit: usize,
        #[comptime] count: usize,
        #[comptime] storage: Storage,
    ) -> State {
        let mut origins = Sequence::<usize>::new();
        let mut headers = Sequence::<u32>::new();
        #[unroll]
        for array in 0..count {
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

    fn place(&self, #[comptime] array: usize) -> Place {
        Place { slot: comptime!(array as u32), origin: self.origins[array] }
    }

    /// Starts to load a burst of each array, and appends them to `loaded`.
    pub fn fetch<N: Size>(&self, arrays: &Words, rows: &Rows, loaded: &mut Sequence<Loaded<N>>) {
        #[unroll]
        for array in 0..self.origins.len() {
            if comptime!(self.storage.in_blocks()) {
                let codes = blocks::load_codes::<N>(arrays, array, self.origins[array], rows);
                loaded.push(Loaded::<N>::of_words(codes));
            } else {
                loaded.push(load::<N>(
                    arrays,
                    &self.place(array),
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
        rows: &Rows,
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
        rows: &Rows,
        values: &Sequence<Vector<f32, N>>,
        hash: u32,
    ) {
        let (count, height) = (self.origins.len(), comptime!(rows.burst.rows));
        #[unroll]
        for array in 0..count {
            let mut own = Sequence::<Vector<f32, N>>::new();
            let mut noise = Sequence::<Vector<u32, N>>::new();
            let mut bits = Sequence::<Vector<u32, N>>::new();
            #[unroll]
            for row in 0..height {
                let value = values[comptime!(row * count + array)];
                let index = comptime!((array + 1) * height + row);
                if comptime!(self.storage.in_blocks()) {
                    // What a rule makes of the padding must not move the block's window.
                    own.push(rows.masked::<N>(row, value));
                    noise.push(draw::<N>(hash, index));
                } else if comptime!(self.storage == Storage::Bf16) {
                    bits.push(bf16_moment(value, draw::<N>(hash, index)));
                } else {
                    bits.push(bits_of(value));
                }
            }
            if comptime!(self.storage.in_blocks()) {
                let (codes, header) =
                    blocks::encode::<N>(&own, &noise, comptime!(self.storage.code(array)));
                blocks::store_codes::<N>(arrays, array, self.origins[array], rows, codes);
                let shift = header_shift(rows);
                self.headers[array] = self.headers[array] & !(0xffu32 << shift) | header << shift;
            } else {
                store::<N>(
                    arrays,
                    &self.place(array),
                    rows,
                    &bits,
                    comptime!(self.storage.format()),
                );
            }
        }
    }
}
