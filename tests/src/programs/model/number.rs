//! Intervals in f64 that hold whatever a correct f32 computation can give.
//!
//! A rule's formula is written once in these, and each element then has its own tolerance. That is tight
//! for ordinary numbers, and still right where terms cancel, underflow or overflow.

use std::fmt;
use std::ops::{Add, Div, Mul, Neg, Sub};

/// The largest f32.
pub const MAX: f64 = f32::MAX as f64;
/// The least normal f32. A device may flush anything smaller to 0.
pub const TINY: f64 = f32::MIN_POSITIVE as f64;
/// The spacing of subnormal f32.
const LEAST: f64 = f32::from_bits(1) as f64;
/// The relative error of one operation. Vulkan allows a quotient 2.5 spacings.
const ROUNDING: f64 = 2.5 * f32::EPSILON as f64;

/// The relative error of a norm, whose squares are summed in f32.
pub const NORM_ERROR: f64 = 3e-6;

/// A finite interval, one number that is not finite, or [`ANY`](Self::ANY).
#[derive(Clone, Copy, PartialEq)]
pub struct Number {
    pub low: f64,
    pub high: f64,
}

impl Number {
    /// Nothing is promised, as for a result that may or may not have overflowed.
    pub const ANY: Self = Self { low: f64::NEG_INFINITY, high: f64::INFINITY };

    pub const ONE: Self = Self { low: 1.0, high: 1.0 };

    /// This value alone.
    pub fn exactly(value: impl Into<f64>) -> Self {
        let value = value.into();
        Self { low: value, high: value }
    }

    /// An f32 as a device's arithmetic sees it.
    pub fn input(value: f32) -> Self {
        if value.is_subnormal() {
            Self::exactly(value).including(0.0)
        } else {
            Self::exactly(value)
        }
    }

    /// An f64 that is rounded to f32.
    pub fn near(value: f64) -> Self {
        Self::exactly(value).in_f32()
    }

    /// The interval, stretched to hold `value`.
    pub fn including(self, value: f64) -> Self {
        Self { low: self.low.min(value), high: self.high.max(value) }
    }

    /// The interval with a further relative error.
    pub fn within(self, error: f64) -> Self {
        if !self.is_finite() {
            return self;
        }
        Self { low: self.low - self.low.abs() * error, high: self.high + self.high.abs() * error }
    }

    /// The interval with a further absolute error.
    pub fn widened(self, error: f64) -> Self {
        Self { low: self.low - error, high: self.high + error }
    }

    /// The interval after one rounding, which may flush or overflow.
    pub fn in_f32(self) -> Self {
        let below = |x: f64| match (0.0..TINY).contains(&x) {
            true => 0.0,
            false => x - x.abs() * ROUNDING - LEAST,
        };
        let low = below(self.low);
        let high = -below(-self.high);
        // Up to twice the largest number, a fused sum may still bring a product back into range.
        if self.low > 2.0 * MAX || self.high < -2.0 * MAX {
            Self::exactly(f64::INFINITY.copysign(self.low))
        } else if low < -MAX || high > MAX {
            Self::ANY
        } else {
            Self { low, high }
        }
    }

    pub fn is_finite(self) -> bool {
        self.low.is_finite() && self.high.is_finite()
    }

    /// The least magnitude in the interval.
    pub fn least(self) -> f64 {
        self.low.max(-self.high).max(0.0)
    }

    /// The largest magnitude in the interval.
    pub fn most(self) -> f64 {
        self.high.max(-self.low)
    }

    /// Whether a device may give `got`. The order of a sum decides between an infinity and NaN, so either
    /// stands for the other.
    pub fn admits(self, got: f64) -> bool {
        match self.is_finite() {
            true => self.low <= got && got <= self.high,
            false => self == Self::ANY || !got.is_finite(),
        }
    }

    /// How far `got` lies outside the interval. It is 0 if either is not finite.
    pub fn distance(self, got: f64) -> f64 {
        let both = self.is_finite() && got.is_finite();
        if both { (self.low - got).max(got - self.high).max(0.0) } else { 0.0 }
    }

    pub fn abs(self) -> Self {
        match self.is_finite() {
            true => Self { low: self.least(), high: self.most() },
            false if self == Self::ANY => self,
            false => Self::exactly(self.low.abs()),
        }
    }

    /// -1, 0 or 1. A number that is not finite stays as it is.
    pub fn sign(self) -> Self {
        let sign = |x: f64| if x == 0.0 { 0.0 } else { x.signum() };
        if self.is_finite() { Self { low: sign(self.low), high: sign(self.high) } } else { self }
    }

    /// The sum of terms that are not negative, in any order.
    pub fn sum(terms: impl Iterator<Item = Self> + Clone) -> Self {
        if !terms.clone().all(Self::is_finite) {
            return terms.fold(Self::exactly(0), Add::add);
        }
        let (low, high) = terms.fold((0.0, 0.0), |(low, high), x| (low + x.low, high + x.high));
        Self { low, high }.within(2.0 * NORM_ERROR).in_f32()
    }

    /// The 2-norm, whose squares need not fit f32. Nothing is promised if one of `values` is not finite.
    pub fn norm(values: &[Self]) -> Self {
        if !values.iter().all(|x| x.is_finite()) {
            return Self::ANY;
        }
        let of =
            |size: fn(Self) -> f64| values.iter().map(|&x| size(x).powi(2)).sum::<f64>().sqrt();
        Self { low: of(Self::least), high: of(Self::most) }.within(NORM_ERROR).in_f32()
    }

    /// The root of a number that only rounding can have made negative.
    pub fn sqrt(self) -> Self {
        self.combine(self, |x, _| if x < 0.0 { 0.0 } else { x.sqrt() })
    }

    /// The larger of the two. Devices disagree on that where one is NaN.
    pub fn max(self, other: Self) -> Self {
        if [self, other].iter().any(|x| *x == Self::ANY || x.low.is_nan()) {
            return Self::ANY;
        }
        Self { low: self.low.max(other.low), high: self.high.max(other.high) }
    }

    /// The result of an operation whose extremes lie at the ends of its operands.
    fn combine(self, other: Self, operation: impl Fn(f64, f64) -> f64) -> Self {
        if self == Self::ANY || other == Self::ANY {
            return Self::ANY;
        }
        let [a, b] = [other.low, other.high].map(|x| operation(self.low, x));
        let [c, d] = [other.low, other.high].map(|x| operation(self.high, x));
        match [a, b, c, d].iter().filter(|x| x.is_nan()).count() {
            0 => Self { low: a.min(b).min(c.min(d)), high: a.max(b).max(c.max(d)) }.in_f32(),
            4 => Self::exactly(f64::NAN),
            _ => Self::ANY,
        }
    }
}

impl Add for Number {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, |a, b| a + b)
    }
}

impl Sub for Number {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, |a, b| a - b)
    }
}

impl Mul for Number {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        self.combine(other, |a, b| a * b)
    }
}

impl Div for Number {
    type Output = Self;

    fn div(self, other: Self) -> Self {
        if other.admits(0.0) { Self::ANY } else { self.combine(other, |a, b| a / b) }
    }
}

impl Neg for Number {
    type Output = Self;

    fn neg(self) -> Self {
        Self { low: -self.high, high: -self.low }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.low < self.high {
            true => write!(f, "within {:.7e} and {:.7e}", self.low, self.high),
            false => write!(f, "{:.7e}", self.low),
        }
    }
}
