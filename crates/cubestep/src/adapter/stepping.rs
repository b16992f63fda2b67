//! The optimizer's calls for a framework that has its own schedule, graphs or exchange between ranks.

use crate::error::Result;
use crate::optimizer::{CapturedStep, IntoGradients, Optimizer};
use crate::recipe::Recipe;
use crate::rules::AnyRule;
use crate::runtime::{Buffer, Device};

/// What an adapter can do with an [`Optimizer`].
pub trait OptimizerExt: Sized {
    /// An optimizer with no tensors yet, whose `recipe` the adapter [resolves](Recipe::resolve) itself.
    fn with_recipe(device: &Device, recipe: &Recipe) -> Result<Self>;

    /// Renames a tensor. The name seeds the tensor's rounding noise, so the noise changes too. A gradient
    /// slab that exists keeps the old name.
    fn rename(&mut self, tensor: &str, name: &str) -> Result<()>;

    /// [`set_group`](Optimizer::set_group) in the middle of a schedule, where a rule's `lr` could mean
    /// the present rate or the peak rate. So a rule with another rate is refused.
    fn set_group_but_rate(&mut self, name: &str, rule: impl Into<AnyRule>) -> Result<()>;

    /// Gives each of `tensors`, which are numbered as they were added, its own value of the default
    /// group's rate. A group takes the rate of the first of its tensors.
    fn set_lrs(&mut self, tensors: &[usize], rates: &[f64]) -> Result<()>;

    /// Lets the rates of `tensors` part from those of their groups later, without making a graph stale.
    fn separate_lrs(&mut self, tensors: &[usize]) -> Result<()>;

    /// For each part, the sum of the gradients that it has [accumulated](Optimizer::accumulate) since the
    /// last step, if it has had any.
    fn accumulated(&self) -> Vec<Option<&Buffer>>;

    /// A [`step_lent`](Optimizer::step_lent) on further tensors, which belongs to the same training step
    /// as the last call. The averages count that step once.
    fn continue_step_lent<'a>(
        &mut self,
        pairs: impl IntoIterator<Item = Option<(&'a Buffer, &'a Buffer)>>,
    ) -> Result<()>;

    /// Call this after each step that has left out a lent tensor with an average. `lent` has the weights of such
    /// parts, and `None` for each other part. Their averages then move as with
    /// [`insert_idle`](crate::Gradients::insert_idle).
    fn move_idle_averages<'a>(
        &mut self,
        lent: impl IntoIterator<Item = Option<&'a Buffer>>,
    ) -> Result<()>;

    /// [`measure`](Optimizer::measure), with no wait. The measurement goes to the four f32 of `out`.
    fn measure_into<'a>(&mut self, grads: impl IntoGradients<'a>, out: &Buffer) -> Result<()>;

    /// [`apply`](Optimizer::apply), with each shard's measurement in `measurements`, which must begin
    /// its allocation.
    fn apply_from<'a>(
        &mut self,
        grads: impl IntoGradients<'a>,
        measurements: &Buffer,
    ) -> Result<()>;

    /// Puts the averages in the place of the weights, and keeps no copy.
    fn overwrite_with_averages(&mut self) -> Result<()>;

    /// Lets each average go on from the weights, once the averages have become the weights for good.
    /// For lent weights, [`move_idle_averages`](Self::move_idle_averages) must follow.
    fn note_averages_are_weights(&mut self) -> Result<()>;

    /// Gives up Muon's work memory until the next step, for a framework whose own passes can use it meanwhile. Every
    /// recording becomes stale. It returns whether there was any such memory.
    fn release_work_memory(&mut self) -> bool;

    /// Makes steps change nothing, until [`end_warm_up`](Self::end_warm_up). A framework's graph that
    /// captures such a step takes a real one when it is replayed.
    fn begin_warm_up(&mut self);

    /// Lets steps train again, and returns what a graph of the last step needs.
    fn end_warm_up(&mut self) -> CapturedStep;

    /// Brings the settings on the device up to date for a replay of `step`, which must follow.
    fn prepare_replay(&mut self, step: &CapturedStep) -> Result<()>;
}

impl OptimizerExt for Optimizer {
    fn with_recipe(device: &Device, recipe: &Recipe) -> Result<Self> {
        Self::with_recipe(device, recipe)
    }

    fn rename(&mut self, tensor: &str, name: &str) -> Result<()> {
        Self::rename(self, tensor, name)
    }

    fn set_group_but_rate(&mut self, name: &str, rule: impl Into<AnyRule>) -> Result<()> {
        Self::set_group_but_rate(self, name, rule)
    }

    fn set_lrs(&mut self, tensors: &[usize], rates: &[f64]) -> Result<()> {
        Self::set_lrs(self, tensors, rates)
    }

    fn separate_lrs(&mut self, tensors: &[usize]) -> Result<()> {
        Self::separate_lrs(self, tensors)
    }

    fn accumulated(&self) -> Vec<Option<&Buffer>> {
        Self::accumulated(self)
    }

    fn continue_step_lent<'a>(
        &mut self,
        pairs: impl IntoIterator<Item = Option<(&'a Buffer, &'a Buffer)>>,
    ) -> Result<()> {
        Self::continue_step_lent(self, pairs)
    }

    fn move_idle_averages<'a>(
        &mut self,
        lent: impl IntoIterator<Item = Option<&'a Buffer>>,
    ) -> Result<()> {
        Self::move_idle_averages(self, lent)
    }

    fn measure_into<'a>(&mut self, grads: impl IntoGradients<'a>, out: &Buffer) -> Result<()> {
        Self::measure_into(self, grads, out)
    }

    fn apply_from<'a>(
        &mut self,
        grads: impl IntoGradients<'a>,
        measurements: &Buffer,
    ) -> Result<()> {
        Self::apply_from(self, grads, measurements)
    }

    fn overwrite_with_averages(&mut self) -> Result<()> {
        Self::overwrite_with_averages(self)
    }

    fn note_averages_are_weights(&mut self) -> Result<()> {
        Self::note_averages_are_weights(self)
    }

    fn release_work_memory(&mut self) -> bool {
        Self::release_work_memory(self)
    }

    fn begin_warm_up(&mut self) {
        Self::begin_warm_up(self);
    }

    fn end_warm_up(&mut self) -> CapturedStep {
        Self::end_warm_up(self)
    }

    fn prepare_replay(&mut self, step: &CapturedStep) -> Result<()> {
        Self::prepare_replay(self, step)
    }
}
