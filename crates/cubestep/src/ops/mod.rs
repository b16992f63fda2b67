//! Operations on one tensor. Each reads in one direction: settings, checks, plan, launch.

mod adam;
mod average;
mod divide;
mod patch;
mod run;
mod sumsq;

pub use adam::{Moments, Step, adam, adamw};
pub(crate) use average::{
    AverageTarget, HeldAverage, copy_weights, mark_change, pay_debt, write_averages,
};
pub use divide::{divide, divide_backward};
pub(crate) use patch::{patch_blocks, patch_first_moments};
pub use run::{Sumsq, adam_run, adamw_run, divide_backward_run, divide_run, sumsq_run};
pub use sumsq::{clip_factor, norm, sumsq};
pub(crate) use sumsq::{finish, sum_of_lanes};
