//! A set of groups that belongs to no optimizer yet.

use super::data::{RateSource, Recipe};
use crate::rules::{AnyRule, Average, Precision};

/// The parameter groups of an optimizer, each with its rule and its own rate, as in PyTorch. It needs
/// no device, and can be cloned, so one set can make an optimizer for each device or rank. Nothing is
/// checked until [`Optimizer::with_groups`](crate::Optimizer::with_groups).
///
/// To choose tensors by their names or shapes, use a [`Recipe`].
///
/// ```
/// use cubestep::{AdamW, Device, Groups, MomentType, Optimizer, Options, Precision, Sgd};
/// let groups = Groups::new(AdamW::new())
///     .group("biases", Sgd::new().lr(0.1))
///     .precision(Optimizer::DEFAULT_GROUP, Precision::new().moments(MomentType::Bf16));
/// let optimizer = Optimizer::with_groups(&Device::best()?, &groups, Options::new())?;
/// assert!(optimizer.groups().eq(["default", "biases"]));
/// assert_eq!(optimizer.lr("biases")?, 0.1);
/// # Ok::<(), cubestep::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Groups(pub(crate) Recipe);

impl Groups {
    /// The default group alone, with `rule`.
    pub fn new(rule: impl Into<AnyRule>) -> Self {
        Self(Recipe { rate_source: RateSource::EachGroup, ..Recipe::new(rule) })
    }

    /// Adds a group. If `rule` is of the default rule's type, it inherits each setting that it leaves
    /// unset.
    #[must_use]
    pub fn group(self, name: &str, rule: impl Into<AnyRule>) -> Self {
        Self(self.0.group(name, rule))
    }

    /// Gives a group its own precision, in place of that in the options.
    #[must_use]
    pub fn precision(self, group: &str, precision: Precision) -> Self {
        Self(self.0.precision(group, precision))
    }

    /// Makes a group keep an [average](crate::Optimizer::set_average) of its weights.
    #[must_use]
    pub fn average(self, group: &str, average: impl Into<Average>) -> Self {
        Self(self.0.average(group, average))
    }

    /// Makes every group keep an average of its weights.
    #[must_use]
    pub fn average_all(self, average: impl Into<Average>) -> Self {
        Self(self.0.average_all(average))
    }
}

/// The same groups, each with the rate that it has in a plain optimizer.
impl From<Groups> for Recipe {
    fn from(groups: Groups) -> Self {
        groups.0
    }
}
