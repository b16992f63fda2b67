//! Number formats. Arithmetic is always f32, and these functions stand between it and memory.
//!
//! They work on bits, so a device needs no 16-bit type, and every backend rounds alike. A 16-bit number
//! is held in the upper half of a u32, where a bf16 is already its f32.

use cubecl::prelude::*;

use crate::number::order::settled_one;
use crate::number::target::is_cpu;

/// How an array holds each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// One element in each 32-bit word.
    F32,
    /// Two elements in each word, the first in the lower half.
    F16,
    /// Two elements in each word, as for `F16`.
    Bf16,
}

pub const SIGN: u32 = 0x8000_0000;
pub const MAGNITUDE: u32 = !SIGN;
pub const UPPER_HALF: u32 = 0xffff_0000;
pub const INFINITE: u32 = 0x7f80_0000;
/// The largest finite bf16, as an f32.
const BF16_LARGEST: u32 = 0x7f7f_0000;

/// What the exponent of f32 is biased by, beyond that of f16.
const REBIAS: u32 = (127 - 15) << 23;
/// The least normal f16, and its bits as an f32.
const LEAST_NORMAL: f32 = 1.0 / 16_384.0;
const LEAST_NORMAL_BITS: u32 = LEAST_NORMAL.to_bits();
const HALF_BITS: u32 = 0.5f32.to_bits();
const F16_INFINITE: u32 = 0x7c00;
const F16_LARGEST: u32 = 0x7bff;
const F16_NAN: u32 = 0x7e00;

#[cube]
pub fn bits_of<N: Size>(x: Vector<f32, N>) -> Vector<u32, N> {
    Vector::<u32, N>::reinterpret(x)
}

#[cube]
pub fn float_of<N: Size>(bits: Vector<u32, N>) -> Vector<f32, N> {
    Vector::<f32, N>::reinterpret(bits)
}

#[cube]
pub fn magnitude_bits<N: Size>(x: Vector<f32, N>) -> Vector<u32, N> {
    bits_of(x) & Vector::new(MAGNITUDE)
}

/// Whether the magnitude of `x` is below the number that has the bits `limit`. That of a NaN is not.
#[cube]
fn is_below<N: Size>(x: Vector<f32, N>, #[comptime] limit: u32) -> Vector<bool, N> {
    let is_cpu = is_cpu();
    // AVX2 takes two instructions to compare unsigned numbers. A GPU may flush a subnormal limit, or overlook a NaN.
    if comptime!(is_cpu) {
        x.abs().less_than(&Vector::new(comptime!(f32::from_bits(limit))))
    } else {
        magnitude_bits(x).less_than(&Vector::new(limit))
    }
}

/// The numbers that `bits` stand for. The lower half of a 16-bit number's lane must be 0.
#[cube]
pub fn widen<N: Size>(bits: Vector<u32, N>, #[comptime] format: Format) -> Vector<f32, N> {
    if comptime!(format == Format::F16) {
        let moved = (bits & Vector::new(MAGNITUDE)) >> Vector::new(3);
        let normal = moved + Vector::new(REBIAS);
        // No subnormal f32 is formed, since a device may flush it.
        let tiny = float_of(moved + Vector::new(LEAST_NORMAL_BITS)) - Vector::new(LEAST_NORMAL);
        let is_tiny = normal.less_than(&Vector::new(LEAST_NORMAL_BITS));
        let is_finite = moved.less_than(&Vector::new(F16_INFINITE << 13));
        let finite = select_many(is_tiny, bits_of(tiny), normal);
        let magnitude = select_many(is_finite, finite, moved | Vector::new(INFINITE));
        float_of(magnitude | (bits & Vector::new(SIGN)))
    } else {
        float_of(bits)
    }
}

/// The bits of the nearest number of `format`, with ties to even. For 16 bits, each lane's lower half is undefined.
#[cube]
pub fn nearest<N: Size>(x: Vector<f32, N>, #[comptime] format: Format) -> Vector<u32, N> {
    nearest_of(x, format, false)
}

/// [`nearest()`], where `is_ordinary` promises that `x` is [ordinary](are_ordinary()), which saves the test for NaN.
#[cube]
pub fn nearest_of<N: Size>(
    x: Vector<f32, N>,
    #[comptime] format: Format,
    #[comptime] is_ordinary: bool,
) -> Vector<u32, N> {
    let (bits, one) = (bits_of(x), Vector::<u32, N>::new(1));
    if comptime!(format == Format::F16) {
        // Beside 0.5, an f32 has the spacing of a subnormal f16, so the addition does the rounding.
        let tiny = bits_of(x.abs() + Vector::new(0.5)) - Vector::new(HALF_BITS);
        to_f16(
            x,
            Vector::new(0xfff) + ((bits >> Vector::new(13)) & one),
            tiny,
            F16_INFINITE,
            is_ordinary,
        )
    } else if comptime!(format == Format::Bf16 && is_ordinary) {
        bits + Vector::new(0x7fff) + ((bits >> Vector::new(16)) & one)
    } else if comptime!(format == Format::Bf16) {
        unless_wrapped(bits + Vector::new(0x7fff) + ((bits >> Vector::new(16)) & one), bits)
    } else {
        bits
    }
}

