//! The kernels of a rule, with the rule's type erased.
//!
//! Kernels are generic over a rule's mathematics, and an optimizer holds groups of any rules. Each
//! method here only calls the function of the same purpose, for the rule's type.

use std::any::TypeId;
use std::marker::PhantomData;
use std::panic::RefUnwindSafe;

use cubestep_kernels::rules::accumulate::Accumulate;
use cubestep_kernels::rules::surveyed::lamb::LambUpdate;
use cubestep_kernels::rules::surveyed::muon::MuonUpdate;
use cubestep_kernels::rules::{Factored, Survey, Update};

use super::slab::SlabOperands;
use super::{advance, lines, survey, update};
use crate::plan::rounds::Iteration;
use crate::runtime::launch::Launch;

/// Tensors can share a launch only if their rules have the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct KernelsId {
    update: TypeId,
    pub has_survey: bool,
    pub iteration: Option<Iteration>,
}

#[derive(Clone, Copy)]
pub(crate) struct RuleKernels {
    pub id: KernelsId,
    pub(super) kind: Kind,
}

/// The kinds of rule, which differ in the passes that a step makes.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    /// Adds gradients to the weights. Its factors never change, so it has nothing to advance.
    Accumulate,
    ElementWise(&'static dyn UpdateKernels),
    /// Needs norms over each tensor.
    Surveyed(&'static dyn SurveyKernels),
    /// Also keeps state for each row and each column.
    Factored(&'static dyn LineKernels),
    Lamb,
    Muon,
}

impl RuleKernels {
    fn new<U: Update>(kind: Kind) -> Self {
        let has_survey = !matches!(kind, Kind::Accumulate | Kind::ElementWise(_));
        Self { id: KernelsId { update: TypeId::of::<U>(), has_survey, iteration: None }, kind }
    }

    pub fn accumulate() -> Self {
        Self::new::<Accumulate>(Kind::Accumulate)
    }

    pub fn element_wise<U: Update>() -> Self {
        Self::new::<U>(Kind::ElementWise(&Of::<U>(PhantomData)))
    }

    pub fn with_survey<U: Survey>() -> Self {
        Self::new::<U>(Kind::Surveyed(&Of::<U>(PhantomData)))
    }

    pub fn with_lines<U: Factored>() -> Self {
        Self::new::<U>(Kind::Factored(&Of::<U>(PhantomData)))
    }

    pub fn lamb() -> Self {
        Self::new::<LambUpdate>(Kind::Lamb)
    }

    pub fn muon(iteration: Iteration) -> Self {
        let mut kernels = Self::new::<MuonUpdate>(Kind::Muon);
        kernels.id.iteration = Some(iteration);
        kernels
    }
}

/// Stands for the rule whose mathematics is `U`.
struct Of<U>(PhantomData<fn() -> U>);

pub(super) trait UpdateKernels: Send + Sync + RefUnwindSafe {
    fn advance<'a>(&self, slab: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>);
    fn update<'a>(&self, slab: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>);
}

impl<U: Update> UpdateKernels for Of<U> {
    fn advance<'a>(&self, slab: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
        advance::advance::<U>(slab, launches);
    }

    fn update<'a>(&self, slab: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
        update::update::<U>(slab, launches);
    }
}

pub(super) trait SurveyKernels: UpdateKernels {
    fn survey<'a>(&self, slab: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>);
    fn conclude<'a>(&self, slab: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>);
}

impl<U: Survey> SurveyKernels for Of<U> {
    fn survey<'a>(&self, slab: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
        survey::survey::<U>(slab, launches);
    }

    fn conclude<'a>(&self, slab: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
        survey::conclude::<U>(slab, launches);
    }
}

pub(super) trait LineKernels: SurveyKernels {
    fn advance_lines<'a>(&self, slab: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>);
    fn survey_with_lines<'a>(&self, slab: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>);
    fn update_with_lines<'a>(&self, slab: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>);
}

impl<U: Factored> LineKernels for Of<U> {
    fn advance_lines<'a>(&self, slab: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
        lines::advance::<U>(slab, launches);
    }

    fn survey_with_lines<'a>(&self, slab: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
        lines::survey::<U>(slab, launches);
    }

    fn update_with_lines<'a>(&self, slab: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
        lines::update::<U>(slab, launches);
    }
}
