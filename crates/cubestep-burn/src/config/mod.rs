//! The rule, the groups and the options of an optimizer.

mod rule;
mod selector;
mod split;

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use burn::module::Module;
use cubestep::{Groups, Muon, Options, Precision, Rule};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::walk::{Devices, Parameter, Survey};
use rule::AnyRule;
pub use selector::Selector;
use selector::Takes;
use split::Split;

/// What an [`Optimizer`](crate::Optimizer) is made from.
///
/// A rule's own `lr` is not used: each step is given one, as Burn's optimizers are. For a group with a higher
/// or a lower rate, see [`lr_factor`](Self::lr_factor).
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
    muon: Option<Split>,
    #[serde(default)]
    groups: Vec<Group>,
    /// By the group's name, as are the next two.
    #[serde(default)]
    precisions: BTreeMap<String, Precision>,
    #[serde(default)]
    lr_factors: BTreeMap<String, f64>,
    #[serde(default)]
    averages: BTreeMap<String, f64>,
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
            muon: None,
            groups: Vec::new(),
            precisions: BTreeMap::new(),
            lr_factors: BTreeMap::new(),
            averages: BTreeMap::new(),
        }
    }

    /// Sets clipping, skipping, the loss scale and the precision.
    #[must_use]
    pub fn options(mut self, options: Options) -> Self {
        self.options = options;
        self
    }

    /// Gives `rule` to the hidden matrices, as the group `"muon"`. They are the weights of each `Linear` and the
    /// filters of each convolution that is not transposed, apart from those of `output_layer`. Each gets its own
    /// output axis, whatever `rule` has. Any other group that takes such a matrix comes first.
    ///
    /// [`init`](Self::init) refuses an `output_layer` that takes no matrix. For several layers, or for none, give a
    /// [`Selector::Any`].
    ///
    /// ```
    /// use cubestep_burn::{AdamW, AdjustLr, Muon, OptimizerConfig};
    ///
    /// // One rate suits both rules.
    /// let muon = Muon::new().adjust_lr_fn(AdjustLr::MatchRmsAdamw);
    /// let config = OptimizerConfig::new(AdamW::new()).muon(muon, "head.*");
    /// // Or Muon has ten times the rate that a step is given.
    /// let config = OptimizerConfig::new(AdamW::new()).muon(Muon::new(), "head.*").lr_factor("muon", 10.0);
    /// ```
    #[must_use]
    pub fn muon(mut self, rule: Muon, output_layer: impl Into<Selector>) -> Self {
        self.muon = Some(Split { rule, output_layer: output_layer.into() });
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

    /// Multiplies the learning rate that a step is given by `factor`, for the parameters of a group.
    #[must_use]
    pub fn lr_factor(mut self, group: &str, factor: f64) -> Self {
        self.lr_factors.insert(group.into(), factor);
        self
    }

    /// Makes a group keep an exponential average of its weights, for [`averaged`](crate::Optimizer::averaged).
    /// Each step sets `average = decay * average + (1 - decay) * weights`. The group of the parameters that no other
    /// takes is `"default"`.
    #[must_use]
    pub fn average(mut self, group: &str, decay: f64) -> Self {
        self.averages.insert(group.into(), decay);
        self
    }

    /// cubestep's optimizer with these groups, and no tensors yet.
    pub(crate) fn optimizer(&self, device: &cubestep::Device) -> Result<cubestep::Optimizer> {
        let optimizer = cubestep::Optimizer::with_groups(device, &self.groups(), self.options)?;
        for (name, &factor) in &self.lr_factors {
            // It is an error if there is no such group.
            optimizer.lr(name)?;
            if !(factor.is_finite() && factor >= 0.0) {
                return Err(Error::LrFactor(name.clone(), factor));
            }
        }
        // Muon's rate is seldom that of the other groups, so whoever sets it expects it to count.
        let sets_rate =
            |name: &&str| optimizer.group(name).is_ok_and(|rule: &Muon| rule.lr != Muon::new().lr);
        if let Some(name) = optimizer.groups().find(sets_rate) {
            eprintln!(
                "cubestep: warning: the `lr` of group {name:?} is not used; call `lr_factor`"
            );
        }
        Ok(optimizer)
    }

    pub(crate) fn groups(&self) -> Groups {
        let mut all = self.rule.as_default();
        for (name, rule) in self.muon.iter().flat_map(|muon| split::groups(&muon.rule)) {
            all = all.group(name, rule);
        }
        all = self.groups.iter().fold(all, |all, group| group.rule.join(all, &group.name));
        all = self.spread(&self.precisions).fold(all, |all, (name, own)| all.precision(name, own));
        self.spread(&self.averages).fold(all, |all, (name, decay)| all.average(name, decay))
    }

    fn is_split(&self, group: &str) -> bool {
        self.muon.is_some() && group == split::MUON
    }

    /// The `settings` by cubestep's groups, of which the split has two.
    fn spread<'a, T: Copy>(
        &'a self,
        settings: &'a BTreeMap<String, T>,
    ) -> impl Iterator<Item = (&'a str, T)> {
        settings.iter().flat_map(|(name, &value)| {
            let filters = self.is_split(name).then_some(split::FILTERS);
            [&**name].into_iter().chain(filters).map(move |name| (name, value))
        })
    }

    /// The factor for the rate of one of cubestep's groups.
    pub(crate) fn lr_factor_of(&self, group: &str) -> f64 {
        let own = self.spread(&self.lr_factors).filter(|&(name, _)| name == group);
        own.last().map_or(1.0, |(_, factor)| factor)
    }

    /// If `name` is Muon's split, its two groups, each with `rule` on its own output axis.
    pub(crate) fn halves_of(
        &self,
        name: &str,
        rule: &dyn Any,
    ) -> Option<[(&'static str, cubestep::Muon); 2]> {
        rule.downcast_ref().filter(|_| self.is_split(name)).map(split::groups)
    }

    /// Gives a group of `optimizer` new settings. The split keeps its output axes.
    pub(crate) fn set_group(
        &self,
        optimizer: &mut cubestep::Optimizer,
        name: &str,
        rule: impl Rule,
    ) -> cubestep::Result<()> {
        match self.halves_of(name, &rule) {
            Some(both) => {
                both.into_iter().try_for_each(|(name, rule)| optimizer.set_group(name, rule))
            }
            None => optimizer.set_group(name, rule),
        }
    }

    /// The name of the group that takes `parameter`.
    pub(crate) fn group_of(&self, parameter: &Parameter) -> &str {
        let group = self.groups.iter().rfind(|group| group.takes.includes(parameter));
        let name = group.map(|group| &*group.name);
        name.or_else(|| self.muon.as_ref()?.group_of(parameter))
            .unwrap_or(cubestep::Optimizer::DEFAULT_GROUP)
    }

    /// The survey of `model` and its device, once each group is known to take some parameter, be it a frozen one.
    pub(crate) fn survey(&self, model: &impl Module) -> Result<(Survey, Devices)> {
        let (survey, device) = Survey::of(model)?;
        self.muon.iter().try_for_each(|split| split.check(&survey))?;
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
