//! A sum of squares that neither overflows nor underflows: Blue's three accumulators.
//!
//! Magnitudes above 2^40 are scaled down by 2^86 before they are squared, and those below 2^-50 are
//! scaled up by as much. Then no sum of up to 2^43 finite squares leaves the range of f32, and no
//! square is subnormal. So a sum is non-finite exactly if an input was.
//!
//! The three *classes* of magnitude (large, middle and small) are told apart by their bits, since a compiler with
//! fast-math may drop a test for NaN.

use cubecl::prelude::*;

use crate::number::format::magnitude_bits;
use crate::number::order::{settled, settled_one};

/// The lanes `[large, middle, small, peak]`: three sums, and the largest magnitude that was sorted into a class.
/// Two such values [merge](merged()).
pub type Squares = Vector<f32, Const<4>>;

pub const LARGE: usize = 0;
pub const MIDDLE: usize = 1;
pub const SMALL: usize = 2;
pub const PEAK: usize = 3;

const fn two_to_the(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

pub const UP: f32 = two_to_the(86);
pub const DOWN: f32 = two_to_the(-86);
const UPPER: f32 = two_to_the(40);
const UPPER_BITS: u32 = UPPER.to_bits();
const LOWER_BITS: u32 = two_to_the(-50).to_bits();
const PLAIN_UPPER_BITS: u32 = two_to_the(80).to_bits();
const PLAIN_LOWER_BITS: u32 = two_to_the(-90).to_bits();

/// The three accumulators, with a sum for each lane of the input.
#[derive(CubeType)]
pub struct Lanes<N: Size> {
    large: Vector<f32, N>,
    middle: Vector<f32, N>,
    small: Vector<f32, N>,
    /// The bits of the largest magnitude.
    peak: u32,
}

#[cube]
impl<N: Size> Lanes<N> {
    pub fn zero() -> Self {
        Lanes::<N> {
            large: Vector::zeroed(),
            middle: Vector::zeroed(),
            small: Vector::zeroed(),
            peak: 0u32,
        }
    }

    /// Adds the squares of `x`. Infinities and NaNs count as large.
    pub fn push(&mut self, x: Vector<f32, N>) {
        let zero = Vector::<f32, N>::zeroed();
        let bits = magnitude_bits(x);
        let is_large = bits.greater_than(&Vector::new(UPPER_BITS));
        let is_small = bits.less_than(&Vector::new(LOWER_BITS));
        let large = settled(select_many(is_large, x, zero) * Vector::new(DOWN));
        let small = settled(select_many(is_small, x, zero) * Vector::new(UP));
        // Under WGSL, `or` becomes a branch for each lane, and so many branches crash Chromium's software GPU.
        let middle = select_many(is_large, zero, select_many(is_small, zero, x));
        self.large += large * large;
        self.middle += middle * middle;
        self.small += small * small;
        #[unroll]
        for lane in 0..N::value() {
            self.peak = max(self.peak, bits.extract(lane));
        }
    }

    /// Adds the squares of several vectors.
    ///
    /// Sorting each element into its class takes more instructions than a GPU has time for. So the plain sum comes
    /// first, and is kept if its size shows that no square can have overflowed or been lost.
    pub fn push_all(&mut self, rows: &Sequence<Vector<f32, N>>) {
        let mut plain = Vector::<f32, N>::zeroed();
        #[unroll]
        for row in 0..rows.len() {
            plain += rows[row] * rows[row];
        }
        let bits = u32::reinterpret(settled_one(plain.vector_sum()));
        if bits >= PLAIN_LOWER_BITS && bits <= PLAIN_UPPER_BITS {
            self.middle += plain;
        } else {
            #[unroll]
            for row in 0..rows.len() {
                self.push(rows[row]);
            }
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.large += other.large;
        self.middle += other.middle;
        self.small += other.small;
        self.peak = max(self.peak, other.peak);
    }

    /// The sum over the lanes.
    pub fn fold(&self) -> Squares {
        let mut sum = Squares::zeroed();
        sum.insert(LARGE, self.large.vector_sum());
        sum.insert(MIDDLE, self.middle.vector_sum());
        sum.insert(SMALL, self.small.vector_sum());
        sum.insert(PEAK, f32::reinterpret(self.peak));
        sum
    }
}

/// The squares of two sets of numbers together.
#[cube]
pub fn merged(a: Squares, b: Squares) -> Squares {
    let mut sum = a + b;
    sum.insert(PEAK, max(a.extract(PEAK), b.extract(PEAK)));
    sum
}

/// A bound on the largest magnitude among finite numbers. It is exact above 2^40.
#[cube]
pub fn peak(sum: Squares) -> f32 {
    max(sum.extract(PEAK), min(sum.extract(MIDDLE).sqrt(), UPPER))
}

/// The sum as `(value, unit)`, where it equals `value * unit * unit`.
///
/// The largest class that is present absorbs the next smaller class. Beside a large sum, the small class is
/// negligible.
#[cube]
pub fn resolve(sum: Squares) -> (f32, f32) {
    let mut value = sum.extract(SMALL);
    let mut unit = DOWN.runtime();
    if u32::reinterpret(sum.extract(LARGE)) != 0 {
        let rest = settled_one(sum.extract(MIDDLE).sqrt() * DOWN);
        value = sum.extract(LARGE) + rest * rest;
        unit = UP;
    } else if u32::reinterpret(sum.extract(MIDDLE)) != 0 {
        let rest = settled_one(value.sqrt() * DOWN);
        value = sum.extract(MIDDLE) + rest * rest;
        unit = 1.0;
    }
    (value, unit)
}

/// The plain sum of squares, which may overflow or underflow.
#[cube]
pub fn total(sum: Squares) -> f32 {
    let (value, unit) = resolve(sum);
    settled_one(value * unit) * unit
}

/// The root of the sum, which is right even where the sum is past the range of f32.
#[cube]
pub fn norm(sum: Squares) -> f32 {
    let (value, unit) = resolve(sum);
    value.sqrt() * unit
}
