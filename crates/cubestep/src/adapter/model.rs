//! From a recipe and a framework's model to the optimizer's tensors.

use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::check;
use crate::error::{self, named};
use crate::optimizer::Parameter;
use crate::recipe::{Assignment, ModelTensor, Recipe, Selector};
use crate::rules::{AnyRule, Average, Precision};
use crate::runtime::Buffer;
use crate::tensor::MatrixLayout;

/// All that a recipe decides for one tensor, with nothing left to the tensor's group.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorSettings {
    /// The name of the tensor's group.
    pub group: String,
    /// The rule, with every setting, and with the tensor's own rate and weight decay.
    pub rule: AnyRule,
    /// How the state is held.
    pub precision: Precision,
    /// The average of the weights, if there is one.
    pub average: Option<Average>,
    /// What Muon takes for the tensor's matrices.
    pub layout: MatrixLayout,
}

/// What an adapter can do with a [`Recipe`].
pub trait RecipeExt: Sized {
    /// Whether any choice picks its tensors with a selector. If none does, the tensors need no names.
    fn has_selectors(&self) -> bool;

    /// The recipe for a framework that gives each step its rate, and tells each tensor's
    /// [`Layer`](super::Layer), as Burn does.
    #[must_use]
    fn with_rate_from_each_step(self) -> Self;

    /// [`resolve`](Recipe::resolve), for a framework that holds the settings of its groups itself.
    fn settings_of(&self, tensors: &[ModelTensor]) -> error::Result<Vec<TensorSettings>>;

    /// Converts the framework's own selectors, of type `G`, after serde has read the recipe.
    /// [`SelectorExt::of_framework`] makes such selectors.
    fn bind_selectors<G: DeserializeOwned>(
        self,
        convert: impl Fn(G) -> Selector,
    ) -> Result<Self, impl Display>;
}

impl RecipeExt for Recipe {
    fn has_selectors(&self) -> bool {
        Self::has_selectors(self)
    }

    fn with_rate_from_each_step(self) -> Self {
        Self::with_rate_from_each_step(self)
    }

    fn settings_of(&self, tensors: &[ModelTensor]) -> error::Result<Vec<TensorSettings>> {
        let assignments = self.resolve(tensors)?;
        named("resolve", || {
            let groups = self.plan_groups()?;
            let settings = assignments.into_iter().map(|chosen| {
                let group = groups.iter().find(|group| *group.name == *chosen.group);
                let group = check::present(format_args!("group {:?}", chosen.group), group)?;
                let mut rule = group.settings.with_lr(group.lr * chosen.lr_factor);
                if let Some(decay) = chosen.weight_decay {
                    rule = rule.with_weight_decay(decay)?;
                }
                Ok(TensorSettings {
                    group: chosen.group,
                    rule,
                    precision: chosen.precision.unwrap_or(group.precision),
                    average: chosen.average.or(group.average),
                    layout: chosen.layout,
                })
            });
            settings.collect()
        })
    }

    fn bind_selectors<G: DeserializeOwned>(
        self,
        convert: impl Fn(G) -> Selector,
    ) -> Result<Self, impl Display> {
        Self::bind_selectors(self, convert)
    }
}

/// What an adapter can do with a [`Selector`].
pub trait SelectorExt {
    /// A [`test`](Selector::test) that serialises as `own`, which is the framework's own selector.
    fn of_framework(
        own: &impl Serialize,
        closure: impl Fn(&ModelTensor) -> bool + Send + Sync + 'static,
    ) -> Self;
}

impl SelectorExt for Selector {
    fn of_framework(
        own: &impl Serialize,
        closure: impl Fn(&ModelTensor) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self::of_framework(own, closure)
    }
}

/// What an adapter can do with a [`Parameter`].
pub trait ParameterExt<'a> {
    /// [Adopted](Parameter::adopted) weights that checkpoints save and load, as if they were owned.
    fn adopted_and_saved(name: &str, weights: &Buffer) -> Self;

    /// Gives the tensor what [`Recipe::resolve`] has chosen for it.
    #[must_use]
    fn assigned(self, assignment: &'a Assignment) -> Self;
}

impl<'a> ParameterExt<'a> for Parameter<'a> {
    fn adopted_and_saved(name: &str, weights: &Buffer) -> Self {
        Self::adopted_and_saved(name, weights)
    }

    fn assigned(self, assignment: &'a Assignment) -> Self {
        Self::assigned(self, assignment)
    }
}
