//! Update rules on the host: their settings, and the groups that hold them.
//!
//! A new rule is one file here, with its settings and its [`Rule`], one in `kernels/src/rules`,
//! and a line in `list.rs`.

mod adam;
mod adam_like;
mod adaptive;
mod any;
mod average;
mod group;
pub(crate) mod list;
mod momentum;
mod passes;
mod precision;
mod rule;
mod settings;
mod surveyed;

pub(crate) use adam::{MOMENTS, moment_coefficients};
pub use any::AnyRule;
pub(crate) use any::{LR, OPTIONAL_SETTINGS, WEIGHT_DECAY};
pub use average::Average;
pub(crate) use group::{DEFAULT_GROUP, Group, MAX_COEFFICIENTS, Variant};
pub use list::all::*;
pub use passes::Passes;
pub use precision::{MomentType, Precision, Rounding};
pub use rule::Rule;
pub(crate) use rule::checked;
pub(crate) use settings::settings;
pub use surveyed::muon::{AdjustLr, OutputAxis};
