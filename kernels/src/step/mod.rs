//! The four phases of a whole model's step, which all run on the device so that the host never waits.
//!
//! 1. [`measure`] writes a partial sum of squares for each tile of the gradients.
//! 2. [`decide`] turns those sums into a decision: the norm, the clip factor, and whether to skip.
//! 3. [`advance`] counts each tensor's step, and writes the factors of its update.
//! 4. [`update`] applies the rule to every tile.
//!
//! Some rules look at whole tensors between the last two phases: first at their [`lines`], and then in a [`survey`].
//! An [`average`] of the weights counts the step just before the third phase. The average of an [`idle`] part moves
//! after the fourth.
//!
//! Whatever changes between steps lives in device memory, so that a recorded graph stays right.

pub mod advance;
pub mod average;
pub mod decide;
pub mod idle;
pub mod layout;
pub mod lines;
pub mod measure;
pub mod survey;
pub mod update;
pub mod update_tile;
pub mod update_wide;
