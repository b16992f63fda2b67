//! The step, whole or in its two halves.

use std::sync::Arc;

use cubestep_kernels::ops::sumsq::Sum;
use cubestep_kernels::reduce::squares::{DOWN, LARGE, MIDDLE, PEAK, SMALL, UP};

use super::step::{BoundPlan, Given, IntoGradients, StepPlan};
use super::{LastStep, Optimizer, next_generation};
use crate::dtype::DType;
use crate::error::{Checked, ErrorKind, Result, named, named_async};
use crate::runtime::{Buffer, Placement, blocking, launch, operand};
use crate::step::WholeStep;
use crate::{check, ops};

/// The sum of the squares of some gradients, before any scaling. The sum is not finite if any gradient was not
/// finite.
///
/// Measurements of different shards merge by addition. To send a measurement to another process, send its f64.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Measurement(pub f64);

impl Measurement {
    /// The measurement of both sets of gradients.
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    /// The sum as a device holds it, in whichever of the three accumulators has the range.
    fn lanes(self) -> [f32; 4] {
        let (lane, unit) = match self.0 {
            sum if sum < 2f64.powi(-100) => (SMALL, DOWN),
            sum if sum < 2f64.powi(120) => (MIDDLE, 1.0),
            _ => (LARGE, UP),
        };
        let mut lanes = [0.0; 4];
        lanes[lane] = (self.0 / f64::from(unit).powi(2)) as f32;
        // A sum does not say how large its largest term was, only that it was no larger than the root.
        lanes[PEAK] = (self.0.sqrt() as f32).min(f32::MAX);
        lanes
    }
}

