//! The recipe itself, and the calls that fill it in.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::options::Options;
use super::selector::Selector;
use crate::rules::{AnyRule, Average, Muon, Precision};

/// The version of the recipes that this release makes.
pub(super) const VERSION: u32 = 2;

/// The group of the matrices that [`Recipe::muon`] takes.
pub(super) const MUON: &str = "muon";
/// In Burn, linear layers and convolutions have their outputs on different axes. A group has one
/// output axis, so the convolutions have this second group.
pub(super) const MUON_FILTERS: &str = "muon filters";

/// A whole optimizer as plain data: a default rule, options, and *choices* for some tensors.
///
/// Each choice has a [`Selector`], and sets one thing: the rule, the weight decay, a factor on the
/// rate, the precision, the average, or what Muon takes for a matrix. No choice undoes a choice of another kind. The recipe has one
/// learning rate, which is that of its default rule, and each tensor's rate is a multiple of it.
///
/// ```
/// use cubestep::{AdamW, Device, Muon, Options, Parameter, Recipe, Selector};
/// let recipe = Recipe::new(AdamW::new().lr(0.5))
///     .options(Options::new().max_grad_norm(1.0))
///     .muon(Muon::new(), "head.*")
///     .no_decay(Selector::RankBelow(2))
///     .scale_lr("hidden.*", 0.25)
///     .average_all(0.999);
/// let mut optimizer = recipe.init(&Device::best()?, [
///     Parameter::zeros("hidden.weight", 6).shape(&[2, 3]),
///     Parameter::zeros("hidden.bias", 2).shape(&[2]),
///     Parameter::zeros("head.weight", 2).shape(&[1, 2]),
/// ])?;
/// optimizer.set_learning_rate(2.0)?;
/// let bias = &optimizer.overview().tensors[1];
/// assert_eq!((bias.rule, bias.lr, bias.weight_decay), ("adamw", 0.5, Some(0.0)));
/// # Ok::<(), cubestep::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Recipe {
    pub(super) version: u32,
    pub(super) rule: AnyRule,
    pub(crate) options: Options,
    pub(super) muon: Option<Split>,
    pub(super) groups: Vec<RuleChoice>,
    /// By the group's name, as are the next two.
    pub(super) precisions: BTreeMap<String, Precision>,
    pub(super) lr_factors: BTreeMap<String, f64>,
    pub(super) averages: BTreeMap<String, Average>,
    pub(crate) average_all: Option<Average>,
    pub(super) choices: Vec<Choice>,
    pub(crate) rate_source: RateSource,
}

/// Where the rates of an optimizer's groups come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RateSource {
    /// Each group has a rate apart, as in PyTorch.
    EachGroup,
    /// All follow one rate, which begins as the default rule's.
    DefaultRule,
    /// All follow the rate that each step is given, as in Burn.
    EachStep,
}

/// The usual split of a model between Muon and the default rule.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Split {
    pub rule: Muon,
    pub output_layer: Selector,
}

/// A named group, with its rule.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RuleChoice {
    pub name: String,
    pub rule: AnyRule,
    /// `None` for a group that tensors join by naming it.
    #[serde(default)]
    pub takes: Option<Selector>,
}

/// A choice of anything but the rule.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Choice {
    pub takes: Selector,
    pub sets: Setting,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Setting {
    WeightDecay(f64),
    LrFactor(f64),
    Precision(Precision),
    Average(Average),
    Stack,
    Filters,
    Blocks(Vec<usize>),
}

impl Recipe {
    /// `rule` for every tensor that no other choice of rule takes. Those tensors form the group
    /// `"default"`.
    pub fn new(rule: impl Into<AnyRule>) -> Self {
        Self {
            version: VERSION,
            rule: rule.into(),
            options: Options::new(),
            muon: None,
            groups: Vec::new(),
            precisions: BTreeMap::new(),
            lr_factors: BTreeMap::new(),
            averages: BTreeMap::new(),
            average_all: None,
            choices: Vec::new(),
            rate_source: RateSource::DefaultRule,
        }
    }

    /// Sets clipping, skipping, the loss scale and the precision.
    #[must_use]
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// The options as they now stand.
    pub fn get_options(&self) -> Options {
        self.options
    }

    /// Gives `rule` to the hidden matrices, as the group `"muon"`. A named group comes first.
    ///
    /// `output_layer` names the matrices that keep the default rule. For several layers, or for
    /// none, give a [`Selector::Any`]. Embeddings keep the default rule too. Burn tells which layers
    /// are embeddings. Elsewhere, an embedding is known by its name: one of the last two parts has
    /// `embed`, ends in `emb`, or is `wte`, `wpe`, `shared` or `relative_attention_bias`. Add an
    /// embedding of any other name to `output_layer`.
    #[must_use]
    pub fn muon(self, rule: Muon, output_layer: impl Into<Selector>) -> Self {
        Self { muon: Some(Split { rule, output_layer: output_layer.into() }), ..self }
    }

