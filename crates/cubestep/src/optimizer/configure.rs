//! Reading and changing the groups and the options between steps.

use std::sync::Arc;

use super::settings::Options;
use super::{Optimizer, next_generation};
use crate::check;
use crate::error::{Checked, ErrorKind, Result, named};
use crate::plan::batch::check_bindings;
use crate::rules::{AnyRule, Group, Precision, Rule};
use crate::runtime::Buffer;

impl Optimizer {
    /// Adds a parameter group. Its rule may differ from those of the other groups.
    pub fn add_group(&mut self, name: &str, rule: impl Rule) -> Result<()> {
        named("add_group", || self.push_group(name, Arc::new(rule)))
    }

    pub(super) fn push_group(&mut self, name: &str, rule: Arc<dyn AnyRule>) -> Checked {
        let group = Group::new(name, rule, self.options.get_precision())?;
        self.groups.check_new(name)?;
        check_bindings(group.state.len(), self.device().limits())?;
        self.controls.reserve(self.groups.controls() + group.values.len())?;
        self.groups.push(group);
        self.generation = next_generation();
        Ok(())
    }

    /// The names of the groups, in the order in which they were added.
    ///
    /// ```
    /// use cubestep::{AdamW, Device, Optimizer, Options};
    /// let mut optimizer = Optimizer::new(&Device::best()?, AdamW::new().lr(0.5), Options::new())?;
    /// optimizer.add_group("head", AdamW::new().lr(2.0))?;
    ///
    /// // Halve every group's learning rate.
    /// for group in optimizer.groups().map(String::from).collect::<Vec<_>>() {
    ///     optimizer.set_lr(&group, optimizer.lr(&group)? / 2.0)?;
    /// }
    /// assert_eq!(optimizer.lr("head")?, 1.0);
    /// # Ok::<(), cubestep::Error>(())
    /// ```
    pub fn groups(&self) -> impl ExactSizeIterator<Item = &str> {
        self.groups.list.iter().map(|group| &*group.name)
    }

    /// The settings of a group whose rule is `R`.
    pub fn group<R: Rule>(&self, name: &str) -> Result<&R> {
        named("group", || self.groups.list[self.groups.index_of(name)?].settings())
    }

    /// Replaces a group's settings, from the next step on. The rule and its state arrays must stay
    /// the same, so `amsgrad` cannot be turned on or off.
    pub fn set_group(&mut self, name: &str, rule: impl Rule) -> Result<()> {
        named("set_group", || {
            self.change_group(self.groups.index_of(name)?, |group| group.with(rule))
        })
    }

    /// A group's learning rate, whatever its rule.
    pub fn lr(&self, group: &str) -> Result<f64> {
        named("lr", || Ok(self.groups.list[self.groups.index_of(group)?].lr))
    }

    /// Sets a group's learning rate, from the next step on.
    pub fn set_lr(&mut self, group: &str, lr: f64) -> Result<()> {
        named("set_lr", || {
            self.change_group(self.groups.index_of(group)?, |group| group.with_lr(lr))
        })
    }

    pub(super) fn change_group(
        &mut self,
        index: usize,
        change: impl FnOnce(&Group) -> Checked<Group>,
    ) -> Checked {
        let changed = change(&self.groups.list[index])?;
        self.controls.are_current &= changed.values == self.groups.list[index].values;
        self.groups.list[index] = changed;
        Ok(())
    }

    /// Sets the precision of a group that has no tensors yet, in place of [`Options::precision`].
    pub fn set_precision(&mut self, group: &str, precision: Precision) -> Result<()> {
        named("set_precision", || {
            let index = self.groups.index_of(group)?;
            self.check_no_tensors(group, "a new precision")?;
            self.groups.list[index].set_precision(precision)
        })
    }

    /// Refuses `change` to a group that has tensors.
    pub(super) fn check_no_tensors(&self, group: &str, change: &str) -> Checked {
        self.store.tensors.iter().find(|tensor| *tensor.group == *group).map_or(Ok(()), |tensor| {
            Err(ErrorKind::Unexpected {
                name: format!("{change} for group {group:?}, which has {:?},", tensor.name),
            })
        })
    }

    /// Whether a group's rule refuses a [shard](crate::Parameter::range_of) that is only some of its tensor.
    pub fn needs_whole_tensors(&self, group: &str) -> Result<bool> {
        named("needs_whole_tensors", || {
            Ok(self.groups.list[self.groups.index_of(group)?].needs_whole_tensors())
        })
    }

    /// The options as they now stand.
    pub fn options(&self) -> Options {
        self.options
    }

    /// Clips the norm over all gradients to `max_norm`, from the next step on. Infinity clips nothing.
    ///
    /// A recording follows the new value. But if the optimizer did not skip before, this turns skipping on,
    /// and a step then needs a new recording.
    ///
    /// ```
    /// use cubestep::{AdamW, Device, Optimizer, Options};
    /// let mut optimizer = Optimizer::new(&Device::best()?, AdamW::new(), Options::new().max_grad_norm(0.1))?;
    /// optimizer.set_max_grad_norm(1.0)?;
    /// assert_eq!(optimizer.options().get_max_grad_norm(), Some(1.0));
    /// # Ok::<(), cubestep::Error>(())
    /// ```
    pub fn set_max_grad_norm(&mut self, max_norm: f64) -> Result<()> {
        named("set_max_grad_norm", || {
            let options = self.options.max_grad_norm(max_norm);
            options.check()?;
            if !self.options.skips_nonfinite() {
                self.generation = next_generation();
            }
            self.controls.are_current &= options == self.options;
            self.options = options;
            Ok(())
        })
    }

    /// Multiplies every gradient as it is read, before the norm is taken. The scale starts at 1, and holds until
    /// you set it again. For the mean of `n` micro-batches, give `1 / n`.
    pub fn set_grad_scale(&mut self, grad_scale: f64) -> Result<()> {
        named("set_grad_scale", || {
            let grad_scale = check::finite("grad_scale", grad_scale)? as f32;
            self.controls.are_current &= grad_scale == self.controls.grad_scale;
            self.controls.grad_scale = grad_scale;
            Ok(())
        })
    }

    /// The one f32 that the next backward pass must multiply its loss by. It is 1 without a
    /// [`LossScale`](crate::LossScale). A kernel that reads this buffer after a step sees the new value.
    pub fn loss_scale(&self) -> &Buffer {
        &self.controls.loss_scale
    }

    /// The options, and each group's rule, settings and precision, as lines of text.
    ///
    /// Shards that give the same lines are set up alike. The wording may change in any release.
    pub fn describe(&self) -> Result<Vec<String>> {
        named("describe", || {
            let groups = self.groups.list.iter().map(|group| {
                let Group { name, rule, precision, average, .. } = group;
                let average = average.map_or(String::new(), |decay| format!(", average {decay}"));
                Ok(format!("group {name:?}: {rule} {}, {precision:?}{average}", group.to_json()?))
            });
            let own =
                [format!("{:?}", self.options), format!("grad_scale {}", self.controls.grad_scale)];
            own.into_iter().map(Ok).chain(groups).collect()
        })
    }
}
