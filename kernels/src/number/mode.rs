//! The shortcuts that the update kernel allows a rule to take.
//!
//! [`Update::apply`](crate::rules::Update::apply) has no argument for these permissions, so they travel in CubeCL's
//! fast-math flags. Two of the flags allow nothing that a backend would not do anyway. The third is set only for the
//! LLVM compiler, which reads no flag.

use cubecl::ir::FastMath;
use cubecl::prelude::*;

/// Whether roots and quotients may be [approximate](crate::number::roots).
#[cube]
pub fn is_approximate() -> comptime_type!(bool) {
    intrinsic!(|scope| scope.state().modes.fp_math_mode.contains(FastMath::ReducedPrecision))
}

/// Whether the result is a *draft*: if a new weight is not finite, the kernel drops the result and runs the rule
/// again, not as a draft.
#[cube]
pub fn is_draft() -> comptime_type!(bool) {
    intrinsic!(|scope| scope.state().modes.fp_math_mode.contains(FastMath::AllowContraction))
}

/// Whether the rule may use instructions in NVIDIA's PTX.
#[cube]
pub fn has_ptx() -> comptime_type!(bool) {
    intrinsic!(|scope| scope.state().modes.fp_math_mode.contains(FastMath::AllowReciprocal))
}

/// Makes [`has_ptx()`] true, if it `is_allowed`, from here on. A function with flags of its own starts afresh.
#[cube]
#[allow(unused_variables, reason = "only the expansion reads it")]
pub fn allow_ptx(#[comptime] is_allowed: bool) {
    intrinsic!(|scope| {
        if is_allowed {
            scope.state_mut().modes.fp_math_mode |= FastMath::AllowReciprocal;
        }
    })
}
