//! Reading and changing the groups and the options between steps.

use super::settings::ratio_at;
use super::{Optimizer, next_generation};
use crate::check;
use crate::error::{Checked, ErrorKind, Result, named};
use crate::plan::batch::check_bindings;
use crate::recipe::{Options, RateSource, only_decays};
use crate::rules::{AnyRule, DEFAULT_GROUP, Group, LR, Precision, Rule};
use crate::runtime::Buffer;

impl Optimizer {
    /// Runs the public call `operation`, which changes settings that the device has a copy of.
    pub(super) fn change_settings(
        &mut self,
        operation: &'static str,
        change: impl FnOnce(&mut Self) -> Checked,
    ) -> Result<()> {
        named(operation, || {
            change(self)?;
            self.tell_callers_graph()
        })
    }

    /// Uploads the settings now, if a graph of the caller's reads them.
    pub(super) fn tell_callers_graph(&mut self) -> Checked {
        if !self.controls.are_captured {
            return Ok(());
        }
        match self.controls.upload(&self.options, &self.groups) {
            // wgpu refuses an upload within a capture, and then fails the capture itself. So no graph
            // can miss the change, which stands, and which the next step uploads.
            Err(ErrorKind::Device { .. }) if self.controls.is_in_callers_capture() => Ok(()),
            outcome => outcome,
        }
    }

    /// Refuses a call that uploads weights or state, which each replay of the caller's graph would upload again.
    pub(super) fn check_no_callers_capture(&self) -> Checked {
        if !self.controls.is_in_callers_capture() {
            return Ok(());
        }
        Err(ErrorKind::Misuse {
            cause: "a graph is being captured, whose replays would all start from these values"
                .into(),
            remedy: "make this call before the capture".into(),
        })
    }

    /// Adds a parameter group. Its rule may differ from those of the other groups. If it has the default
    /// group's rule, it takes each setting that it leaves unset from that group, as that now stands.
    pub fn add_group(&mut self, name: &str, rule: impl Into<AnyRule>) -> Result<()> {
        self.change_settings("add_group", |optimizer| {
            let rule = rule.into();
            let default = &optimizer.groups.list[0];
            let has_one_rate = optimizer.recipe.rate_source != RateSource::EachGroup;
            let follows = rule.sets(LR) == Some(false)
                && (has_one_rate || rule.is_same_rule(&default.settings));
            let mut settings = rule.inheriting(&default.settings);
            if follows {
                settings = settings.with_lr(default.lr);
            }
            let mut group = Group::new(name, &settings, optimizer.options.get_precision())?;
            group.lr_ratio = ratio_at(&group, default.lr);
            group.has_own_rate = !follows;
            group.shares_default_average = only_decays(&rule, &default.settings);
            let shared = default.average.filter(|_| group.shares_default_average);
            match shared.or(optimizer.recipe.average_all) {
                Some(average) => optimizer.push_group(group.with_average(average)?),
                None => optimizer.push_group(group),
            }
        })
    }

    pub(super) fn push_group(&mut self, group: Group) -> Checked {
        check_bindings(group.state.len(), self.device().limits())?;
        let room = self.controls.room_for(self.groups.controls() + group.values.len())?;
        self.groups.push(group)?;
        self.controls.move_into(room);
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
        // A variant with another decay follows its group, so a loop must not change it a second time.
        let named = self.groups.list.iter().filter(|group| group.variant.decay.is_none());
        named.map(|group| &*group.name).collect::<Vec<_>>().into_iter()
    }

    /// The settings of a group whose rule is `R`.
    pub fn group<R: Rule>(&self, name: &str) -> Result<&R> {
        named("group", || self.groups.list[self.groups.index_of(name)?].settings())
    }

    /// Replaces a group's settings, from the next step on. The rule and its state arrays must stay
    /// the same, so `amsgrad` cannot be turned on or off.
    ///
    /// If `rule` has no `lr` of its own, the group keeps its rate. A group with the default group's
    /// rule takes any other unset setting from that group. Once you have called
    /// [`set_learning_rate`](Self::set_learning_rate), the group keeps its rate in any case. An `lr`
    /// is then an error, unless it is the group's present rate or the rate that the group was made with.
    pub fn set_group(&mut self, name: &str, rule: impl Into<AnyRule>) -> Result<()> {
        if self.is_scheduled {
            return self.set_group_but_rate(name, rule);
        }
        self.change_settings("set_group", |optimizer| {
            let rule = rule.into();
            let present = optimizer.groups.list[optimizer.groups.index_of(name)?].lr;
            let sets_rate = rule.sets(LR) != Some(false) && rule.lr() != present;
            optimizer.replace_settings(name, &rule, sets_rate)
        })
    }

