//! The rule, the groups and the options of an optimizer.

use burn::backend::Shape;
use burn::module::Module;
use cubestep::{Device, Groups, Options, Precision, Rule};

use crate::error::Result;
use crate::{Optimizer, walk};

/// One of a model's parameters, as a group's filter sees it.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub(crate) path: String,
    pub(crate) shape: Shape,
    pub(crate) dtype: cubestep::DType,
}

impl Parameter {
    /// The names from the model down to the parameter, joined by dots: `layers.0.norm.gamma`.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The number of axes. Biases and the parameters of norms have one.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }
}

/// A group's name, and which parameters it takes.
pub(crate) struct Filter {
    pub group: String,
    pub takes: Box<dyn Fn(&Parameter) -> bool + Send + Sync>,
}

/// What an [`Optimizer`] is made from.
///
/// A rule's own `lr` is not used: each step is given one, as Burn's optimizers are.
pub struct Config {
    groups: Groups,
    options: Options,
    filters: Vec<Filter>,
}

impl Config {
    /// `rule` for every parameter that no group takes. It may be one of your own.
    pub fn new(rule: impl Rule) -> Self {
        Self { groups: Groups::new(rule), options: Options::new(), filters: Vec::new() }
    }

    /// Sets clipping, skipping, the loss scale and the precision.
    #[must_use]
    pub fn options(mut self, options: Options) -> Self {
        self.options = options;
        self
    }

    /// Gives `rule` to the parameters that `takes` is true for. Of several groups, the last one counts.
    #[must_use]
    pub fn group(
        mut self,
        name: &str,
        rule: impl Rule,
        takes: impl Fn(&Parameter) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.filters.push(Filter { group: name.into(), takes: Box::new(takes) });
        self.groups = self.groups.group(name, rule);
        self
    }

    /// Gives a group that has been named above its own precision, in place of that in the options.
    #[must_use]
    pub fn precision(mut self, group: &str, precision: Precision) -> Self {
        self.groups = self.groups.precision(group, precision);
        self
    }

    /// An optimizer with state for each of `model`'s parameters that requires a gradient.
    ///
    /// Call it on the thread that trains. Steps from another are right, but wait for the device.
    pub fn init(self, model: &impl Module) -> Result<Optimizer> {
        let (burn_device, parameters) = walk::survey(model)?;
        let device = Device::from_client(burn_device.client())?;
        let inner = cubestep::Optimizer::with_groups(&device, &self.groups, self.options)?;
        Optimizer::new(inner, burn_device, self.filters, &parameters)
    }
}

impl std::fmt::Debug for Config {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Config").field("options", &self.options).finish_non_exhaustive()
    }
}
