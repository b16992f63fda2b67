//! The rule, the groups and the options of an optimizer.

mod rule;
mod selector;

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::module::Module;
use cubestep::{Groups, Options, Precision, Rule};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::walk::{Devices, Parameter, Survey};
use rule::AnyRule;
pub use selector::Selector;
use selector::Takes;

/// What an [`Optimizer`](crate::Optimizer) is made from.
///
/// A rule's own `lr` is not used: each step is given one, as Burn's optimizers are.
///
/// It can be a field of your own `#[derive(Config)]` struct. In JSON, only `rule` is needed, and an unknown key is
/// an error. A rule of your own, or a group that a closure chooses, cannot be serialised.
///
/// ```
/// use burn::config::Config;
/// use cubestep_burn::{AdamW, OptimizerConfig, Options, Selector};
///
/// let config = OptimizerConfig::new(AdamW::new())
///     .options(Options::new().max_grad_norm(1.0))
///     .group_by("no decay", AdamW::new().weight_decay(0.0), Selector::RankBelow(2));
/// let json = r#"{
///     "rule": {"adamw": {}},
///     "options": {"max_grad_norm": 1.0},
///     "groups": [{"name": "no decay", "rule": {"adamw": {"weight_decay": 0.0}}, "takes": {"rank_below": 2}}]
/// }"#;
/// assert_eq!(OptimizerConfig::load_binary(json.as_bytes())?.to_string(), config.to_string());
/// # Ok::<(), burn::config::ConfigError>(())
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OptimizerConfig {
    rule: AnyRule,
    #[serde(default)]
    pub(crate) options: Options,
    #[serde(default)]
    groups: Vec<Group>,
    /// By the group's name.
    #[serde(default)]
    precisions: BTreeMap<String, Precision>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Group {
    name: String,
    rule: AnyRule,
    takes: Takes,
}

impl OptimizerConfig {
    /// `rule` for every parameter that no group takes. It may be one of your own.
    pub fn new(rule: impl Rule) -> Self {
        Self {
            rule: AnyRule::new(rule),
            options: Options::new(),
            groups: Vec::new(),
            precisions: BTreeMap::new(),
        }
    }

    /// Sets clipping, skipping, the loss scale and the precision.
    #[must_use]
    pub fn options(mut self, options: Options) -> Self {
        self.options = options;
        self
    }

    /// Gives `rule` to the parameters that `takes` chooses: a [`Selector`], a path pattern or Burn's `ParamGroup`.
    /// Of several groups, the last one counts. [`init`](Self::init) refuses a group that takes no parameter.
    #[must_use]
    pub fn group_by(mut self, name: &str, rule: impl Rule, takes: impl Into<Selector>) -> Self {
        self.groups.push(Group {
            name: name.into(),
            rule: AnyRule::new(rule),
            takes: Takes::Selected(takes.into()),
        });
        self
    }

    /// Gives `rule` to the parameters that `takes` is true for. Of several groups, the last one counts.
    /// [`init`](Self::init) prints a warning for a group that takes no parameter.
    #[must_use]
    pub fn group(
        mut self,
        name: &str,
        rule: impl Rule,
        takes: impl Fn(&Parameter) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.groups.push(Group {
            name: name.into(),
            rule: AnyRule::new(rule),
            takes: Takes::Closure(Arc::new(takes)),
        });
        self
    }

    /// Gives a group its own precision, in place of that in the options.
    #[must_use]
    pub fn precision(mut self, group: &str, precision: Precision) -> Self {
        self.precisions.insert(group.into(), precision);
        self
    }

    pub(crate) fn groups(&self) -> Groups {
        let groups = self
            .groups
            .iter()
            .fold(self.rule.as_default(), |all, group| group.rule.join(all, &group.name));
        self.precisions
            .iter()
            .fold(groups, |all, (group, &precision)| all.precision(group, precision))
    }

    /// The name of the group that takes `parameter`.
    pub(crate) fn group_of(&self, parameter: &Parameter) -> &str {
        let group = self.groups.iter().rfind(|group| group.takes.includes(parameter));
        group.map_or(cubestep::Optimizer::DEFAULT_GROUP, |group| &group.name)
    }

    /// The survey of `model` and its device, once each group is known to take some parameter, be it a frozen one.
    pub(crate) fn survey(&self, model: &impl Module) -> Result<(Survey, Devices)> {
        let (survey, device) = Survey::of(model)?;
        for Group { name, takes, .. } in &self.groups {
            if !survey.parameters().any(|parameter| takes.includes(parameter)) {
                let error = Error::EmptyGroup(name.clone());
                match takes {
                    Takes::Selected(_) => return Err(error),
                    Takes::Closure(_) => eprintln!("cubestep: warning: {error}"),
                }
            }
        }
        Ok((survey, device))
    }
}

impl burn::config::Config for OptimizerConfig {}

/// The JSON, as for Burn's own configs. What cannot be serialised prints as with `Debug`.
impl std::fmt::Display for OptimizerConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&serde_json::to_string_pretty(self).unwrap_or_else(|_| format!("{self:?}")))
    }
}
