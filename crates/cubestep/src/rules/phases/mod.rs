//! The phases of a step that a rule supplies, as launches of its kernels.

mod iteration;
mod lines;
mod step;
mod survey;
mod update;

use std::any::TypeId;

use cubestep_kernels::rules::accumulate::Accumulate;
use cubestep_kernels::rules::surveyed::muon::MuonUpdate;
use cubestep_kernels::rules::{Factored, Survey, Update};
use lines::lines_phase;
pub(crate) use step::{Allocations, SlabStep, Steering, WorkMemory};
use survey::{conclude_phase, survey_phase};
use update::{advance_phase, update_phase};

use crate::plan::rounds::Iteration;
use crate::runtime::launch::Launch;

/// Appends the launches of one phase, for the segments of one slab.
pub(crate) type RulePhase = for<'a> fn(&SlabStep<'a>, &mut Vec<Launch<'a>>);

/// Tensors can share a launch only if their rules have the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct KernelsId {
    update: TypeId,
    pub has_survey: bool,
    pub iteration: Option<Iteration>,
}

/// The kernels of one rule.
#[derive(Clone, Copy)]
pub(crate) struct RuleKernels {
    pub id: KernelsId,
    /// The phases that follow the decision, in two stages. All slabs end the first stage before any begins the second,
    /// since a tensor's parts lie in several slabs.
    pub stages: [&'static [RulePhase]; 2],
}

impl RuleKernels {
    fn new<U: Update>(first: &'static [RulePhase], second: &'static [RulePhase]) -> Self {
        let id =
            KernelsId { update: TypeId::of::<U>(), has_survey: !first.is_empty(), iteration: None };
        Self { id, stages: [first, second] }
    }

    pub fn element_wise<U: Update>() -> Self {
        Self::new::<U>(&[], &[advance_phase::<U>, update_phase::<U>])
    }

    /// Adds gradients to the weights. Its factors never change, so it has nothing to advance.
    pub fn accumulate() -> Self {
        Self::new::<Accumulate>(&[], &[update_phase::<Accumulate>])
    }

    pub fn with_survey<U: Survey>() -> Self {
        Self::new::<U>(
            &[advance_phase::<U>, survey_phase::<U>],
            &[conclude_phase::<U>, update_phase::<U>],
        )
    }

    pub fn with_lines<U: Factored>() -> Self {
        Self::new::<U>(
            &[advance_phase::<U>, lines_phase::<U>, lines::survey_phase::<U>],
            &[conclude_phase::<U>, lines::update_phase::<U>],
        )
    }

    pub fn muon(iteration: Iteration) -> Self {
        let mut kernels = Self::new::<MuonUpdate>(
            &[advance_phase::<MuonUpdate>, survey_phase::<MuonUpdate>],
            &[conclude_phase::<MuonUpdate>, iteration::rounds_phase],
        );
        kernels.id.iteration = Some(iteration);
        kernels
    }
}
