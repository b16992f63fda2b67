//! The recipe of an optimizer, in Burn's terms.

mod selector;

use cubestep::adapter::{Layer, RecipeExt};
use cubestep::{AnyRule, Assignment, ModelTensor, OutputAxis, Recipe};
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::error::Result;
use crate::walk::{Census, Parameter};
pub use selector::Selector;
use selector::{of_param_group, of_parameter};

/// What an [`Optimizer`](crate::Optimizer) is made from: a [`Recipe`], with the same calls and the same
/// JSON.
///
/// Each step is given the one rate, as in Burn's own optimizers. So the default rule's `lr` only serves to
/// turn a group's `lr` into a factor.
///
/// It can be a field of your own `#[derive(Config)]` struct. A rule of your own, or a group that a closure
/// chooses, cannot be serialised.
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
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct OptimizerConfig {
    pub(crate) recipe: Recipe,
}

impl OptimizerConfig {
    /// `rule` for every parameter that no group takes. It may be one of your own.
    pub fn new(rule: impl Into<AnyRule>) -> Self {
        Recipe::new(rule).into()
    }

    cubestep::adapter::recipe_methods!(Selector);

    /// [`group_by`](Self::group_by), for the parameters that `takes` is true for.
    #[must_use]
    pub fn group(
        self,
        name: &str,
        rule: impl Into<AnyRule>,
        takes: impl Fn(&Parameter) -> bool + Send + Sync + 'static,
    ) -> Self {
        let selector = cubestep::Selector::test(of_parameter(takes));
        Self { recipe: self.recipe.group_by(name, rule, selector) }
    }

    /// What each trained parameter of `census` gets. Each choice must take some parameter, be it a
    /// frozen one.
    pub(crate) fn resolve(&self, census: &Census) -> Result<Vec<Assignment>> {
        let parameters: Vec<_> = census.trained.iter().chain(&census.frozen).collect();
        let adapted: Vec<_> = parameters.iter().map(|own| own.adapted_weight()).collect();
        let adapted: Vec<_> = adapted.iter().map(|own| own.as_ref().map(tensor_of)).collect();
        let tensors = parameters.iter().zip(&adapted).map(|(parameter, adapted)| {
            let mut tensor = tensor_of(parameter);
            tensor.adapts = adapted.as_ref();
            tensor
        });
        let mut assigned = self.recipe.resolve(&tensors.collect::<Vec<_>>())?;
        assigned.truncate(census.trained.len());
        Ok(assigned)
    }

    /// What `parameter` gets. With a `group`, that group gives the rule.
    pub(crate) fn assign(&self, parameter: &Parameter, group: Option<&str>) -> Result<Assignment> {
        let adapted = parameter.adapted_weight();
        let adapted = adapted.as_ref().map(tensor_of);
        let mut tensor = tensor_of(parameter);
        tensor.adapts = adapted.as_ref();
        tensor.group = group;
        Ok(self.recipe.assign(&tensor)?)
    }
}

/// `parameter` as a recipe sees it.
fn tensor_of(parameter: &Parameter) -> ModelTensor<'_> {
    let mut tensor = ModelTensor::new(&parameter.path, &parameter.shape);
    tensor.native = Some(parameter);
    tensor.layer = match parameter.output_axis {
        Some(OutputAxis::Last) => Layer::Linear,
        Some(_) => Layer::Filters,
        None if parameter.is_transposed_filter => Layer::TransposedFilters,
        None => Layer::Other,
    };
    tensor
}

impl From<Recipe> for OptimizerConfig {
    fn from(recipe: Recipe) -> Self {
        Self { recipe: recipe.with_rate_from_each_step() }
    }
}

impl<'de> Deserialize<'de> for OptimizerConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let recipe = Recipe::deserialize(deserializer)?.bind_selectors(of_param_group);
        Ok(recipe.map_err(de::Error::custom)?.into())
    }
}

impl burn::config::Config for OptimizerConfig {}

/// The JSON, as for Burn's own configs. What cannot be serialised prints as with `Debug`.
impl std::fmt::Display for OptimizerConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&serde_json::to_string_pretty(self).unwrap_or_else(|_| format!("{self:?}")))
    }
}
