//! Clipping by the norm: `min(1, max_norm / (norm + 1e-6))`, as `clip_grad_norm_` has it.

use cubecl::prelude::*;

use crate::step::decide::clip_factor;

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
