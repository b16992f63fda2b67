//! The *master*: what is kept of 16-bit weights so that small updates add up.
//!
//! A bf16 is the upper half of an f32. So a *split* master keeps only the *remainder*, which is the signed distance
//! in bits from the weight to the master. The weight is the nearest bf16, with ties away from zero, and the remainder
//! is then the lower half of the master's bits. A lane holds a remainder in its upper bits, as it does a weight.

use cubecl::prelude::*;

use crate::number::format::{
    Format, INFINITE, MAGNITUDE, SIGN, UPPER_HALF, bits_of, float_of, nearest, nearest_of,
    to_24_bits, to_bf16_away, widen,
};
use crate::tile::memory::{Loaded, Origin, load, store};
use crate::tile::rows::UnitRows;
use crate::tile::words::Words;

/// How a master is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Master {
    /// There is none. 16-bit weights round stochastically.
    None,
    /// A copy in f32.
    Copy,
    /// Remainders of 16 bits, two in a word.
    Split,
    /// Remainders of 8 bits, four in a word. The array's origin counts words.
    Split8,
}

impl Master {
    pub fn is_held(self) -> bool {
        self != Self::None
    }
}

/// The bits of a lane that hold an 8-bit remainder.
pub const UPPER_BYTE: u32 = 0xff00_0000;

/// The number that a bf16 `weight` and its `remainder` stand for.
///
/// The caller may have written the weight since, so the sum must neither pass zero nor turn infinity into NaN.
#[cube]
fn joined<N: Size>(weight: Vector<u32, N>, remainder: Vector<u32, N>) -> Vector<f32, N> {
    let magnitude = Vector::<i32, N>::reinterpret(weight & Vector::new(MAGNITUDE));
    // CubeCL's LLVM compiler shifts a signed vector as if it had no sign, so this extends the sign in another way.
    let biased = (remainder ^ Vector::new(SIGN)) >> Vector::new(16);
    let sum = magnitude - Vector::new(0x8000i32) + Vector::<i32, N>::reinterpret(biased);
    let ceiling = max(magnitude, Vector::new(comptime!(INFINITE as i32)));
    let within = min(max(sum, Vector::zeroed()), ceiling);
    float_of(Vector::<u32, N>::reinterpret(within) | weight & Vector::new(SIGN))
}

/// The weights that have these `bits`, as exactly as their master knows them. `held` has the master's bits.
///
/// A weight that differs from its rounded copy was written by the caller, and replaces the copy. But a copy whose upper
/// half is 0 is a remainder, which a checkpoint of lent weights has brought.
#[cube]
pub fn exact_weights<N: Size>(
    bits: Vector<u32, N>,
    held: Vector<u32, N>,
    #[comptime] master: Master,
    #[comptime] format: Format,
) -> Vector<f32, N> {
    if comptime!(master == Master::Copy) {
        let written = if comptime!(format == Format::Bf16) {
            let is_remainder = (held & Vector::new(UPPER_HALF)).equal(&Vector::zeroed());
            joined::<N>(bits, select_many(is_remainder, held << Vector::new(16), Vector::zeroed()))
        } else {
            widen(bits, format)
        };
        let rounded = nearest(float_of(held), format) & Vector::new(UPPER_HALF);
        select_many(rounded.equal(&bits), float_of(held), written)
    } else {
        joined::<N>(bits, held)
    }
}

/// The bits of the weights for the new numbers `x`, and those of their master. Only 8-bit remainders use the `noise`.
/// `is_ordinary` promises that `x` is [ordinary](crate::number::format::are_ordinary()).
#[cube]
pub fn weights_and_master<N: Size>(
    x: Vector<f32, N>,
    noise: Vector<u32, N>,
    #[comptime] master: Master,
    #[comptime] format: Format,
    #[comptime] is_ordinary: bool,
) -> (Vector<u32, N>, Vector<u32, N>) {
    let exact = if comptime!(master == Master::Split8) {
        to_24_bits(x, noise, is_ordinary)
    } else {
        bits_of(x)
    };
    let weights = if comptime!(master == Master::Copy) {
        nearest_of(x, format, is_ordinary)
    } else {
        to_bf16_away(exact, is_ordinary)
    };
    let held = if comptime!(master == Master::Copy) { exact } else { exact << Vector::new(16) };
    (weights, held)
}

/// The format that moves the bits of a copy or of 16-bit remainders.
fn format_of(master: Master) -> Format {
    if master == Master::Split { Format::Bf16 } else { Format::F32 }
}

/// Starts to load this unit's vectors of `rows`. The master begins at `origin` in the first of `extras`.
///
/// A position of a narrow update is the element's index, so each word of 8-bit remainders belongs to one unit.
#[cube]
pub fn load_master<N: Size>(
    extras: &Words,
    origin: usize,
    rows: &UnitRows,
    #[comptime] master: Master,
) -> Loaded<N> {
    if comptime!(master == Master::Split8) {
        let lanes = N::value();
        let mut vectors = Sequence::<Vector<u32, N>>::new();
        #[unroll]
        for row in 0..comptime!(rows.burst.rows) {
            let mut vector = Vector::<u32, N>::zeroed();
            #[unroll]
            for word in 0..comptime!(lanes / 4) {
                let mut position = rows.position(lanes, comptime!(row * lanes + 4 * word));
                if comptime!(!rows.whole) {
                    position = min(position, rows.span.end - 1);
                }
                let bytes = extras.word(0, origin + position / 4);
                #[unroll]
                for byte in 0..4usize {
                    vector.insert(comptime!(4 * word + byte), bytes);
                }
            }
            vectors.push(vector);
        }
        Loaded::<N>::of_rows(vectors)
    } else {
        load::<N>(extras, &Origin { slot: 0u32, index: origin }, rows, comptime!(format_of(master)))
    }
}

/// The master's bits in row number `row` of what [`load_master()`] fetched.
#[cube]
pub fn master_bits<N: Size>(
    loaded: &Loaded<N>,
    #[comptime] row: usize,
    #[comptime] master: Master,
) -> Vector<u32, N> {
    let mut bits = loaded.bits(row);
    if comptime!(master == Master::Split8) {
        let mut shifts = Vector::<u32, N>::zeroed();
        #[unroll]
        for lane in 0..N::value() {
            shifts.insert(lane, comptime!(24 - 8 * (lane % 4) as u32));
        }
        bits = bits << shifts & Vector::new(UPPER_BYTE);
    }
    bits
}

/// Writes this unit's vectors of `rows`, from their `bits`.
#[cube]
pub fn store_master<N: Size>(
    extras: &mut Words,
    origin: usize,
    rows: &UnitRows,
    bits: &Sequence<Vector<u32, N>>,
    #[comptime] master: Master,
) {
    if comptime!(master == Master::Split8) {
        let lanes = N::value();
        #[unroll]
        for row in 0..bits.len() {
            #[unroll]
            for word in 0..comptime!(lanes / 4) {
                let mut bytes = 0u32;
                #[unroll]
                for byte in 0..4usize {
                    let lane = bits[row].extract(comptime!(4 * word + byte));
                    bytes |= (lane & UPPER_BYTE) >> comptime!(24 - 8 * byte as u32);
                }
                let position = rows.position(lanes, comptime!(row * lanes + 4 * word));
                let mut is_inside = true;
                if comptime!(!rows.whole) {
                    is_inside = position < rows.span.end;
                }
                if is_inside {
                    extras.set_word(0, origin + position / 4, bytes);
                }
            }
        }
    } else {
        let at = Origin { slot: 0u32, index: origin };
        store::<N>(extras, &at, rows, bits, comptime!(format_of(master)));
    }
}
