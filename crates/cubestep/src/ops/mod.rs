//! Operations on device buffers. Each reads in one direction: settings, checks, plan, launch.

mod adam;
mod divide;
mod fill;
mod sumsq;

pub use adam::{Moments, Step, adam, adamw};
pub use divide::{divide, divide_backward};
pub use sumsq::{MAX_BLOCKS, clip_factor, norm, sumsq};

pub(crate) use adam::Update;
pub(crate) use divide::divide_into;
pub(crate) use fill::{clear_failure, fill};
pub(crate) use sumsq::{block_sums, check_blocks, finish, sum_of_lanes};