    /// See `adapter::OptimizerExt`.
    pub(crate) fn set_group_but_rate(
        &mut self,
        name: &str,
        rule: impl Into<AnyRule>,
    ) -> Result<()> {
        self.change_settings("set_group", |optimizer| {
            let rule = rule.into();
            let present = optimizer.groups.list[optimizer.groups.index_of(name)?].lr;
            let is_known = rule.lr() == present || Some(rule.lr()) == optimizer.recipe.lr_of(name);
            if rule.sets(LR) == Some(true) && !is_known {
                return Err(ErrorKind::Misuse {
                    cause: format!("the new settings of group {name:?} have another `lr`"),
                    remedy: "leave it unset, since only the schedule, `lr_factor` and `set_lr` change a rate".into(),
                });
            }
            optimizer.replace_settings(name, &rule, false)
        })
    }

    fn replace_settings(&mut self, name: &str, rule: &AnyRule, sets_rate: bool) -> Checked {
        let parent = if name == DEFAULT_GROUP { rule } else { &self.groups.list[0].settings };
        let settings = rule.inheriting(parent);
        self.change_family(name, sets_rate, |group| match sets_rate {
            true => group.with(&settings),
            false => group.with(&settings.with_lr(group.lr)),
        })
    }

    /// Puts each group in the place with its index.
    pub(super) fn replace_groups(&mut self, groups: impl IntoIterator<Item = (usize, Group)>) {
        for (index, group) in groups {
            let old = &mut self.groups.list[index];
            self.controls.are_current &= (group.lr, &group.values) == (old.lr, &old.values);
            *old = group;
        }
    }

    /// Sets the precision of a group that has no tensors yet, in place of [`Options::precision`].
    pub fn set_precision(&mut self, group: &str, precision: Precision) -> Result<()> {
        named("set_precision", || {
            let members = self.groups.members_of(group)?;
            let is_member = |tensor: &usize| members.contains(&self.groups.row_of(*tensor).group);
            if let Some(tensor) = (0..self.store.tensors.len()).find(is_member) {
                let tensor = &self.store.tensors[tensor].name;
                let name = format!("a new precision for group {group:?}, which has {tensor:?},");
                return Err(ErrorKind::Unexpected { name });
            }
            members
                .into_iter()
                .try_for_each(|index| self.groups.list[index].set_precision(precision))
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
        self.change_settings("set_max_grad_norm", |optimizer| {
            let options = optimizer.options.max_grad_norm(max_norm);
            options.check()?;
            if !optimizer.options.skips_nonfinite() {
                if optimizer.controls.are_captured {
                    return Err(ErrorKind::Misuse {
                        cause: "a graph of yours has captured a step that measures no norm".into(),
                        remedy: "give the options a `max_grad_norm` from the start, which may be infinite".into(),
                    });
                }
                optimizer.generation = next_generation();
            }
            optimizer.controls.are_current &= options == optimizer.options;
            optimizer.options = options;
            Ok(())
        })
    }

    /// Multiplies every gradient as it is read, before the norm is taken. The scale starts at 1, and holds until
    /// you set it again. For the mean of `n` micro-batches, give `1 / n`.
    pub fn set_grad_scale(&mut self, grad_scale: f64) -> Result<()> {
        self.change_settings("set_grad_scale", |optimizer| {
            let grad_scale = check::finite("grad_scale", grad_scale)? as f32;
            optimizer.controls.are_current &= grad_scale == optimizer.controls.grad_scale;
            optimizer.controls.grad_scale = grad_scale;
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
                let average = average.map_or(String::new(), |average| format!(", {average:?}"));
                Ok(format!("group {name:?}: {rule} {}, {precision:?}{average}", group.to_json()?))
            });
            let own =
                [format!("{:?}", self.options), format!("grad_scale {}", self.controls.grad_scale)];
            let own_averages = self.groups.rows.iter().filter_map(|row| {
                let group = &self.groups.list[row.group].name;
                Some(Ok(format!("some tensors of group {group:?}: {:?}", row.average?)))
            });
            own.into_iter().map(Ok).chain(groups).chain(own_averages).collect()
        })
    }
}
