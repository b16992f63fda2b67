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
    /// The number of steps for which the average only follows the weights.
    pub const AVERAGE_START: usize = 2;
    /// Not 0 if the average's decay warms up.
    pub const AVERAGE_WARM_UP: usize = 3;
    pub const COUNT: usize = 4;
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
    /// The bits of an f32, as are the next three words and the coefficients.
    pub const GRAD_SCALE: usize = 1;
    pub const SECOND_SCALE: usize = 2;
    pub const LR: usize = 3;
    /// The share that the average takes from weights that stood still, for the steps that had no gradient.
    pub const AVERAGE_MISSED: usize = 4;
    /// Where the part's settings begin among the controls. The host writes this word.
    pub const CONTROLS: usize = 5;
    /// The first word of the part's [clock](super::clock), which lasts from step to step.
    pub const CLOCK: usize = 6;
    pub const COUNT: usize = CLOCK + super::clock::COUNT;
}

/// The *clock* of a part's average: what the average owes for the steps since it last moved.
///
/// The latest of those steps form a *run*, in which the rate has not changed.
pub mod clock {
    /// The bits of an f32: the share that is owed for the steps before the run.
    pub const BEFORE_RUN: usize = 0;
    pub const RUN_LEN: usize = 1;
    /// The bits of an f32: the share that each step of the run takes.
    pub const RATE: usize = 2;
    /// All the steps that the average has seen.
    pub const STEPS: usize = 3;
    pub const COUNT: usize = 4;
}
