//! Arithmetic that a card does in a way of its own.

/// Which outcomes of a comparison count as true.
#[derive(Clone, Copy)]
pub struct Relation {
    less: bool,
    equal: bool,
    greater: bool,
    unordered: bool,
}

impl Relation {
    pub fn named(name: &str) -> Option<Self> {
        // A name's index has a bit for each outcome, in the order of the fields.
        const NAMES: [&str; 16] = [
            "f", "lt", "eq", "le", "gt", "lg", "ge", "o", "u", "nge", "nlg", "ngt", "nle", "neq",
            "nlt", "t",
        ];
        let name = if name == "ne" { "lg" } else { name };
        let index = NAMES.iter().position(|&known| known == name)?;
        let [less, equal, greater, unordered] = [1, 2, 4, 8].map(|bit| index & bit != 0);
        Some(Self { less, equal, greater, unordered })
    }

    /// It has no branch, so that a loop over the lanes becomes vector instructions of the host.
    pub fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        let (less, equal, greater) = (a < b, a == b, a > b);
        (self.less & less)
            | (self.equal & equal)
            | (self.greater & greater)
            | (self.unordered & !(less | equal | greater))
    }
}

/// `width` bits of `value`, from bit `offset` on.
pub fn bit_field(value: i64, offset: u32, width: u32, is_signed: bool) -> i64 {
    let unused = 64 - width.min(64);
    let at_top = (value >> offset).checked_shl(unused).unwrap_or(0);
    if is_signed {
        at_top.wrapping_shr(unused)
    } else {
        (at_top as u64).wrapping_shr(unused) as i64
    }
}

/// A mask of `width` bits, from bit `offset` on.
pub fn bit_mask(width: u32, offset: u32) -> u32 {
    (1u32.wrapping_shl(width) - 1).wrapping_shl(offset)
}

/// Each byte of `choices` picks a byte of `high` and `low`, the sign of one of their halves, or a constant.
pub fn permute(high: u32, low: u32, choices: u32) -> u32 {
    let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
    u32::from_le_bytes(choices.to_le_bytes().map(|choice| match usize::from(choice) {
        index @ 0..8 => bytes[index],
        index @ 8..12 => (bytes[2 * (index - 8) + 1] as i8 >> 7) as u8,
        12 => 0,
        _ => 255,
    }))
}

/// It takes -0 for less than 0.
pub fn min(a: f32, b: f32) -> f32 {
    if a == b { f32::from_bits(a.to_bits() | b.to_bits()) } else { a.min(b) }
}

pub fn max(a: f32, b: f32) -> f32 {
    -min(-a, -b)
}

/// The two kinds of NaN are classes 0 and 1. The others rise from 2 for -inf to 9 for inf.
pub fn class(x: f32) -> u32 {
    let by_magnitude = [x == 0.0, x.is_subnormal(), x.is_normal(), x.is_infinite()];
    match by_magnitude.iter().position(|&is_so| is_so) {
        None => (x.to_bits() >> 22) & 1,
        Some(rank) if x.is_sign_negative() => 5 - rank as u32,
        Some(rank) => 6 + rank as u32,
    }
}

fn biased_exponent(x: f32) -> i32 {
    ((x.to_bits() >> 23) & 255) as i32
}

/// `x * 2^power`.
fn ldexp(x: f32, power: i32) -> f32 {
    let factor = f64::from_bits(((1023 + power.clamp(-400, 400)) as u64) << 52);
    (f64::from(x) * factor) as f32
}

/// A function as the transcendental unit computes it. That unit flushes subnormal numbers, and
/// promises only to be within one unit in the last place. So for half of all arguments, this returns
/// the neighbour that is not the nearest.
pub fn roughly(x: f32, function: fn(f64) -> f64) -> f32 {
    let flush = |x: f32| if x.is_subnormal() { 0f32.copysign(x) } else { x };
    let exact = function(flush(x).into());
    let nearest = exact as f32;
    let is_inexact = nearest.is_normal() && f64::from(nearest) != exact;
    if !is_inexact || x.to_bits().count_ones().is_multiple_of(2) {
        flush(nearest)
    } else if f64::from(nearest) > exact {
        flush(nearest.next_down())
    } else {
        flush(nearest.next_up())
    }
}

// A division is `div_scale` on both operands, Newton's method, `div_fmas` and `div_fixup`.

/// Scales `x`, which is one of the other two, so that no step of the division is subnormal. It also
/// returns whether the quotient is then scaled.
pub fn div_scale(x: f32, denominator: f32, numerator: f32) -> (f32, bool) {
    let is_tiny = |quotient: f64| quotient.abs() < f32::MIN_POSITIVE.into();
    let has_tiny_reciprocal = is_tiny(1.0 / f64::from(denominator));
    let has_tiny_quotient = is_tiny(f64::from(numerator) / f64::from(denominator));
    let scale_only = |which: f32, power| (if x == which { ldexp(x, power) } else { x }, true);
    let scale_both = |power| (ldexp(x, power), false);
    if numerator == 0.0 || denominator == 0.0 {
        (f32::NAN, false)
    } else if biased_exponent(numerator) - biased_exponent(denominator) >= 96 {
        scale_only(denominator, 64)
    } else if denominator.is_subnormal() {
        scale_both(64)
    } else if has_tiny_reciprocal && has_tiny_quotient {
        scale_only(denominator, -64)
    } else if has_tiny_reciprocal {
        scale_both(-64)
    } else if has_tiny_quotient {
        scale_only(numerator, 64)
    } else if biased_exponent(numerator) <= 23 {
        scale_both(64)
    } else {
        (x, false)
    }
}

/// The last step of Newton's method, which also undoes the quotient's scale.
pub fn div_fmas(a: f32, b: f32, c: f32, is_scaled: bool) -> f32 {
    if !is_scaled {
        return a.mul_add(b, c);
    }
    let power = if biased_exponent(c) > 127 { 64 } else { -64 };
    (f64::from(a).mul_add(b.into(), c.into()) * 2f64.powi(power)) as f32
}

/// Puts the special cases and the sign right.
pub fn div_fixup(quotient: f32, denominator: f32, numerator: f32) -> f32 {
    let is_special = |x: f32| x == 0.0 || !x.is_finite();
    let underflows = biased_exponent(numerator) - biased_exponent(denominator) < -150;
    if is_special(denominator) || is_special(numerator) || underflows {
        return numerator / denominator;
    }
    let magnitude = if quotient.is_finite() { quotient } else { f32::INFINITY };
    magnitude.copysign(numerator.signum() * denominator.signum())
}
