//! Learning rates.
//!
//! The *one rate* is the default group's. Every other group has a ratio to it, which only `set_lr`,
//! `set_group` and a load change. A tensor's rate is its group's, times a factor that never changes.

use super::Optimizer;
use super::settings::{following, ratio_at};
use crate::check;
use crate::error::{Checked, Result, named};
use crate::rules::{DEFAULT_GROUP, Group};

impl Optimizer {
    /// The *one rate*, which is the default group's.
    pub fn learning_rate(&self) -> f64 {
        self.groups.list[0].lr
    }

    /// Sets the one rate from the next step on, and moves the rate of every group in proportion. This
    /// is the call for a [`Schedule`](crate::Schedule).
    ///
    /// ```
    /// use cubestep::{AdamW, Device, Optimizer, Options};
    /// let mut optimizer = Optimizer::new(&Device::best()?, AdamW::new().lr(0.5), Options::new())?;
    /// optimizer.add_group("head", AdamW::new().lr(2.0))?;
    /// optimizer.set_learning_rate(0.0)?;
    /// optimizer.set_learning_rate(0.25)?;
    /// assert_eq!(optimizer.lr("head")?, 1.0);
    /// # Ok::<(), cubestep::Error>(())
    /// ```
    pub fn set_learning_rate(&mut self, lr: f64) -> Result<()> {
        self.change_settings("set_learning_rate", |optimizer| {
            let groups = optimizer.groups.list.iter().map(|group| following(group, lr));
            let groups = groups.collect::<Checked<Vec<_>>>()?;
            optimizer.replace_groups(groups.into_iter().enumerate());
            optimizer.is_scheduled = true;
            Ok(())
        })
    }

    /// A group's learning rate, whatever its rule.
    pub fn lr(&self, group: &str) -> Result<f64> {
        named("lr", || Ok(self.groups.list[self.groups.index_of(group)?].lr))
    }

    /// Sets the learning rate of one group alone, from the next step on.
    /// [`set_learning_rate`](Self::set_learning_rate) then keeps the groups' new ratios.
    pub fn set_lr(&mut self, group: &str, lr: f64) -> Result<()> {
        self.change_settings("set_lr", |optimizer| {
            optimizer.change_family(group, true, |member| member.with_lr(lr))
        })
    }

    /// Changes the group `name` and its variants, all or none. With `sets_rate`, the ratios follow
    /// the new rate.
    pub(super) fn change_family(
        &mut self,
        name: &str,
        sets_rate: bool,
        change: impl Fn(&Group) -> Checked<Group>,
    ) -> Checked {
        let old_rate = self.learning_rate();
        let mut changed = Vec::new();
        for index in self.groups.members_of(name)? {
            let mut new = change(&self.groups.list[index])?;
            if name == DEFAULT_GROUP {
                new.lr_ratio = Some(1.0);
                new.has_own_rate = false;
            } else if sets_rate {
                // Beside a one rate of 0, a rate of 0 may be a warm-up's, or be meant to freeze.
                new.lr_ratio = ratio_at(&new, old_rate).filter(|_| old_rate > 0.0);
                new.has_own_rate = true;
            }
            changed.push((index, new));
        }
        self.replace_groups(changed);

        let new_rate = self.learning_rate();
        if new_rate != old_rate && new_rate > 0.0 {
            // A rate that was 0 along with the one rate says nothing of its ratio.
            let tells_ratio = |group: &&mut Group| group.lr > 0.0 || old_rate > 0.0;
            for group in self.groups.list.iter_mut().filter(tells_ratio) {
                group.lr_ratio = ratio_at(group, new_rate);
                group.has_own_rate |= group.family() != DEFAULT_GROUP;
            }
        }
        Ok(())
    }

    /// See `adapter::OptimizerExt`.
    pub(crate) fn set_lrs(&mut self, tensors: &[usize], rates: &[f64]) -> Result<()> {
        named("set_lr", || {
            rates.iter().try_for_each(|&lr| check::non_negative("lr", lr).map(drop))?;
            let mut of_groups = vec![None; self.groups.list.len()];
            for (&tensor, &lr) in tensors.iter().zip(rates) {
                let group = self.groups.rows[self.row_index(tensor)?].group;
                let mut own_lr = None;
                if lr != *of_groups[group].get_or_insert(lr) {
                    own_lr = Some(following(&self.groups.list[group], lr)?.lr);
                    self.separate(tensor)?;
                }
                let row = &mut self.groups.rows[self.groups.rows_of_tensors[tensor]];
                self.controls.are_current &= row.own_lr == own_lr;
                row.own_lr = own_lr;
            }
            let Some(&first) = rates.first() else { return Ok(()) };
            let groups = self.groups.list.iter().zip(of_groups);
            let groups = groups.map(|(group, lr)| following(group, lr.unwrap_or(first)));
            let groups = groups.collect::<Checked<Vec<_>>>()?;
            self.replace_groups(groups.into_iter().enumerate());
            Ok(())
        })
    }

    /// See `adapter::OptimizerExt`.
    pub(crate) fn separate_lrs(&mut self, tensors: &[usize]) -> Result<()> {
        named("set_lr", || tensors.iter().try_for_each(|&tensor| self.separate(tensor)))
    }

    fn row_index(&self, tensor: usize) -> Checked<usize> {
        let row = self.groups.rows_of_tensors.get(tensor).copied();
        check::present(format_args!("tensor {tensor}"), row)
    }

    /// Gives a tensor its own row of the controls, if it has none.
    fn separate(&mut self, tensor: usize) -> Checked {
        let row = self.groups.rows[self.row_index(tensor)?];
        if row.is_private {
            return Ok(());
        }
        let len = self.groups.controls() + self.groups.list[row.group].values.len();
        let room = self.controls.room_for(len)?;
        self.controls.move_into(room);
        let offset = self.groups.separate(tensor);
        let parts = &mut self.store.parts;
        for part in &mut parts.list[parts.of_tensors[tensor].clone()] {
            part.group_offset = offset;
        }
        self.outdate_plans();
        Ok(())
    }
}
