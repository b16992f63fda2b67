//! The passes over a tensor that a rule's step makes.

use std::fmt;
use std::marker::PhantomData;

use cubestep_kernels::rules::{Factored, Survey, Update};

use crate::step::RuleKernels;

/// What a step does with each tensor of a rule whose mathematics is `U`. [`Rule::passes`](crate::Rule::passes) returns it.
pub struct Passes<U> {
    pub(super) kernels: RuleKernels,
    /// The names of the state arrays for rows and for columns.
    pub(super) lines: Option<(&'static str, Option<&'static str>)>,
    update: PhantomData<U>,
}

impl<U: Update> Passes<U> {
    /// One pass, which updates each element.
    pub fn element_wise() -> Self {
        Self::of(RuleKernels::element_wise::<U>())
    }

    pub(super) fn of(kernels: RuleKernels) -> Self {
        Self { kernels, lines: None, update: PhantomData }
    }
}

impl<U: Survey> Passes<U> {
    /// A [`Survey`] of each tensor, and then its update. A tensor of such a rule cannot be a shard.
    pub fn with_survey() -> Self {
        Self::of(RuleKernels::with_survey::<U>())
    }
}

impl<U: Factored> Passes<U> {
    /// As [`with_survey`](Self::with_survey), for a rule with state for each row, and perhaps for each column, of a
    /// tensor's last two axes. Every tensor needs a shape, and must fit one buffer.
    ///
    /// A tensor with two or more axes has the arrays `rows` and `columns` in place of the last of the rule's
    /// [arrays](crate::Rule::state), and holds all its state in f32. In that array's place, the rule's functions get
    /// two vectors, which they can only read: the [term](Factored::row_term) of each element's row, and that of its
    /// column. With no state for columns, the second vector means nothing.
    pub fn with_lines(rows: &'static str, columns: Option<&'static str>) -> Self {
        Self { lines: Some((rows, columns)), ..Self::of(RuleKernels::with_lines::<U>()) }
    }
}

impl<U> fmt::Debug for Passes<U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Passes").field("lines", &self.lines).finish_non_exhaustive()
    }
}
