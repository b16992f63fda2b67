//! Numbers with the precision of f32 and a far wider range, for the few products that decide a step.
//!
//! A norm, a loss scale and a clip factor can each leave the range of f32 while their product is ordinary.
//! Within that range, these operations round as those of f32 do.

use cubecl::prelude::*;

use crate::number::format::{INFINITE, MAGNITUDE, SIGN};
use crate::number::order::settled_one;

const FRACTION_AND_SIGN: u32 = !INFINITE;
const ONE: u32 = 1f32.to_bits();
const LEAST_NORMAL: u32 = f32::MIN_POSITIVE.to_bits();

/// The number `fraction * 2^exponent`. The fraction's magnitude is in [1, 2), or both fields are 0.
#[derive(CubeType, Clone, Copy)]
pub struct Scaled {
    fraction: f32,
    exponent: i32,
}

/// `2^exponent`, for an exponent from -126 to 127.
#[cube]
fn two_to_the(exponent: i32) -> f32 {
    f32::reinterpret(((exponent + 127) as u32) << 23)
}

#[cube]
impl Scaled {
    /// `x`, which is finite.
    pub fn of(x: f32) -> Scaled {
        Scaled::new(x, 0i32)
    }

    fn new(x: f32, exponent: i32) -> Scaled {
        let is_subnormal = u32::reinterpret(x) & MAGNITUDE < LEAST_NORMAL;
        let bits = u32::reinterpret(select(is_subnormal, x * 16_777_216.0, x));
        let own = ((bits & MAGNITUDE) >> 23) as i32 - select(is_subnormal, 151i32, 127i32);
        let is_zero = bits & MAGNITUDE == 0;
        Scaled {
            fraction: f32::reinterpret(select(is_zero, bits, bits & FRACTION_AND_SIGN | ONE)),
            exponent: select(is_zero, 0i32, exponent + own),
        }
    }

    pub fn times(&self, other: &Scaled) -> Scaled {
        Scaled::new(self.fraction * other.fraction, self.exponent + other.exponent)
    }

    /// `self / other`, where `other` is not 0.
    pub fn over(&self, other: &Scaled) -> Scaled {
        Scaled::new(self.fraction / other.fraction, self.exponent - other.exponent)
    }

    /// `if_true` or `if_false`, by `condition`.
    pub fn either(condition: bool, if_true: &Scaled, if_false: &Scaled) -> Scaled {
        Scaled {
            fraction: select(condition, if_true.fraction, if_false.fraction),
            exponent: select(condition, if_true.exponent, if_false.exponent),
        }
    }

    pub fn magnitude(&self) -> Scaled {
        Scaled { fraction: self.fraction.abs(), exponent: self.exponent }
    }

    /// Whether the number is past the range of f32.
    pub fn overflows(&self) -> bool {
        self.exponent > 127
    }

    /// The nearest f32, which may be 0 or infinite.
    pub fn nearest(&self) -> f32 {
        let (first, second) = self.factors();
        let infinite = u32::reinterpret(self.fraction) & SIGN | INFINITE;
        f32::reinterpret(select(self.overflows(), infinite, u32::reinterpret(first * second)))
    }

    /// Two normal f32 whose product is the number. The second is a power of two, and is 1 if it can be.
    pub fn factors(&self) -> (f32, f32) {
        let first = clamp(self.exponent, -126i32, 127i32);
        let second = clamp(self.exponent - first, -126i32, 127i32);
        (settled_one(self.fraction * two_to_the(first)), two_to_the(second))
    }
}
