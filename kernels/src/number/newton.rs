//! Square roots and quotients by Newton's method, within 1e-6.
//!
//! CubeCL gives CUDA only exactly rounded roots and quotients, which branch around a slow path. With 16-bit or
//! 8-bit state a step has no time for that branch, and its moments are far less exact than 1e-6.

use cubecl::prelude::*;

use crate::number::format::{bits_of, float_of};
use crate::number::mode::is_draft;
use crate::number::order::settled;

/// The bits of the least normal f32.
const LEAST_NORMAL: u32 = f32::MIN_POSITIVE.to_bits();
/// Subtracting a number's bits from these gives its reciprocal within 5%.
const RECIPROCAL: u32 = 0x7ef3_11c7;
/// The divisor whose guessed reciprocal is 0.
const AS_INFINITE: f32 = f32::from_bits(RECIPROCAL);

/// The factor of the first of Newton's steps towards a root, which is left out there.
const FIRST_FACTOR: f64 = 0.703_952_253;
const SECOND_TERM: f32 = (3.0 / (FIRST_FACTOR * FIRST_FACTOR)) as f32;
/// What turns [`scaled_sqrt()`] into the root.
pub const ROOT_SCALE: f32 = (0.5 * FIRST_FACTOR * FIRST_FACTOR * FIRST_FACTOR) as f32;

/// Whether this method beats the device's own instructions. A CPU takes roots and quotients beside its other work, and a
/// narrow step there is a fifth faster with them.
#[cube]
pub fn pays() -> comptime_type!(bool) {
    intrinsic!(|scope| {
        let state = scope.state();
        state.device_properties.as_ref().is_none_or(|of| of.hardware.num_cpu_cores.is_none())
    })
}

/// `x`, which is not negative, or the least normal number if that is larger.
///
/// The first guess at a root is far too small for a subnormal `x`, and a root that is too small makes an update too large.
#[cube]
pub fn floored<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    float_of(max(bits_of(x), Vector::new(LEAST_NORMAL)))
}

/// The root of a [`floored()`] `x`, over [`ROOT_SCALE`]. The caller folds that into a factor of its own.
#[cube]
pub fn scaled_sqrt<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    // Halving the bits halves the exponent. The constants of the first step make its error 6.5e-4.
    let guess = float_of(Vector::new(0x5f1f_fff9u32) - (bits_of(x) >> Vector::new(1)));
    let rough = settled(x * guess);
    let factor = Vector::new(2.389_244_6) - rough * guess;
    let root = rough * factor;
    let inverse = guess * factor;
    root * (Vector::new(SECOND_TERM) - root * inverse)
}

/// `a / b`, for a positive `b`. Above 1e37 the quotient is too small, and from 1.6e38 on it is 0.
#[cube]
pub fn divide<N: Size>(a: Vector<f32, N>, b: Vector<f32, N>) -> Vector<f32, N> {
    // Without the limit, a larger `b` gives a quotient that is not finite, which a draft may have.
    let is_draft = is_draft();
    let b = if comptime!(is_draft) { b } else { min(b, Vector::new(AS_INFINITE)) };
    // Negating the bits negates the exponent. The error is 5%, and each step squares it.
    let guess = float_of(Vector::new(RECIPROCAL) - bits_of(b));
    let mut error = Vector::new(1.0) - b * guess;
    let mut quotient = a * guess;
    #[unroll]
    for _ in 0..3 {
        quotient += quotient * error;
        error *= error;
    }
    quotient
}
