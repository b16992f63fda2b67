//! Number formats. Arithmetic is always f32, and these functions stand between it and memory.
//!
//! They work on bits, so a device needs no 16-bit type, and every backend rounds alike. A 16-bit number
//! is held in the upper half of a u32, where a bf16 is already its f32.

use cubecl::prelude::*;

/// How an array holds each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// A word for each.
    F32,
    /// Two in a word, the first in its lower half.
    F16,
    /// The same.
    Bf16,
}

pub const SIGN: u32 = 0x8000_0000;
pub const MAGNITUDE: u32 = !SIGN;
pub const UPPER_HALF: u32 = 0xffff_0000;
const INFINITE: u32 = 0x7f80_0000;

/// What the exponent of f32 is biased by, beyond that of f16.
const REBIAS: u32 = (127 - 15) << 23;
/// The least normal f16, and its bits as an f32.
const LEAST_NORMAL: f32 = 1.0 / 16_384.0;
const LEAST_NORMAL_BITS: u32 = LEAST_NORMAL.to_bits();
const HALF_BITS: u32 = 0.5f32.to_bits();
const F16_INFINITE: u32 = 0x7c00;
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

/// The bits of the nearest number, or in a tie of the even one. Lower halves are left undefined.
#[cube]
pub fn nearest<N: Size>(x: Vector<f32, N>, #[comptime] format: Format) -> Vector<u32, N> {
    let (bits, one) = (bits_of(x), Vector::<u32, N>::new(1));
    if comptime!(format == Format::F16) {
        // Beside 0.5, an f32 has the spacing of a subnormal f16, so the addition does the rounding.
        let tiny = bits_of(x.abs() + Vector::new(0.5)) - Vector::new(HALF_BITS);
        to_f16(x, Vector::new(0xfff) + ((bits >> Vector::new(13)) & one), tiny)
    } else if comptime!(format == Format::Bf16) {
        to_bf16(x, Vector::new(0x7fff) + ((bits >> Vector::new(16)) & one))
    } else {
        bits
    }
}

/// The bits of one of the two neighbours of `x`, chosen by uniform `noise` so that their mean is `x`.
#[cube]
pub fn stochastic<N: Size>(
    x: Vector<f32, N>,
    noise: Vector<u32, N>,
    #[comptime] format: Format,
) -> Vector<u32, N> {
    if comptime!(format == Format::F16) {
        let nudge = noise >> Vector::new(19);
        let tiny = bits_of(x.abs() + Vector::new(LEAST_NORMAL)) - Vector::new(LEAST_NORMAL_BITS);
        to_f16(x, nudge, (tiny + nudge) >> Vector::new(13))
    } else if comptime!(format == Format::Bf16) {
        to_bf16(x, noise >> Vector::new(16))
    } else {
        bits_of(x)
    }
}

/// A moment as a bf16, by [`stochastic()`] rounding. Only zero becomes zero.
#[cube]
pub fn bf16_moment<N: Size>(x: Vector<f32, N>, noise: Vector<u32, N>) -> Vector<u32, N> {
    let is_tiny = magnitude_bits(x).less_than(&Vector::new(1u32 << 16));
    to_bf16(x, select_many(is_tiny, Vector::new(0xffff), noise >> Vector::new(16)))
}

#[cube]
fn is_nan<N: Size>(x: Vector<f32, N>) -> Vector<bool, N> {
    magnitude_bits(x).greater_than(&Vector::new(INFINITE))
}

/// `x`, cut off after `nudge` has been added to the bits that go.
#[cube]
fn to_bf16<N: Size>(x: Vector<f32, N>, nudge: Vector<u32, N>) -> Vector<u32, N> {
    // Only a NaN can wrap round, as a signed or as an unsigned number, and then it stays as it is.
    let (bits, sum) = (bits_of(x), bits_of(x) + nudge);
    let signed = max(Vector::<i32, N>::reinterpret(sum), Vector::<i32, N>::reinterpret(bits));
    max(Vector::<u32, N>::reinterpret(signed), bits)
}

/// The same, with `tiny` as the magnitude of a result that is subnormal.
#[cube]
fn to_f16<N: Size>(
    x: Vector<f32, N>,
    nudge: Vector<u32, N>,
    tiny: Vector<u32, N>,
) -> Vector<u32, N> {
    let magnitude = magnitude_bits(x);
    let normal = (magnitude - Vector::new(REBIAS) + nudge) >> Vector::new(13);
    let is_tiny = magnitude.less_than(&Vector::new(LEAST_NORMAL_BITS));
    let number = select_many(is_tiny, tiny, min(normal, Vector::new(F16_INFINITE)));
    (select_many(is_nan(x), Vector::new(F16_NAN), number) << Vector::new(16))
        | (bits_of(x) & Vector::new(SIGN))
}
