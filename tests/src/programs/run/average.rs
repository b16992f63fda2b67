//! The calls on the average of the weights.

use anyhow::{Context, Result};
use cubestep::Optimizer;

use super::Run;
use crate::compare::refused;
use crate::programs::arena::{Arena, Item};
use crate::programs::check;
use crate::programs::model::Holder;
use crate::programs::program::{Gradients, Route, name};
use crate::programs::subject::group_name;

impl Run<'_> {
    /// Changes the decay of a group's average. A group that has tensors and no average must refuse to start one.
    pub fn set_average(&mut self, group: usize, decay: f64) -> Result<()> {
        let has_tensors = self.subject.members().any(|member| member.tensor.group == group);
        match &mut self.subject.form.formats[group].average {
            Some(old) => *old = decay,
            None if has_tensors => {
                let outcome = self.subject.shards[0].set_average(&group_name(group), decay);
                return refused(outcome, "an average");
            }
            None => return Ok(()),
        }
        self.subject.each(|shard| shard.set_average(&group_name(group), decay))
    }

    /// Has the averages written to copies of the caller's weights, and then swaps them in and out.
    pub fn evaluate(&mut self) -> Result<()> {
        self.write_averages()?;
        let averaged = self.subject.members().filter(|member| member.has_average);
        let holders: Vec<_> = averaged.map(|member| member.holder).collect();
        if holders.is_empty() || holders.contains(&Holder::Lent) {
            let why = if holders.is_empty() { "a tensor with an average" } else { "lent" };
            return refused(self.subject.shards[0].swap_in_average(), why);
        }

        self.subject.each(Optimizer::swap_in_average)?;
        for (id, held) in self.subject.snapshot_with(&[])?.tensors {
            let want = self.before.tensors[&id].evaluated();
            check::array("the swapped buffer", &held.buffer, &want).with_context(|| name(id))?;
        }
        let grads = self.upload(Route::Step, &Gradients::plain(0))?;
        let first = &mut self.subject.shards[0];
        let path = self.folder.path().join("swapped");
        refused(first.step(&grads.views[0]), "swapped in")?;
        refused(first.save(path, &Default::default()), "swapped in")?;
        refused(first.swap_in_average(), "swapped in")?;
        self.subject.each(Optimizer::swap_out_average)
    }

    fn write_averages(&self) -> Result<()> {
        let all = self.before.tensors.values();
        for held in all.filter(|held| held.member.has_average && !held.member.tensor.owned) {
            let member = held.member;
            let name = name(held.member.tensor.id);
            let dtype = member.dtype;
            let offset = member.tensor.offset;
            let copy = Item { values: &held.buffer, dtype, offset, pool: 0 };
            let arena = Arena::new(&self.subject.device, [copy])?;
            for (shard, optimizer) in self.subject.shards.iter().enumerate() {
                let own = member.shard(shard, self.subject.form.shards);
                optimizer.write_average(&name, &arena.view(0)?.slice(own)?)?;
            }
            let want = held.evaluated();
            check::array("the written average", &arena.read()?[0], &want).context(name)?;
        }
        Ok(())
    }
}
