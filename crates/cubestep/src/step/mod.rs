//! A whole step, in order, from the gradients to the weights. The kernels are in `kernels/src/step`.
//!
//! Everything here only makes a list of launches. [`launch::run`](crate::runtime::launch::run) then
//! queues all of them, or none.

mod advance;
mod decide;
mod idle;
mod iteration;
mod lamb;
mod lines;
mod paging;
mod pass;
mod rule;
mod slab;
mod survey;
mod update;

pub(crate) use advance::Clocks;
use cubestep_kernels::rules::accumulate::Accumulate;
use cubestep_kernels::rules::surveyed::lamb::LambUpdate;
use cubestep_kernels::rules::surveyed::muon::MuonUpdate;
pub(crate) use decide::Dynamics;
pub(crate) use idle::IdleOperands;
pub(crate) use paging::HostArrays;
use rule::Kind;
pub(crate) use rule::{KernelsId, RuleKernels};
pub(crate) use slab::{SlabOperands, Steering, WorkMemory};

use crate::plan::batch::Batches;
use crate::runtime::Buffer;
use crate::runtime::launch::{Access, Allocations, Launch};

/// All the buffers of one step, with its plan.
pub(crate) struct WholeStep<'a> {
    pub batches: &'a Batches,
    pub table: &'a Buffer,
    /// A sum of squares for each tile of the gradients.
    pub partials: &'a Buffer,
    pub allocations: Allocations<'a>,
    /// `None` when a gradient slab adds a micro-batch, since the factors of that rule never change.
    pub steering: Option<Steering<'a>>,
    pub dynamics: Dynamics,
    /// The clocks of the averages that count this step.
    pub clocks: Vec<Clocks<'a>>,
    /// Each slab that has a gradient, with the kernels of its rule.
    pub slabs: Vec<(RuleKernels, SlabOperands<'a>)>,
    /// Each slab with averages of parts that have no gradient.
    pub idle: Vec<IdleOperands<'a>>,
}

impl<'a> WholeStep<'a> {
    /// The launches of the whole step.
    pub fn launches(&self) -> Vec<Launch<'a>> {
        let mut launches = Vec::new();
        // A step that can be neither clipped nor skipped has nothing to measure or to decide.
        if self.steering.is_some_and(|steering| steering.is_decided) {
            self.measure(&mut launches);
            // A step with no gradient says nothing of whether the loss scale could be larger.
            let moves_scale = !self.batches.parts.is_empty();
            self.decide(self.partials, moves_scale, &mut launches);
        }
        self.apply_rules(&mut launches);
        launches
    }

    /// Writes the sum of squares of each tile of the gradients to the partial sums.
    pub fn measure(&self, launches: &mut Vec<Launch<'a>>) {
        for batch in self.batches.list.iter().filter(|batch| !batch.key.is_idle) {
            let grads = self.allocations.bind(Access::Read, batch.grads());
            launches.push(decide::measure(self.batches, batch, grads, self.table, self.partials));
        }
    }

    /// Turns `sums` into the norm, the clip factor and whether to skip.
    pub fn decide(&self, sums: &'a Buffer, moves_scale: bool, launches: &mut Vec<Launch<'a>>) {
        let dynamics = if moves_scale { self.dynamics } else { self.dynamics.at_rest() };
        launches.extend(self.steering.map(|steering| decide::decide(steering, dynamics, sums)));
    }

    /// Moves the averages' clocks, the state, the weights and the averages.
    pub fn apply_rules(&self, launches: &mut Vec<Launch<'a>>) {
        if let Some(steering) = self.steering {
            launches.extend(self.clocks.iter().map(|&clocks| advance::tick(clocks, steering)));
        }
        // A tensor's parts may lie in several slabs, so every survey ends before any update begins.
        for (kernels, slab) in &self.slabs {
            look_at_whole_tensors(kernels.kind, slab, launches);
        }
        for (kernels, slab) in &self.slabs {
            update_weights(kernels.kind, slab, launches);
        }
        self.move_idle_averages(launches);
    }

    /// Moves the averages of the parts that have no gradient, by what their clocks say that they owe.
    pub fn move_idle_averages(&self, launches: &mut Vec<Launch<'a>>) {
        for slab in &self.idle {
            idle::move_averages(slab, launches);
        }
    }
}

/// For a rule that needs norms over each tensor: counts the step, and sums the terms of those norms.
fn look_at_whole_tensors<'a>(kind: Kind, slab: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
    match kind {
        Kind::Accumulate | Kind::ElementWise(_) => {}
        Kind::Surveyed(rule) => {
            rule.advance(slab, launches);
            rule.survey(slab, launches);
        }
        Kind::Factored(rule) => {
            rule.advance(slab, launches);
            rule.advance_lines(slab, launches);
            rule.survey_with_lines(slab, launches);
        }
        Kind::Lamb => {
            advance::advance::<LambUpdate>(slab, launches);
            lamb::survey(slab, launches);
        }
        Kind::Muon => {
            advance::advance::<MuonUpdate>(slab, launches);
            survey::survey::<MuonUpdate>(slab, launches);
        }
    }
}

/// Writes the factors of each part's update, and then updates each tile. See [`update::push`].
fn update_weights<'a>(kind: Kind, slab: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
    match kind {
        Kind::Accumulate => update::update::<Accumulate>(slab, launches),
        Kind::ElementWise(rule) => {
            rule.advance(slab, launches);
            rule.update(slab, launches);
        }
        Kind::Surveyed(rule) => {
            rule.conclude(slab, launches);
            rule.update(slab, launches);
        }
        Kind::Factored(rule) => {
            rule.conclude(slab, launches);
            rule.update_with_lines(slab, launches);
        }
        Kind::Lamb => {
            survey::conclude::<LambUpdate>(slab, launches);
            lamb::update(slab, launches);
        }
        Kind::Muon => {
            survey::conclude::<MuonUpdate>(slab, launches);
            iteration::iterate_and_update(slab, launches);
        }
    }
}
