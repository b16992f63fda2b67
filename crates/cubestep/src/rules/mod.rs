//! Update rules: the host's half of each, which is its settings.

mod adam;
mod sgd;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use adam::{Adam, AdamW};
pub(crate) use adam::{MOMENTS, moment_coefficients};
use cubestep_kernels::rule::Update;
pub use sgd::Sgd;

use crate::error::{Checked, ErrorKind};
use crate::{Code, check};

/// The settings of an element-wise update rule, which a parameter group holds.
///
/// Checkpoints store them through serde, as JSON.
pub trait Rule: Clone + Send + Sync + Serialize + DeserializeOwned + 'static {
    /// The rule's name in checkpoints. A checkpoint of one rule is refused by another.
    const NAME: &'static str;

    /// The rule's mathematics.
    type Update: Update;

    /// The names of the arrays that the rule keeps beside each tensor. They start as zeros.
    fn state(&self) -> &'static [&'static str];

    /// How each of those arrays is held in [8 bits](crate::MomentType::Block8). With `None`, which is the
    /// default, that choice is refused.
    fn codes(&self) -> Option<&'static [Code]> {
        None
    }

    /// The learning rate, which schedules set.
    fn lr_mut(&mut self) -> &mut f64;

    /// The numbers that [`Update::apply`] gets as `k`, after rounding to f32.
    ///
    /// Return [`ErrorKind::Setting`] for a setting outside its domain.
    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind>;
}

/// The learning rate and the coefficients of `rule`, if all are fit for a kernel.
pub(crate) fn checked(rule: &impl Rule) -> Checked<(f64, Vec<f64>)> {
    let lr = check::non_negative("lr", *rule.clone().lr_mut())?;
    let coefficients = rule.coefficients()?;
    for (index, &value) in coefficients.iter().enumerate() {
        check::finite(format_args!("coefficient {index}"), value)?;
    }
    Ok((lr, coefficients))
}

/// Defines a struct of settings, with its defaults and a builder method for each field.
macro_rules! settings {
    (
        $(#[$meta:meta])*
        pub struct $name:ident {
            $($(#[$doc:meta])* $field:ident: $type:ty = $default:expr,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)*
        }

        impl $name {
            /// The defaults.
            pub const fn new() -> Self {
                Self { $($field: $default,)* }
            }

            $(
                $(#[$doc])*
                #[must_use]
                pub const fn $field(mut self, $field: $type) -> Self {
                    self.$field = $field;
                    self
                }
            )*
        }

        impl Default for $name {
            fn default() -> Self {
                Self::new()
            }
        }
    };
}
pub(crate) use settings;
