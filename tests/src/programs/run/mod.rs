//! Makes a program's calls, and checks the whole optimizer after each.

mod average;
mod refusals;
mod steps;

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};
use cubestep::{Checkpoint, DType, Device, GradientSlab, LoadOptions, LossScale};
use tempfile::TempDir;

use super::check;
use super::model::number::Number;
use super::model::storage::rounding_to;
use super::model::{Changes, Group, Holder, Member, Snapshot, Values, Wanted, first_loss_scale};
use super::program::{Call, Form, Numbers, Program, Tensor, name};
use super::subject::{Subject, group_name};
use crate::compare::{equal, refused};
pub use refusals::Refusal;
use steps::Recorded;

/// A program that is running.
pub struct Run<'a> {
    program: &'a Program,
    pub subject: Subject,
    /// What was read after the last call.
    pub before: Snapshot,
    pub groups: Vec<Group>,
    pub grad_scale: f64,
    /// A slab for each shard, once micro-batches have needed them.
    pub slabs: Vec<GradientSlab>,
    pub recorded: Option<Recorded>,
    pub saved: Option<Saved>,
    pub folder: TempDir,
}

/// The last checkpoint, and what it must hold.
pub struct Saved {
    pub path: PathBuf,
    id: u64,
    snapshot: Snapshot,
    groups: Vec<Group>,
    dynamic: bool,
}

/// Runs `program`. The error names the first call after which something is wrong.
pub fn run(device: &Device, program: &Program) -> Result<()> {
    let device = match program.max_bindings {
        Some(bindings) => device.restricted(1 << 16, bindings)?,
        None => device.clone(),
    };
    let groups: Vec<_> = program.rules.iter().map(Group::new).collect();
    let mut run = Run {
        program,
        subject: Subject::new(&device, &program.form, &groups)?,
        before: Snapshot { loss_scale: first_loss_scale(&program.form), ..Snapshot::default() },
        groups,
        grad_scale: 1.0,
        slabs: Vec::new(),
        recorded: None,
        saved: None,
        folder: tempfile::tempdir()?,
    };
    program.calls.iter().enumerate().try_for_each(|(index, call)| {
        run.checked(call).with_context(|| {
            let text = format!("{call:?}");
            format!("call {index}, {}", text.split(['(', ' ']).next().unwrap_or_default())
        })
    })
}

/// The elements that two ranges share.
fn overlap(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|both| !both.is_empty())
}

