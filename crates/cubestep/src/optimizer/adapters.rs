//! Calls for cubestep's own adapters, such as `cubestep-burn`. They are hidden, and may change in any release.

use std::sync::Arc;

use super::step::{IntoGradients, PlanCache, StepPlan};
use super::{LastStep, Optimizer, next_generation};
use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, ErrorKind, Result, named};
use crate::runtime::{Buffer, operand};

/// What the steps in a framework's graph need of their optimizer.
#[doc(hidden)]
pub struct CapturedStep {
    generation: u64,
    plan: Option<Arc<StepPlan>>,
}

#[doc(hidden)]
impl Optimizer {
    /// Gives each of `tensors`, which are numbered as they were added, its learning rate in `rates`. A group takes
    /// the rate of the first of its tensors. Checkpoints keep only the groups' rates.
    pub fn set_lrs(&mut self, tensors: &[usize], rates: &[f64]) -> Result<()> {
        named("set_lr", || {
            rates.iter().try_for_each(|&lr| check::non_negative("lr", lr).map(drop))?;
            let mut of_groups = vec![None; self.groups.list.len()];
            for (&tensor, &lr) in tensors.iter().zip(rates) {
                let group = self.group_of(tensor)?;
                let own = Some(lr).filter(|_| lr != *of_groups[group].get_or_insert(lr));
                if own.is_some() {
                    self.separate(tensor)?;
                }
                if let Some(present) = self.groups.own_lr(tensor) {
                    self.controls.are_current &= std::mem::replace(present, own) == own;
                }
            }
            let mut given = (0..).zip(of_groups).filter_map(|(group, lr)| Some((group, lr?)));
            given.try_for_each(|(group, lr)| self.change_group(group, |group| group.with_lr(lr)))
        })
    }

    /// Lets the rates of `tensors` part from those of their groups later, without making a graph stale.
    pub fn separate_lrs(&mut self, tensors: &[usize]) -> Result<()> {
        named("set_lr", || tensors.iter().try_for_each(|&tensor| self.separate(tensor)))
    }

    fn group_of(&self, tensor: usize) -> Checked<usize> {
        let schema =
            check::present(format_args!("tensor {tensor}"), self.store.tensors.get(tensor))?;
        self.groups.index_of(&schema.group)
    }

    /// Gives a tensor its own row of the controls, if it has none.
    fn separate(&mut self, tensor: usize) -> Checked {
        if self.groups.own_lr(tensor).is_none() {
            let group = self.group_of(tensor)?;
            self.controls.reserve(self.groups.controls() + self.groups.list[group].values.len())?;
            let (offset, parts) = (self.groups.push_tensor(tensor, group), &mut self.store.parts);
            let own = &mut parts.list[parts.of_tensors[tensor].clone()];
            own.iter_mut().for_each(|part| part.group_offset = offset);
            self.outdate_plans();
        }
        Ok(())
    }

    fn outdate_plans(&mut self) {
        (self.plans, self.generation) = (PlanCache::default(), next_generation());
    }

    /// Gives a tensor another name, and with that other noise. A gradient slab that exists keeps the old name.
    pub fn rename(&mut self, tensor: &str, name: &str) -> Result<()> {
        named("rename", || {
            let index = self.store.parts.index_of(tensor)?;
            check::name("a tensor's name", name)?;
            if self.store.parts.has(name) {
                return Err(ErrorKind::Duplicate { name: format!("tensor {name:?}") });
            }
            let name = Arc::from(name);
            self.store.parts.rename(index, &name, self.options.noise_key(&name));
            self.store.tensors[index].name = name;
            self.outdate_plans();
            Ok(())
        })
    }

    /// [`measure`](Self::measure), with no wait. The measurement goes to the four f32 of `out`.
    pub fn measure_into<'a>(&mut self, grads: impl IntoGradients<'a>, out: &Buffer) -> Result<()> {
        named("measure", || {
            operand::typed("out", out, self.device(), DType::F32)?;
            check::length("out", out.len(), "a measurement", 4)?;
            self.store.parts.written.avoid("out", out)?;
            self.queue_measure(grads, out)
        })
    }

    /// [`apply`](Self::apply), with each shard's measurement in `measurements`, which begins its allocation.
    pub fn apply_from<'a>(
        &mut self,
        grads: impl IntoGradients<'a>,
        measurements: &Buffer,
    ) -> Result<()> {
        named("apply", || {
            let (name, offset) = ("the measurements", measurements.offset());
            operand::typed(name, measurements, self.device(), DType::F32)?;
            check::setting("their offset", offset as f64, offset == 0, "0")?;
            self.store.parts.written.avoid(name, measurements)?;
            self.queue_apply(grads, measurements)
        })
    }

    /// Makes steps change nothing, until [`end_warm_up`](Self::end_warm_up). A graph that captures such a step
    /// takes a real one when it is replayed.
    pub fn begin_warm_up(&mut self) {
        self.controls.hold(true);
    }

    /// Lets steps train again, and returns what a graph of the last step needs.
    pub fn end_warm_up(&mut self) -> CapturedStep {
        self.controls.hold(false);
        self.last = LastStep::Unmeasured;
        CapturedStep { generation: self.generation, plan: self.plans.last.take() }
    }

    /// Brings the settings on the device up to date for a replay of `step`, which must follow.
    pub fn prepare_replay(&mut self, step: &CapturedStep) -> Result<()> {
        named("replay", || {
            self.check_not_swapped()?;
            self.store.check_no_unfinished_load()?;
            if step.generation != self.generation {
                return Err(ErrorKind::StaleRecording);
            }
            self.controls.upload(&self.options, &self.groups)?;
            step.plan.iter().for_each(|plan| self.note_step(plan));
            Ok(())
        })
    }
}
