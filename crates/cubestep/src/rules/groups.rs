//! A set of groups that belongs to no optimizer yet.

use std::fmt;
use std::sync::Arc;

use super::group::AnyRule;
use super::precision::Precision;
use super::rule::Rule;

/// The parameter groups of an optimizer, each with its rule. It needs no device, and can be cloned, so one
/// set can make an optimizer for each device or rank. Nothing is checked until
/// [`Optimizer::with_groups`](crate::Optimizer::with_groups).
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
#[derive(Clone)]
pub struct Groups {
    pub(crate) default: Arc<dyn AnyRule>,
    pub(crate) entries: Vec<(String, GroupChoice)>,
}

/// What one call says of a group.
#[derive(Clone)]
pub(crate) enum GroupChoice {
    Rule(Arc<dyn AnyRule>),
    Precision(Precision),
    Average(f64),
}

impl Groups {
    /// The default group alone, with `rule`.
    pub fn new(rule: impl Rule) -> Self {
        Self { default: Arc::new(rule), entries: Vec::new() }
    }

    /// Adds a group.
    #[must_use]
    pub fn group(mut self, name: &str, rule: impl Rule) -> Self {
        self.entries.push((name.into(), GroupChoice::Rule(Arc::new(rule))));
        self
    }

    /// Gives the default group, or a group that was added earlier, its own precision in place of that in the
    /// options.
    #[must_use]
    pub fn precision(mut self, group: &str, precision: Precision) -> Self {
        self.entries.push((group.into(), GroupChoice::Precision(precision)));
        self
    }

    /// Makes the default group, or a group that was added earlier, keep an
    /// [average](crate::Optimizer::set_average) of its weights.
    #[must_use]
    pub fn average(mut self, group: &str, decay: f64) -> Self {
        self.entries.push((group.into(), GroupChoice::Average(decay)));
        self
    }
}

impl fmt::Debug for Groups {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let added = self.entries.iter().filter(|(_, entry)| matches!(entry, GroupChoice::Rule(_)));
        let added: Vec<_> = added.map(|(name, _)| name).collect();
        f.debug_struct("Groups").field("added", &added).finish_non_exhaustive()
    }
}
