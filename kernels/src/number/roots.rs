//! Square roots and quotients within 1e-6.
//!
//! CubeCL gives CUDA and ROCm only exactly rounded roots and quotients, which take many instructions. With 16-bit or
//! 8-bit state a step has no time for those, and its moments are far less exact than 1e-6.

use cubecl::prelude::*;

use crate::number::format::{bits_of, float_of};
use crate::number::mode::{has_ptx, is_draft};
use crate::number::order::settled;
use crate::number::target::{is_cpu, is_shader};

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
const ROOT_SCALE: f32 = (0.5 * FIRST_FACTOR * FIRST_FACTOR * FIRST_FACTOR) as f32;

/// `x / (boost * sqrt(square) + eps)`, in the quickest way that the device has.
#[cube]
pub fn over_root<N: Size>(
    x: Vector<f32, N>,
    square: Vector<f32, N>,
    boost: f32,
    eps: f32,
) -> Vector<f32, N> {
    let has_ptx = has_ptx();
    let is_cpu = is_cpu();
    let is_shader = is_shader();
    // The floor holds on every device, so that a tiny eps means the same on all.
    let square = floored(square);
    if comptime!(has_ptx) {
        let root = each_lane::<N>(square, "sqrt.approx.ftz.f32 $0, $1;");
        let denominator = root * Vector::new(boost) + Vector::new(eps);
        x * each_lane::<N>(denominator, "rcp.approx.ftz.f32 $0, $1;")
    } else if comptime!(is_cpu || is_shader) {
        // A CPU takes roots and quotients beside its other work, and those of a shader are approximate already.
        x / (square.sqrt() * Vector::new(boost) + Vector::new(eps))
    } else {
        divide(x, scaled_sqrt(square) * Vector::new(ROOT_SCALE * boost) + Vector::new(eps))
    }
}

/// `a / b` within two units of the last place, for any numbers. That is all that a shader promises too.
#[cube]
pub fn quotient<N: Size>(a: Vector<f32, N>, b: Vector<f32, N>) -> Vector<f32, N> {
    let has_ptx = has_ptx();
    if comptime!(has_ptx) {
        let mut results = a;
        #[unroll]
        for lane in 0..N::value() {
            results
                .insert(lane, binary("div.full.f32 $0, $1, $2;", a.extract(lane), b.extract(lane)));
        }
        results
    } else {
        a / b
    }
}

/// The result of a PTX `instruction` for each lane of `x`.
#[cube]
fn each_lane<N: Size>(x: Vector<f32, N>, #[comptime] instruction: &'static str) -> Vector<f32, N> {
    let mut results = x;
    #[unroll]
    for lane in 0..N::value() {
        results.insert(lane, unary(instruction, x.extract(lane)));
    }
    results
}

#[cube]
#[allow(unused_variables, reason = "only the expansion reads them")]
fn unary(#[comptime] instruction: &'static str, x: f32) -> f32 {
    intrinsic!(|scope| expand_instruction(scope, instruction, &[x]))
}

#[cube]
#[allow(unused_variables, reason = "only the expansion reads them")]
fn binary(#[comptime] instruction: &'static str, a: f32, b: f32) -> f32 {
    intrinsic!(|scope| expand_instruction(scope, instruction, &[a, b]))
}

#[cfg(feature = "nvidia")]
fn expand_instruction(
    scope: &Scope,
    instruction: &str,
    operands: &[NativeExpand<f32>],
) -> NativeExpand<f32> {
    use crate::number::ptx::{Effect, emit};
    let operands = operands.iter().map(|operand| operand.read_value(scope)).collect();
    emit(scope, instruction, Effect::None, vec![f32::__expand_as_type(scope)], operands)[0].into()
}

#[cfg(not(feature = "nvidia"))]
fn expand_instruction(_: &Scope, _: &str, _: &[NativeExpand<f32>]) -> NativeExpand<f32> {
    unreachable!("no device has PTX without the feature")
}

/// `x`, which is not negative, or the least normal number if that is larger.
///
/// The first guess at a root is far too small for a subnormal `x`, and a root that is too small makes an update too large.
#[cube]
fn floored<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    float_of(max(bits_of(x), Vector::new(LEAST_NORMAL)))
}

/// By Newton's method, the root of a [`floored()`] `x`, over [`ROOT_SCALE`]. The caller folds that into a factor of its own.
#[cube]
fn scaled_sqrt<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    // Halving the bits halves the exponent. The constants of the first step make its error 6.5e-4.
    let guess = float_of(Vector::new(0x5f1f_fff9u32) - (bits_of(x) >> Vector::new(1)));
    let rough = settled(x * guess);
    let factor = Vector::new(2.389_244_6) - rough * guess;
    let root = rough * factor;
    let inverse = guess * factor;
    root * (Vector::new(SECOND_TERM) - root * inverse)
}

/// By Newton's method, `a / b` for a positive `b`. Above 1e37 the quotient is too small, and from 1.6e38 on it is 0.
#[cube]
fn divide<N: Size>(a: Vector<f32, N>, b: Vector<f32, N>) -> Vector<f32, N> {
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