    /// Gives `rule` to the tensors that `takes` picks, as the group `name`. Of several groups that
    /// take a tensor, the last one gives the rule.
    ///
    /// If `rule` is of the default rule's type, it inherits each setting that it leaves unset. With
    /// no `lr` of its own, the group follows the one rate. With an `lr`, the group keeps the ratio
    /// of that rate to the default rule's.
    #[must_use]
    pub fn group_by(
        mut self,
        name: &str,
        rule: impl Into<AnyRule>,
        takes: impl Into<Selector>,
    ) -> Self {
        let takes = Some(takes.into());
        self.groups.push(RuleChoice { name: name.into(), rule: rule.into(), takes });
        self
    }

    /// Adds a group with no selector. A tensor joins the group by [naming](crate::Parameter::group) it.
    #[must_use]
    pub fn group(mut self, name: &str, rule: impl Into<AnyRule>) -> Self {
        self.groups.push(RuleChoice { name: name.into(), rule: rule.into(), takes: None });
        self
    }

    fn choose(mut self, takes: impl Into<Selector>, sets: Setting) -> Self {
        self.choices.push(Choice { takes: takes.into(), sets });
        self
    }

    /// Sets the weight decay of the tensors that `takes` picks, whatever their rule. Of several such
    /// choices, the last one counts.
    #[must_use]
    pub fn weight_decay(self, takes: impl Into<Selector>, decay: f64) -> Self {
        self.choose(takes, Setting::WeightDecay(decay))
    }

    /// A [`weight_decay`](Self::weight_decay) of 0.
    #[must_use]
    pub fn no_decay(self, takes: impl Into<Selector>) -> Self {
        self.weight_decay(takes, 0.0)
    }

    /// Multiplies the rate of the tensors that `takes` picks by `factor`. Several factors multiply.
    #[must_use]
    pub fn scale_lr(self, takes: impl Into<Selector>, factor: f64) -> Self {
        self.choose(takes, Setting::LrFactor(factor))
    }

    /// Sets the precision of the tensors that `takes` picks. Of several such choices, the last one
    /// counts.
    #[must_use]
    pub fn precision_by(self, takes: impl Into<Selector>, precision: Precision) -> Self {
        self.choose(takes, Setting::Precision(precision))
    }

    /// Keeps an average of the weights of the tensors that `takes` picks. Of several such choices,
    /// the last one counts.
    #[must_use]
    pub fn average_by(self, takes: impl Into<Selector>, average: impl Into<Average>) -> Self {
        self.choose(takes, Setting::Average(average.into()))
    }

    /// Tells Muon that the tensors which `takes` picks are stacks of matrices, as experts are. The
    /// last two axes are a matrix, and each matrix gets the step that it would get alone.
    #[must_use]
    pub fn stacks(self, takes: impl Into<Selector>) -> Self {
        self.choose(takes, Setting::Stack)
    }

    /// Tells Muon that the tensors which `takes` picks are the filters of a convolution. Each is one
    /// matrix, whose inputs are all axes but that of the outputs. Only a tensor of three axes needs this.
    #[must_use]
    pub fn filters(self, takes: impl Into<Selector>) -> Self {
        self.choose(takes, Setting::Filters)
    }

    /// Tells Muon that each matrix which `takes` picks is several matrices side by side, as fused Q,
    /// K and V are. `outputs` has each block's number of outputs, which are rows in PyTorch's layout.
    /// Each block gets the step that it would get alone.
    #[must_use]
    pub fn blocks(self, takes: impl Into<Selector>, outputs: &[usize]) -> Self {
        self.choose(takes, Setting::Blocks(outputs.into()))
    }

    /// Keeps an average of all the weights: a decay, or an [`Average`].
    #[must_use]
    pub fn average_all(self, average: impl Into<Average>) -> Self {
        Self { average_all: Some(average.into()), ..self }
    }

    /// Multiplies the rate of a named group by `factor`.
    #[must_use]
    pub fn lr_factor(mut self, group: &str, factor: f64) -> Self {
        self.lr_factors.insert(group.into(), factor);
        self
    }

    /// Gives a named group its own precision, in place of that in the options.
    #[must_use]
    pub fn precision(mut self, group: &str, precision: Precision) -> Self {
        self.precisions.insert(group.into(), precision);
        self
    }

    /// Keeps an average of the weights of a named group. For the whole model, call
    /// [`average_all`](Self::average_all).
    #[must_use]
    pub fn average(mut self, group: &str, average: impl Into<Average>) -> Self {
        self.averages.insert(group.into(), average.into());
        self
    }

    /// See `adapter::RecipeExt`.
    pub(crate) fn has_selectors(&self) -> bool {
        self.muon.is_some() || !self.groups.is_empty() || !self.choices.is_empty()
    }

    /// See `adapter::RecipeExt`.
    pub(crate) fn with_rate_from_each_step(self) -> Self {
        Self { rate_source: RateSource::EachStep, ..self }
    }

    /// See `adapter::RecipeExt`.
    pub(crate) fn bind_selectors<G: DeserializeOwned>(
        mut self,
        convert: impl Fn(G) -> Selector,
    ) -> Result<Self, impl std::fmt::Display> {
        let of_split = self.muon.iter_mut().map(|split| &mut split.output_layer);
        let of_groups = self.groups.iter_mut().filter_map(|group| group.takes.as_mut());
        let of_choices = self.choices.iter_mut().map(|choice| &mut choice.takes);
        let mut selectors = of_split.chain(of_groups).chain(of_choices);
        selectors.try_for_each(|selector| selector.bind(&convert)).map(|()| self)
    }
}
