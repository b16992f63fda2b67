//! Update rules on the host: their settings, and the groups that hold them.
//!
//! A new rule is one file here, with its settings and its [`Rule`], and one in `kernels/src/rules`.

mod adam;
mod adam_like;
mod adaptive;
mod any;
mod average;
mod group;
mod lion;
mod passes;
mod precision;
mod rule;
mod settings;
mod sgd;
mod surveyed;

pub use adam::{Adam, AdamW};
pub(crate) use adam::{MOMENTS, moment_coefficients};
pub use adam_like::{Adamax, Adan, NAdam, RAdam};
pub use adaptive::{Adadelta, Adagrad, RmsProp};
pub use any::AnyRule;
pub(crate) use any::{LR, OPTIONAL_SETTINGS, WEIGHT_DECAY};
pub use average::Average;
pub(crate) use group::{DEFAULT_GROUP, Group, MAX_COEFFICIENTS, Variant};
pub use lion::Lion;
pub use passes::Passes;
pub use precision::{MomentType, Precision, Rounding};
pub use rule::Rule;
pub(crate) use rule::checked;
pub(crate) use settings::settings;
pub use sgd::Sgd;
pub use surveyed::{Adafactor, AdjustLr, Lamb, Muon, OutputAxis};
