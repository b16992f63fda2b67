//! A split master, as `docs/precision.md` and `docs/checkpoints.md` have it.

use cubestep::DType;

use crate::halves::rounded;

/// The distance in bits between two neighbouring bf16.
const SPACING: u32 = 1 << 16;

fn is_tie(master: f32) -> bool {
    master.is_finite() && master.to_bits() % SPACING == SPACING / 2
}

/// The nearest bf16, with ties away from zero.
pub fn weight_of(master: f32) -> f32 {
    rounded(DType::Bf16, &[f32::from_bits(master.to_bits() + u32::from(is_tie(master)))])[0]
}

/// Whether a checkpoint's `master` is a remainder alone.
pub fn is_remainder(master: f32) -> bool {
    master.to_bits() < SPACING
}

/// `weight`, moved by the remainder of `master`, but not past zero or infinity.
pub fn joined(weight: f32, master: f32) -> f32 {
    if weight.is_nan() {
        return weight;
    }
    let bits = weight.abs().to_bits().saturating_add_signed((master.to_bits() as i16).into());
    f32::from_bits(bits.min(f32::INFINITY.to_bits())).copysign(weight)
}

/// What a load makes of `master` if only one of the two optimizers splits it: it keeps the saved weight.
pub fn untied(master: f32, was_split: bool) -> f32 {
    let is_disputed = is_tie(master) && rounded(DType::Bf16, &[master])[0] != weight_of(master);
    let nudge = if was_split { 1 } else { -1 };
    match is_disputed && !is_remainder(master) {
        true => f32::from_bits(master.to_bits().wrapping_add_signed(nudge)),
        false => master,
    }
}
