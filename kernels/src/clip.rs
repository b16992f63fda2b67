//! Clipping by the norm: `min(1, max_norm / (norm + 1e-6))`, as `clip_grad_norm_` has it.

use cubecl::prelude::*;

use crate::squares::is_finite;

/// Brings a huge norm into the range in which Vulkan's division is accurate. A power of two.
const SHRINK: f32 = 0.0625;

/// The factor that brings a gradient of norm `norm` within `max_norm`, which may be infinite.
///
/// An infinite norm gives 0, and a NaN gives NaN.
#[cube]
pub fn clip_factor(norm: f32, max_norm: f32) -> f32 {
    let padded = norm + 1e-6;
    let mut factor = 1.0f32;
    if is_finite(max_norm) && (!is_finite(norm) || padded > max_norm) {
        factor = (max_norm * SHRINK) / (padded * SHRINK);
    }
    factor
}

/// `out[out_index] = clip_factor(norm[norm_index], max_norm)`, for `count` of 0 or 1.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn clip(
    out: &mut [f32],
    norm: &[f32],
    out_index: usize,
    norm_index: usize,
    max_norm: f32,
    count: usize,
) {
    if ABSOLUTE_POS < count {
        out[out_index] = clip_factor(norm[norm_index], max_norm);
    }
}
