//! The step, whole or in its two halves.

use cubecl::prelude::AddressType;
use cubestep_kernels::control::{decide, input};
use cubestep_kernels::squares::{DOWN, LARGE, MIDDLE, SMALL, UP};
use cubestep_kernels::sumsq::Output;

use super::Optimizer;
use super::parameter::Holder;
use super::parts::Routed;
use super::schedule::Control;
use crate::error::{Checked, ErrorKind, Result, named};
use crate::launch::{self, Launch};
use crate::limits::Work;
use crate::{Buffer, DType, check, ops};

/// The sum of the squares of some gradients, before any scaling. It is not finite if one of them was not.
///
/// Measurements of different shards merge by addition. To send one, send its number.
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
        lanes
    }
}

impl Optimizer {
    /// Takes a step, without waiting for the device.
    ///
    /// `grads` has an item for each of the [`parts`](Self::parts): a `&Buffer`, or an `Option` of one.
    /// A tensor with no gradient is untouched, decay and step count included. The buffers may differ
    /// from step to step, and are never written. Each may hold f32, f16 or bf16, whatever its weights do.
    pub fn step<'a>(
        &mut self,
        grads: impl IntoIterator<Item = impl Into<Option<&'a Buffer>>>,
    ) -> Result<()> {
        named("step", || {
            let routed = self.route(grads)?;
            self.run_step(&routed)
        })
    }

    /// A [`step`](Self::step) on [lent](crate::Parameter::lent) weights, which it does not keep.
    ///
    /// `pairs` has `(weights, gradient)`, or `None`, for each of the [`parts`](Self::parts).
    pub fn step_lent<'a>(
        &mut self,
        pairs: impl IntoIterator<Item = Option<(&'a Buffer, &'a Buffer)>>,
    ) -> Result<()> {
        named("step_lent", || {
            let pairs = pairs.into_iter().take(2 * self.parts().len() + 1);
            let (weights, grads): (Vec<_>, Vec<_>) = pairs.map(Option::unzip).unzip();
            check::length(
                "the list of pairs",
                weights.len(),
                "the list of parts",
                self.parts().len(),
            )?;
            let mut held = self.tensors.iter().filter(|tensor| tensor.holder != Holder::Caller);
            if let Some(tensor) =
                held.find(|tensor| weights[tensor.parts.clone()].iter().any(Option::is_some))
            {
                return Err(ErrorKind::Unexpected {
                    name: format!("a pair for {:?}, which is not lent,", tensor.name),
                });
            }
            let routed = self.parts.route_lent(&weights, &grads, &self.banks)?;
            self.run_step(&routed)
        })
    }

    /// The first half of a sharded step: measures `grads`, and waits for the result.
    pub fn measure<'a>(
        &mut self,
        grads: impl IntoIterator<Item = impl Into<Option<&'a Buffer>>>,
    ) -> Result<Measurement> {
        named("measure", || {
            let routed = self.route(grads)?;
            let sum = Buffer::reserve(&self.device, DType::F32, 4)?;
            let finish = ops::finish(&routed.schedule.partials, &sum, Output::Lanes);
            launch::run(&self.device, &routed.measures().chain([finish]).collect::<Vec<_>>())?;
            (self.measured, self.has_verdict) = (Some(routed.schedule.clone()), false);
            Ok(Measurement(ops::sum_of_lanes(&sum.to_vec()?)))
        })
    }

    /// The second half: a [`step`](Self::step) that clips, skips and moves the loss scale by `total`,
    /// the merged measurements of all shards.
    pub fn apply<'a>(
        &mut self,
        grads: impl IntoIterator<Item = impl Into<Option<&'a Buffer>>>,
        total: Measurement,
    ) -> Result<()> {
        named("apply", || {
            check::setting(
                "the measurement",
                total.0,
                total.0 >= 0.0 || total.0.is_nan(),
                "at least 0",
            )?;
            let routed = self.route(grads)?;
            let sum = Buffer::upload(&self.device, &total.lanes())?;
            self.upload_inputs(false)?;
            launch::run(&self.device, &self.second_half(&routed, &sum).collect::<Vec<_>>())?;
            self.measured.take_if(|_| self.has_verdict);
            self.has_verdict = self.options.judges();
            Ok(())
        })
    }

    pub(super) fn route<'a>(
        &mut self,
        grads: impl IntoIterator<Item = impl Into<Option<&'a Buffer>>>,
    ) -> Checked<Routed<'a>> {
        self.parts.route(grads, &self.banks)
    }

    pub(super) fn run_step(&mut self, routed: &Routed) -> Checked {
        self.upload_inputs(false)?;
        launch::run(&self.device, &self.launches(routed))?;
        self.note_step(routed);
        Ok(())
    }

    /// Remembers where the report will find the step that has just been queued.
    pub(super) fn note_step(&mut self, routed: &Routed) {
        self.has_verdict = self.options.judges();
        self.measured = self.has_verdict.then(|| routed.schedule.clone());
    }

    /// The launches of a whole step.
    pub(super) fn launches<'a>(&'a self, routed: &'a Routed) -> Vec<Launch<'a>> {
        let measures = self.options.judges().then(|| routed.measures()).into_iter().flatten();
        measures.chain(self.second_half(routed, &routed.schedule.partials)).collect()
    }

    fn second_half<'a>(
        &'a self,
        routed: &'a Routed,
        partials: &'a Buffer,
    ) -> impl Iterator<Item = Launch<'a>> {
        let control =
            Control { inputs: &self.inputs, outcome: &self.outcome, judged: self.options.judges() };
        (control.judged.then(|| self.decide_launch(partials)).into_iter())
            .chain(routed.advances(&self.banks, control))
            .chain(routed.updates(&self.banks, self.parts.allocations()))
    }

    fn decide_launch<'a>(&'a self, partials: &'a Buffer) -> Launch<'a> {
        let limits = self.device.limits();
        let team = limits.team(Work::Reduce);
        let grid = limits.grid(team, 1, 0, AddressType::U32);
        let interval = self.options.growth_interval().unwrap_or(0) as f32;
        let buffers = [&self.outcome, &self.loss_scale, &self.inputs, partials];
        // SAFETY: each is a whole allocation, and the first three have the lengths that the kernel names.
        unsafe {
            Launch::new(grid, buffers.map(Some), (), move |mut call| {
                let jobs = call.jobs(1);
                decide::launch_unchecked(
                    call.client,
                    call.cubes,
                    call.units,
                    call.args.buffer(),
                    call.args.buffer(),
                    call.args.buffer(),
                    call.args.buffer(),
                    partials.len() / 4,
                    interval,
                    jobs,
                    team,
                );
            })
        }
    }

    /// Brings the device's copy of the settings up to date. With `hold`, steps change nothing until
    /// the next upload.
    pub(super) fn upload_inputs(&mut self, hold: bool) -> Checked {
        if self.inputs_are_current && !hold {
            return Ok(());
        }
        let mut values = vec![0.0; input::COUNT];
        values[input::GRAD_SCALE] = self.grad_scale;
        values[input::MAX_NORM] = self.options.max_grad_norm.unwrap_or(f64::INFINITY) as f32;
        values[input::HOLD] = hold.into();
        values.extend(self.groups.iter().flat_map(|group| &group.values));
        self.inputs_are_current = false;
        self.inputs.copy_from(&values)?;
        self.inputs_are_current = !hold;
        Ok(())
    }
}
