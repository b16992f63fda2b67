//! The recipe of an optimizer, in candle's terms.

use candle_core::Tensor;
use candle_nn::ParamsAdamW;
use cubestep::{AdamW, AnyRule, Recipe, Selector};
use serde::{Deserialize, Serialize};

/// What an [`Optimizer`](crate::Optimizer) is made from: a [`Recipe`], with the same calls and the same
/// JSON. candle's `ParamsAdamW` converts to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct OptimizerConfig {
    pub(crate) recipe: Recipe,
    #[serde(skip)]
    pub(crate) steps_on_host: bool,
}

impl OptimizerConfig {
    /// `rule` for every variable that no group takes. Those variables form the group `"default"`.
    pub fn new(rule: impl Into<AnyRule>) -> Self {
        Recipe::new(rule).into()
    }

    cubestep::adapter::recipe_methods!(Selector);

    /// Holds all state on the host and steps there, on copies of the weights and the gradients. Variables on candle's
    /// Metal device always train in this way. It is not part of the recipe, so the JSON leaves it out.
    ///
    /// On CUDA, [`Precision::on_host`](cubestep::Precision::on_host) is much faster.
    #[must_use]
    pub fn step_on_host(mut self) -> Self {
        self.steps_on_host = true;
        self
    }

    /// [`group_by`](Self::group_by), for the variables for whose name and tensor `takes` is true.
    #[must_use]
    pub fn group(
        self,
        name: &str,
        rule: impl Into<AnyRule>,
        takes: impl Fn(&str, &Tensor) -> bool + Send + Sync + 'static,
    ) -> Self {
        let selector = Selector::test(move |variable| {
            let tensor = variable.native.and_then(|native| native.downcast_ref());
            tensor.is_some_and(|tensor| takes(variable.name, tensor))
        });
        self.group_by(name, rule, selector)
    }
}

impl From<Recipe> for OptimizerConfig {
    fn from(recipe: Recipe) -> Self {
        Self { recipe, steps_on_host: false }
    }
}

impl From<ParamsAdamW> for OptimizerConfig {
    fn from(ParamsAdamW { lr, beta1, beta2, eps, weight_decay }: ParamsAdamW) -> Self {
        Self::new(AdamW::new().lr(lr).betas((beta1, beta2)).eps(eps).weight_decay(weight_decay))
    }
}
