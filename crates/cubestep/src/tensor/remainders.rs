//! The host's side of a split master, which [`cubestep_kernels::tile::master`] describes.
//!
//! Without its weight, a remainder is written as the f32 whose upper half is 0 and whose lower half is the remainder.

use cubestep_kernels::number::format::{INFINITE, MAGNITUDE, SIGN, UPPER_HALF};
use half::bf16;

/// The lower half of an f32 that lies midway between two bf16.
const TIE: u32 = 0x8000;

/// The signed distance in bits from the [weight](weight_of) of `master` to `master`.
pub(super) fn remainder_of(master: f32) -> i16 {
    master.to_bits() as i16
}

/// [`remainder_of`], in units of 256. The weight stays as it is, so the largest remainders round down.
pub(super) fn byte_of(master: f32) -> i8 {
    (remainder_of(master).saturating_add(128) >> 8) as i8
}

pub(super) fn without_weight(remainder: i16) -> f32 {
    f32::from_bits((remainder as u16).into())
}

pub(crate) fn lacks_weight(master: f32) -> bool {
    master.to_bits() & UPPER_HALF == 0
}

/// The nearest bf16, with ties away from zero.
pub(crate) fn weight_of(master: f32) -> bf16 {
    if master.is_nan() {
        return bf16::from_f32(master);
    }
    bf16::from_bits(((master.to_bits() + TIE) >> 16) as u16)
}

/// The number that the bf16 `weight` stands for with the remainder of `master`.
pub(crate) fn joined(weight: f32, master: f32) -> f32 {
    let magnitude = (weight.to_bits() & MAGNITUDE) as i32;
    let sum = magnitude + i32::from(remainder_of(master));
    let within = sum.clamp(0, magnitude.max(INFINITE as i32));
    f32::from_bits(within as u32 | weight.to_bits() & SIGN)
}

/// `master`, moved off a tie by one bit towards the weight that it was saved beside. A copy rounds ties to even, and
/// a split master rounds them away from zero, so they could otherwise disagree about that weight.
pub(crate) fn untied(master: f32, was_split: bool) -> f32 {
    let bits = master.to_bits();
    let is_disputed = bits & 0x1_ffff == TIE && !lacks_weight(master) && master.is_finite();
    match (is_disputed, was_split) {
        (false, _) => master,
        (true, true) => f32::from_bits(bits + 1),
        (true, false) => f32::from_bits(bits - 1),
    }
}
