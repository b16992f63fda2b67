//! A step that is recorded once and replayed as a graph.

use std::sync::Arc;

use super::step::{BoundPlan, CheckedGrads, Given, IntoGradients, StepPlan};
use super::{LastStep, Optimizer};
use crate::error::{ErrorKind, Result, named};
use crate::runtime::launch::{self, Recorded};

/// A step on fixed gradient buffers, from [`Optimizer::record`]. It keeps those buffers alive, and any
/// weights that were lent to it.
pub struct Recording {
    /// The first field, so that the graph is dropped while the memory that it points to is still held.
    graph: Option<Recorded>,
    generation: u64,
    planned: BoundPlan<'static>,
    checks_inputs: bool,
}

impl Recording {
    /// Whether a replay is a graph. It is a plain step with state on the host, or on a backend with no graphs.
    pub fn is_graph(&self) -> bool {
        self.graph.is_some()
    }

    /// Makes it your job to know that the gradients and the weights were written before each replay.
    ///
    /// By default, a replay asks CubeCL about each of their allocations, and refuses one whose last writer failed. With
    /// a thousand small allocations, asking takes longer than the step. After this call, **a replay that follows a
    /// failed backward pass applies whatever the gradient buffers held before, with no error.**
    #[must_use]
    pub fn assume_inputs_are_written(self) -> Self {
        Self { checks_inputs: false, ..self }
    }
}

impl std::fmt::Debug for Recording {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Recording").field("is_graph", &self.is_graph()).finish_non_exhaustive()
    }
}

impl Optimizer {
    /// Records the [`step`](Self::step) on `grads`, without taking it. If that fails, nothing has changed.
    pub fn record<'a>(&mut self, grads: impl IntoGradients<'a>) -> Result<Recording> {
        named("record", || {
            self.check_holds_whole_tensors()?;
            self.store.parts.restore_work_memory()?;
            let parts = &self.store.parts;
            let given = Given::new(grads, parts)?;
            if given.grads.iter().all(Option::is_none) {
                return Err(ErrorKind::Misuse {
                    cause: "no tensor has a gradient, so no replay would train anything".into(),
                    remedy: "record a gradient slab's `views()`, and not its `added()`".into(),
                });
            }
            // A recording gets its own plan: its warm-up run would overwrite the partial sums that the last step's
            // report needs.
            let planned = BoundPlan::held(CheckedGrads::new(&given, parts)?, parts)?;
            self.controls.hold(true);
            let uploaded = self.controls.upload(&self.options, &self.groups);
            self.controls.hold(false);
            let graph = uploaded
                .and_then(|()| launch::record(self.device(), &self.step_of(&planned).launches()));
            // The device still has the settings that hold a step back.
            let told = self.tell_callers_graph();
            let graph = graph.and_then(|graph| told.map(|()| graph))?;
            Ok(Recording { graph, generation: self.generation, planned, checks_inputs: true })
        })
    }

    /// Takes the recorded step, on what its gradient buffers hold now, and with the present settings.
    ///
    /// It gives the same bits as [`step`](Self::step), for less of the host's time. It is an error if a tensor or a
    /// group has been added, or skipping turned on, since the recording was made.
    pub fn replay(&mut self, recording: &Recording) -> Result<()> {
        named("replay", || {
            let Recording { graph, generation, planned, checks_inputs } = recording;
            self.check_can_step()?;
            self.check_no_sums()?;
            if *generation != self.generation {
                return Err(ErrorKind::StaleRecording);
            }
            // A capture cannot take in a graph, only its launches.
            let Some(Recorded { graph, .. }) =
                graph.as_ref().filter(|_| !self.device().is_capturing())
            else {
                return self.run(planned);
            };
            self.controls.upload(&self.options, &self.groups)?;
            // A graph does not look at its inputs, and would use a gradient that a failed kernel never wrote.
            let given = planned.allocations.iter().map(AsRef::as_ref);
            let inputs = given.chain(&self.store.parts.allocations);
            let inputs = inputs.take_while(|_| *checks_inputs).chain([self.loss_scale()]);
            self.device().exclusive(|client| {
                client.check(inputs.filter_map(|buffer| buffer.allocation().handle_if_any()))?;
                // SAFETY: the recording holds the gradients, the lent weights and the plan, and the optimizer,
                // whose generation is unchanged, holds the rest. All of it is used on this one stream alone.
                Ok(unsafe { graph.replay() }?)
            })?;
            self.note_step(&planned.plan);
            Ok(())
        })
    }
}

/// What the steps in a framework's graph need of their optimizer.
pub struct CapturedStep {
    generation: u64,
    plan: Option<Arc<StepPlan>>,
}

// The calls for a framework that records a whole training step.
impl Optimizer {
    /// See `adapter::OptimizerExt`.
    pub(crate) fn begin_warm_up(&mut self) {
        self.controls.hold(true);
    }

    /// See `adapter::OptimizerExt`.
    pub(crate) fn end_warm_up(&mut self) -> CapturedStep {
        self.controls.hold(false);
        self.last = LastStep::Unmeasured;
        CapturedStep { generation: self.generation, plan: self.plans.last.take() }
    }

    /// See `adapter::OptimizerExt`.
    pub(crate) fn prepare_replay(&mut self, step: &CapturedStep) -> Result<()> {
        named("replay", || {
            self.check_can_step()?;
            self.check_no_sums()?;
            if step.generation != self.generation {
                return Err(ErrorKind::StaleRecording);
            }
            self.controls.upload(&self.options, &self.groups)?;
            step.plan.iter().for_each(|plan| self.note_step(plan));
            Ok(())
        })
    }
}