impl Optimizer {
    /// Takes a step. It waits for a GPU only to move [state on the host](crate::Precision::on_host),
    /// and on CUDA under Linux not even then.
    ///
    /// `grads` is [`&Gradients`](crate::Gradients), or a list with an item for each of the [`parts`](Self::parts):
    /// a `&Buffer`, or an `Option` of one. A tensor with no gradient is untouched, decay and step count included.
    /// The buffers may differ from step to step, and are never written. Each may hold f32, f16 or bf16, whatever
    /// the type of its weights. Gradients that have been [accumulated](Self::accumulate) count too.
    pub fn step<'a>(&mut self, grads: impl IntoGradients<'a>) -> Result<()> {
        named("step", || self.step_given(&Given::new(grads, &self.store.parts)?))
    }

    /// A [`step`](Self::step) on [lent](crate::Parameter::lent) weights, of which the optimizer keeps no view.
    ///
    /// `pairs` has `(weights, gradient)`, or `None`, for each of the [`parts`](Self::parts). To step other tensors
    /// together with lent ones, or to lend the weights of an averaged tensor that has no gradient, use
    /// [`Gradients`](crate::Gradients).
    pub fn step_lent<'a>(
        &mut self,
        pairs: impl IntoIterator<Item = Option<(&'a Buffer, &'a Buffer)>>,
    ) -> Result<()> {
        named("step_lent", || self.step_given(&Given::of_pairs(pairs, &self.store.parts)?))
    }

    /// See `adapter::OptimizerExt`.
    pub(crate) fn continue_step_lent<'a>(
        &mut self,
        pairs: impl IntoIterator<Item = Option<(&'a Buffer, &'a Buffer)>>,
    ) -> Result<()> {
        self.is_in_later_piece = true;
        let outcome = self.step_lent(pairs);
        self.is_in_later_piece = false;
        outcome
    }

    /// See `adapter::OptimizerExt`.
    pub(crate) fn release_work_memory(&mut self) -> bool {
        let was_held = self.store.parts.scratch.memory.take().is_some();
        if was_held {
            self.generation = next_generation();
        }
        was_held
    }

    fn step_given(&mut self, given: &Given) -> Checked {
        if self.has_sums() {
            return self.step_on_sums(given);
        }
        self.check_can_step()?;
        self.check_holds_whole_tensors()?;
        let planned = self.plan(given)?;
        self.run(&planned)
    }

    /// Refuses a step that would clip, skip and move the loss scale by one shard's gradients alone.
    pub(super) fn check_holds_whole_tensors(&self) -> Checked {
        let Some(shard) = self.first_shard.filter(|_| self.options.skips_nonfinite()) else {
            return Ok(());
        };
        Err(ErrorKind::Misuse {
            cause: format!(
                "{:?} is a shard, so this optimizer cannot clip or skip by its own gradients alone",
                self.store.tensors[shard].name
            ),
            remedy: "call `measure` on every shard, and then `apply` with the merged result".into(),
        })
    }

    /// The first half of a sharded step: measures `grads`, and waits for the result.
    pub fn measure<'a>(&mut self, grads: impl IntoGradients<'a>) -> Result<Measurement> {
        blocking("measure", self.measure_async(grads))
    }

    /// The [async form](crate#async) of [`measure`](Self::measure).
    pub async fn measure_async<'a>(
        &mut self,
        grads: impl IntoGradients<'a>,
    ) -> Result<Measurement> {
        let sum = named("measure", || {
            let sum = Buffer::allocate(self.device(), DType::F32, 4, Placement::Temporary)?;
            self.queue_measure(grads, &sum).map(|()| sum)
        })?;
        Ok(Measurement(ops::sum_of_lanes(&named_async("measure", sum.to_vec()).await?)))
    }

    /// The second half of a sharded step: a [`step`](Self::step) that clips, skips and moves the loss scale by
    /// `total`, the merged measurements of all shards.
    ///
    /// A total does not show single gradients. So where scaling enlarges the gradients and nothing clips them, this
    /// skips as soon as their scaled norm overflows f32.
    pub fn apply<'a>(&mut self, grads: impl IntoGradients<'a>, total: Measurement) -> Result<()> {
        named("apply", || {
            check::setting(
                "the measurement",
                total.0,
                total.0 >= 0.0 || total.0.is_nan(),
                "at least 0",
            )?;
            let sum = Buffer::upload(self.device(), &total.lanes(), Placement::Temporary)?;
            self.queue_apply(grads, &sum)
        })
    }

    /// See `adapter::OptimizerExt`.
    pub(crate) fn measure_into<'a>(
        &mut self,
        grads: impl IntoGradients<'a>,
        out: &Buffer,
    ) -> Result<()> {
        named("measure", || {
            operand::typed("out", out, self.device(), DType::F32)?;
            check::length("out", out.len(), "a measurement", 4)?;
            self.store.parts.written.avoid("out", out)?;
            self.queue_measure(grads, out)
        })
    }

    /// See `adapter::OptimizerExt`.
    pub(crate) fn apply_from<'a>(
        &mut self,
        grads: impl IntoGradients<'a>,
        measurements: &Buffer,
    ) -> Result<()> {
        named("apply", || {
            let name = "the measurements";
            let offset = measurements.offset();
            operand::typed(name, measurements, self.device(), DType::F32)?;
            check::setting("their offset", offset as f64, offset == 0, "0")?;
            self.store.parts.written.avoid(name, measurements)?;
            self.queue_apply(grads, measurements)
        })
    }

    /// Writes the four lanes of the gradients' sum of squares to `sum`, which is four f32 of this device.
    fn queue_measure<'a>(&mut self, grads: impl IntoGradients<'a>, sum: &Buffer) -> Checked {
        self.check_no_sums()?;
        let given = Given::new(grads, &self.store.parts)?;
        let planned = self.plan(&given)?;
        let mut launches = Vec::new();
        self.step_of(&planned).measure(&mut launches);
        launches.push(ops::finish(&planned.plan.partials, sum, Sum::Lanes));
        launch::run(self.device(), &launches)?;
        drop(launches);
        self.last = LastStep::Measured(planned.plan);
        Ok(())
    }

    /// A step that is decided by `sums`, which are f32 from the start of an allocation of this device.
    fn queue_apply<'a>(&mut self, grads: impl IntoGradients<'a>, sums: &Buffer) -> Checked {
        self.check_no_sums()?;
        let given = Given::new(grads, &self.store.parts)?;
        let planned = self.plan(&given)?;
        self.upload_for_step()?;
        let skips = self.options.skips_nonfinite();
        let step = self.step_of(&planned);
        let mut launches = Vec::new();
        if skips {
            step.decide(sums, true, &mut launches);
        }
        step.apply_rules(&mut launches);
        launch::run(self.device(), &launches)?;
        drop(launches);
        self.last = match &self.last {
            _ if !skips => LastStep::Unmeasured,
            LastStep::Measured(plan) => LastStep::Decided(Some(plan.clone())),
            _ => LastStep::Decided(None),
        };
        Ok(())
    }

    /// Refuses a step while the weights or the state are not what training has left.
    pub(super) fn check_can_step(&self) -> Checked {
        self.check_not_swapped()?;
        self.store.check_no_unfinished_load()
    }

    /// Gives the device the settings for the step that is about to be queued.
    pub(super) fn upload_for_step(&mut self) -> Checked {
        self.controls.are_captured |= self.controls.is_in_callers_capture();
        self.controls.upload(&self.options, &self.groups)
    }

    pub(super) fn plan<'a>(&mut self, given: &'a Given) -> Checked<BoundPlan<'a>> {
        self.check_can_step()?;
        self.store.parts.restore_work_memory()?;
        self.plans.plan(given, &self.store.parts)
    }

    pub(super) fn step_of<'a>(&'a self, planned: &'a BoundPlan) -> WholeStep<'a> {
        planned.steered(&self.store.parts, &self.options, &self.controls, !self.is_in_later_piece)
    }

    pub(super) fn run(&mut self, planned: &BoundPlan) -> Checked {
        self.upload_for_step()?;
        launch::run(self.device(), &self.step_of(planned).launches())?;
        self.note_step(&planned.plan);
        Ok(())
    }

    /// Remembers where the report will find the step that has just been queued.
    pub(super) fn note_step(&mut self, plan: &Arc<StepPlan>) {
        self.last = match self.options.skips_nonfinite() {
            true => LastStep::Decided(Some(plan.clone())),
            false => LastStep::Unmeasured,
        };
    }
}
