//! Update rules on the host: their settings, the groups that hold them, and the launches of their kernels.
//!
//! A new element-wise rule is one file here, with its settings and its [`Rule`], and one in `kernels/src/rules`.

mod adam;
mod group;
mod groups;
pub(crate) mod phases;
mod precision;
mod rule;
mod settings;
mod sgd;

pub use adam::{Adam, AdamW};
pub(crate) use adam::{MOMENTS, moment_coefficients};
pub(crate) use group::{AnyRule, DEFAULT_GROUP, Group, MAX_COEFFICIENTS};
pub(crate) use groups::GroupChoice;
pub use groups::Groups;
pub use precision::{MomentType, Precision, Rounding};
pub use rule::Rule;
pub(crate) use rule::checked;
pub(crate) use settings::settings;
pub use sgd::Sgd;
