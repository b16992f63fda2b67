//! The rule, the groups and the options of an optimizer.

use std::sync::Arc;

use candle_core::Tensor;
use candle_nn::ParamsAdamW;
use cubestep::{AdamW, Groups, Options, Precision, Rule};

type Takes = Arc<dyn Fn(&str, &Tensor) -> bool + Send + Sync>;

/// What an [`Optimizer`](crate::Optimizer) is made from. candle's `ParamsAdamW` converts to it.
#[derive(Clone)]
pub struct OptimizerConfig {
    pub(crate) groups: Groups,
    pub(crate) options: Options,
    takers: Vec<(String, Takes)>,
}

impl OptimizerConfig {
    /// `rule` for every variable that no group takes. Those variables form the group `"default"`.
    pub fn new(rule: impl Rule) -> Self {
        Self { groups: Groups::new(rule), options: Options::new(), takers: Vec::new() }
    }

    /// Sets clipping, skipping, the loss scale and the precision.
    #[must_use]
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Gives `rule` to the variables for whose name and tensor `takes` is true. Of several groups, the last one
    /// counts. A group inherits no setting, not even the learning rate. A group that takes no variable is an error.
    #[must_use]
    pub fn group(
        mut self,
        name: &str,
        rule: impl Rule,
        takes: impl Fn(&str, &Tensor) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.takers.push((name.into(), Arc::new(takes)));
        Self { groups: self.groups.group(name, rule), ..self }
    }

    /// Gives a group that has been named above its own precision, in place of that in the options.
    #[must_use]
    pub fn precision(self, group: &str, precision: Precision) -> Self {
        Self { groups: self.groups.precision(group, precision), ..self }
    }

    /// Makes a group that has been named above keep an exponential average of its weights, for
    /// [`swap_in_average`](crate::Optimizer::swap_in_average).
    #[must_use]
    pub fn average(self, group: &str, decay: f64) -> Self {
        Self { groups: self.groups.average(group, decay), ..self }
    }

    pub(crate) fn group_of(&self, name: &str, tensor: &Tensor) -> &str {
        let group = self.takers.iter().rfind(|(_, takes)| takes(name, tensor));
        group.map_or(cubestep::Optimizer::DEFAULT_GROUP, |(group, _)| group)
    }

    /// The names of the groups that were added.
    pub(crate) fn added(&self) -> impl Iterator<Item = &str> {
        self.takers.iter().map(|(group, _)| &**group)
    }
}

impl From<ParamsAdamW> for OptimizerConfig {
    fn from(ParamsAdamW { lr, beta1, beta2, eps, weight_decay }: ParamsAdamW) -> Self {
        Self::new(AdamW::new().lr(lr).betas((beta1, beta2)).eps(eps).weight_decay(weight_decay))
    }
}

impl std::fmt::Debug for OptimizerConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OptimizerConfig")
            .field("groups", &self.groups)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
