//! From a recipe and a framework's model to the optimizer's tensors.

use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::optimizer::Parameter;
use crate::recipe::{Assignment, ModelTensor, Recipe, Selector};
use crate::runtime::Buffer;

/// What an adapter can do with a [`Recipe`].
pub trait RecipeExt: Sized {
    /// Whether any choice picks its tensors with a selector. If none does, the tensors need no names.
    fn has_selectors(&self) -> bool;

    /// The recipe for a framework that gives each step its rate, and tells each tensor's
    /// [`Layer`](super::Layer), as Burn does.
    #[must_use]
    fn with_rate_from_each_step(self) -> Self;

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
