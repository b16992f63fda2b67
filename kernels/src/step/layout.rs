//! Where each value lies in the small buffers that the phases of a step hand to one another.

/// The *controls*: the f32 values that the host sets. Each [group]'s values follow them.
pub mod control {
    pub const GRAD_SCALE: usize = 0;
    /// Infinite for no clipping.
    pub const MAX_NORM: usize = 1;
    /// Not 0 for a step that must change nothing: the warm-up of a recording.
    pub const HOLD: usize = 2;
    pub const COUNT: usize = 3;
}

/// One group's values among the controls. The rule's coefficients follow them.
pub mod group {
    pub const LR: usize = 0;
    /// The share that the average of the weights takes from the new weights.
    pub const AVERAGE_RATE: usize = 1;
    pub const COUNT: usize = 2;
}

/// The *decision*: the words that the second phase writes.
pub mod decision {
    /// The bits of an f32, as are the next five words.
    pub const NORM: usize = 0;
    pub const CLIP_FACTOR: usize = 1;
    /// The `grad_scale` and the loss scale that the step used.
    pub const GRAD_SCALE: usize = 2;
    pub const LOSS_SCALE: usize = 3;
    /// The two factors that unscale and clip a gradient. Their product may not fit an f32.
    pub const FACTOR: usize = 4;
    pub const SECOND_FACTOR: usize = 5;
    /// Not 0 if the step is skipped.
    pub const SKIPPED: usize = 6;
    /// The *clean* steps, which are those not skipped, since the loss scale last changed.
    pub const CLEAN_STEPS: usize = 7;
    /// All the steps that have been skipped.
    pub const SKIPPED_STEPS: usize = 8;
    pub const COUNT: usize = 9;
}

/// One part's *factors*: the words that the third phase writes. The rule's coefficients follow them.
pub mod factor {
    /// The step's number, or 0 if the part is not updated.
    pub const STEP: usize = 0;
    /// The bits of an f32, as are all further words.
    pub const GRAD_SCALE: usize = 1;
    pub const SECOND_SCALE: usize = 2;
    pub const LR: usize = 3;
    pub const AVERAGE_RATE: usize = 4;
    pub const COUNT: usize = 5;
}