impl Run<'_> {
    fn checked(&mut self, call: &Call) -> Result<()> {
        let mut changes = Changes::default();
        self.call(call, &mut changes)?;
        let after = self.subject.snapshot()?;
        check::snapshot(&after, &self.before, &changes)?;
        self.before = after;
        Ok(())
    }

    /// Makes a call, and notes in `changes` what it must do. A call on a tensor that is not there is left out.
    fn call(&mut self, call: &Call, changes: &mut Changes) -> Result<()> {
        match call {
            Call::Add(tensors) => self.add(tensors, &Values::new(), changes),
            Call::Step(route, gradients) => self.step(*route, gradients, changes),
            Call::MicroBatches(route, batches) => self.micro_batches(*route, batches, changes),
            Call::Record(gradients) => self.record(gradients),
            Call::Replay(numbers) => self.replay(numbers, changes),
            Call::SetGroup(group, rule) => {
                self.groups[*group] = Group::new(rule);
                self.subject.each(|shard| rule.set_group(shard, &group_name(*group)))
            }
            Call::SetLr(group, lr) => {
                self.groups[*group].lr = *lr;
                self.subject.each(|shard| shard.set_lr(&group_name(*group), *lr))
            }
            Call::SetGradScale(scale) => {
                self.grad_scale = *scale;
                self.subject.each(|shard| shard.set_grad_scale(*scale))
            }
            Call::SetStepCount(id, count) => {
                let Some(held) = self.before.tensors.get(id) else { return Ok(()) };
                changes.tensors.insert(*id, Wanted { steps: *count, ..held.unchanged() });
                self.subject.each(|shard| shard.set_step_count(&name(*id), *count))
            }
            Call::SetAverage(group, decay) => self.set_average(*group, *decay),
            Call::Evaluate => self.evaluate(),
            Call::Overwrite(id, range, numbers) => self.overwrite(*id, range, numbers, changes),
            Call::Write(id, range, numbers) => self.write(*id, range, numbers, changes),
            Call::Save => self.save(),
            Call::Restart { form, keep_weights } => self.restart(form, *keep_weights, changes),
            Call::Load => self.load(changes),
            Call::Refused(refusal) => refusal.attempt(self),
        }
    }

    /// Adds `tensors`, with the weights that `kept` has for them or else with new ones.
    fn add(&mut self, tensors: &[Tensor], kept: &Values, changes: &mut Changes) -> Result<()> {
        if tensors.is_empty() {
            return Ok(());
        }
        let mut batch = Vec::new();
        let mut values = Values::new();
        for tensor in tensors {
            let member = Member::new(*tensor, &self.subject.form, &self.groups);
            let new = || Numbers::plain(1000).values(tensor, DType::F32);
            let weights = kept.get(&tensor.id).cloned().unwrap_or_else(new);
            changes
                .tensors
                .insert(tensor.id, member.fresh(&self.groups[tensor.group].rule, &weights));
            values.insert(tensor.id, weights);
            batch.push(member);
        }
        self.slabs.clear();
        self.recorded.iter_mut().for_each(|recorded| recorded.is_stale = true);
        self.subject.add(batch, &values)
    }

    fn overwrite(
        &mut self,
        id: usize,
        range: &Range<usize>,
        numbers: &Numbers,
        changes: &mut Changes,
    ) -> Result<()> {
        let Some(held) = self.before.tensors.get(&id) else { return Ok(()) };
        let member = held.member;
        let mut wanted = held.unchanged();
        let values = numbers.values(&member.tensor, member.dtype);
        for (buffer, own) in self.subject.buffers(id) {
            let Some(both) = overlap(range, &own) else { continue };
            let view = buffer.slice(both.start - own.start..both.end - own.start)?;
            view.write_f32(&values[both.clone()])?;
            for i in both.filter(|&i| values[i].to_bits() != held.buffer[i].to_bits()) {
                // A master copy that an earlier write or a load set aside counts again if this value is
                // its rounding. Where the master counts now, the new value must replace it.
                // A split master keeps its remainder in any case.
                let set_aside =
                    member.is_split() || member.has_master && held.weights[i] == held.buffer[i];
                let value = Number::exactly(values[i]);
                wanted.weights[i] =
                    if set_aside { rounding_to(member.dtype, values[i]) } else { value };
            }
        }
        changes.tensors.insert(id, wanted);
        Ok(())
    }

    fn write(
        &mut self,
        id: usize,
        range: &Range<usize>,
        numbers: &Numbers,
        changes: &mut Changes,
    ) -> Result<()> {
        let Some(held) = self.before.tensors.get(&id) else { return Ok(()) };
        let member = held.member;
        let mut wanted = held.unchanged();
        let values = numbers.values(&member.tensor, DType::F32);
        let count = self.subject.form.shards;
        for (shard, optimizer) in self.subject.shards.iter_mut().enumerate() {
            let Some(both) = overlap(range, &member.shard(shard, count)) else { continue };
            let outcome = optimizer.write(&name(id), "weights", both.start, &values[both.clone()]);
            if member.holder == Holder::Lent {
                refused(outcome, "weights")?;
            } else {
                outcome?;
                wanted.weights[both.clone()].copy_from_slice(&member.taking(&values[both]));
            }
        }
        changes.tensors.insert(id, wanted);
        Ok(())
    }

    fn save(&mut self) -> Result<()> {
        let id = self.saved.as_ref().map_or(0, |saved| saved.id + 1);
        self.saved = Some(Saved {
            path: self.subject.save(self.folder.path(), id)?,
            id,
            snapshot: self.before.clone(),
            groups: self.groups.clone(),
            dynamic: self.subject.form.loss_scale == Some(LossScale::Dynamic),
        });
        Ok(())
    }

    /// Adds the tensors to a new optimizer in the reverse order, since a checkpoint matches them by name.
    fn restart(&mut self, form: &Form, keep_weights: bool, changes: &mut Changes) -> Result<()> {
        self.groups = self.program.rules.iter().map(Group::new).collect();
        (self.grad_scale, changes.loss_scale) = (1.0, Some(first_loss_scale(form)));
        self.recorded.iter_mut().for_each(|recorded| recorded.is_stale = true);
        self.slabs.clear();
        let new = Subject::new(&self.subject.device, form, &self.groups)?;
        let old = std::mem::replace(&mut self.subject, new);
        let kept = self.before.tensors.iter().filter(|(_, held)| !held.member.tensor.owned);
        let kept = kept.filter(|_| keep_weights).map(|(id, held)| (*id, held.buffer.clone()));
        let kept = kept.collect();
        old.batches.iter().rev().try_for_each(|batch| {
            let tensors: Vec<_> = batch.iter().rev().map(|member| member.tensor).collect();
            self.add(&tensors, &kept, changes)
        })
    }

    fn load(&mut self, changes: &mut Changes) -> Result<()> {
        let Some(saved) = &self.saved else { return Ok(()) };
        if saved.snapshot.tensors.len() < self.before.tensors.len() {
            let mut shards = self.subject.shards.iter_mut();
            return shards.try_for_each(|shard| refused(shard.load(&saved.path), "missing"));
        }
        let drops_average = self.subject.members().any(|member| {
            !member.has_average && saved.snapshot.tensors[&member.tensor.id].member.has_average
        });
        for shard in &mut self.subject.shards {
            let metadata = if drops_average {
                refused(shard.load(&saved.path), "average_weights")?;
                let mut checkpoint = Checkpoint::open(&saved.path)?;
                shard.restore(&mut checkpoint, &LoadOptions::new().allow_extra())?;
                checkpoint.metadata().clone()
            } else {
                shard.load(&saved.path)?
            };
            equal("the metadata", metadata.get("id"), Some(&saved.id.to_string()))?;
        }
        for (id, held) in &self.before.tensors {
            changes.tensors.insert(*id, held.loaded(&saved.snapshot.tensors[id]));
        }
        let dynamic = saved.dynamic && self.subject.form.loss_scale == Some(LossScale::Dynamic);
        changes.loss_scale = dynamic.then_some(saved.snapshot.loss_scale);
        self.groups = saved.groups.clone();
        Ok(())
    }
}