/// `sum`, which is `bits` and a nudge. Only a NaN can wrap round, as a signed or as an unsigned number, and then it
/// stays as it is.
#[cube]
fn unless_wrapped<N: Size>(sum: Vector<u32, N>, bits: Vector<u32, N>) -> Vector<u32, N> {
    let signed = max(Vector::<i32, N>::reinterpret(sum), Vector::<i32, N>::reinterpret(bits));
    max(Vector::<u32, N>::reinterpret(signed), bits)
}

/// The nearest bf16 to the f32 that has these `bits`, with ties away from zero. Each lane's lower half is undefined.
#[cube]
pub fn to_bf16_away<N: Size>(
    bits: Vector<u32, N>,
    #[comptime] is_ordinary: bool,
) -> Vector<u32, N> {
    let sum = bits + Vector::new(0x8000);
    if comptime!(is_ordinary) { sum } else { unless_wrapped(sum, bits) }
}

/// The bits of `x` with a last byte of 0, by [`stochastic()`] rounding.
#[cube]
pub fn to_24_bits<N: Size>(
    x: Vector<f32, N>,
    noise: Vector<u32, N>,
    #[comptime] is_ordinary: bool,
) -> Vector<u32, N> {
    nudged(x, noise >> Vector::new(24), is_ordinary) & Vector::new(0xffff_ff00u32)
}

/// The bits of one of the two neighbours of `x`, chosen by uniform `noise` so that their mean is `x`.
/// A finite `x` stays finite: past the largest number of the format, it becomes that number.
/// `is_ordinary` promises that `x` is [ordinary](are_ordinary()), which saves the test.
#[cube]
pub fn stochastic<N: Size>(
    x: Vector<f32, N>,
    noise: Vector<u32, N>,
    #[comptime] format: Format,
    #[comptime] is_ordinary: bool,
) -> Vector<u32, N> {
    if comptime!(format == Format::F16) {
        let nudge = noise >> Vector::new(19);
        let tiny = bits_of(x.abs() + Vector::new(LEAST_NORMAL)) - Vector::new(LEAST_NORMAL_BITS);
        to_f16(x, nudge, (tiny + nudge) >> Vector::new(13), F16_LARGEST, is_ordinary)
    } else if comptime!(format == Format::Bf16) {
        nudged(x, noise >> Vector::new(16), is_ordinary)
    } else {
        bits_of(x)
    }
}

/// A moment as a bf16, by [`stochastic()`] rounding. Only zero becomes zero.
#[cube]
pub fn bf16_moment<N: Size>(
    x: Vector<f32, N>,
    noise: Vector<u32, N>,
    #[comptime] is_ordinary: bool,
) -> Vector<u32, N> {
    let noise = select_many(is_below(x, 1u32 << 16), Vector::new(u32::MAX), noise);
    nudged(x, noise >> Vector::new(16), is_ordinary)
}

/// The bits of `x`, with `nudge` added to those that will be cut off. A number that the nudge could take past the
/// largest bf16 is not nudged.
#[cube]
fn nudged<N: Size>(
    x: Vector<f32, N>,
    nudge: Vector<u32, N>,
    #[comptime] is_ordinary: bool,
) -> Vector<u32, N> {
    if comptime!(is_ordinary) {
        bits_of(x) + nudge
    } else {
        select_many(is_below(x, BF16_LARGEST), bits_of(x) + nudge, bits_of(x))
    }
}

/// Whether `values` are *ordinary*: their sum of squares is finite, so each is finite and below 2e19.
#[cube]
pub fn are_ordinary<N: Size>(values: &Sequence<Vector<f32, N>>) -> bool {
    let mut squares = Vector::<f32, N>::zeroed();
    #[unroll]
    for index in 0..values.len() {
        squares += values[index] * values[index];
    }
    is_finite(squares.vector_sum())
}

/// `x` as an f16, cut off after `nudge` has been added to the bits that go. `tiny` is the magnitude of
/// a subnormal result, and `ceiling` the largest magnitude that a finite `x` may get.
#[cube]
fn to_f16<N: Size>(
    x: Vector<f32, N>,
    nudge: Vector<u32, N>,
    tiny: Vector<u32, N>,
    #[comptime] ceiling: u32,
    #[comptime] is_ordinary: bool,
) -> Vector<u32, N> {
    let magnitude = magnitude_bits(x);
    let normal = (magnitude - Vector::new(REBIAS) + nudge) >> Vector::new(13);
    let is_tiny = magnitude.less_than(&Vector::new(LEAST_NORMAL_BITS));
    let mut number = select_many(is_tiny, tiny, min(normal, Vector::new(ceiling)));
    if comptime!(ceiling != F16_INFINITE && !is_ordinary) {
        let is_infinite = magnitude.equal(&Vector::new(INFINITE));
        number = select_many(is_infinite, Vector::new(F16_INFINITE), number);
    }
    if comptime!(!is_ordinary) {
        let is_nan = magnitude.greater_than(&Vector::new(INFINITE));
        number = select_many(is_nan, Vector::new(F16_NAN), number);
    }
    (number << Vector::new(16)) | (bits_of(x) & Vector::new(SIGN))
}

/// Whether `x` is neither infinite nor NaN. It tests bits, since fast-math may drop a test for NaN.
#[cube]
pub fn is_finite(x: f32) -> bool {
    u32::reinterpret(settled_one(x)) & MAGNITUDE < INFINITE
}
