//! The shortcuts that the update kernel allows a rule to take.
//!
//! [`Update::apply`](crate::rules::Update::apply) has no argument for these permissions, so they travel in CubeCL's
//! fast-math flags. The two flags that are used allow nothing that a backend would not do anyway.

use cubecl::ir::FastMath;
use cubecl::prelude::*;

/// Whether roots and quotients may be those of [`newton`](crate::number::newton).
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
