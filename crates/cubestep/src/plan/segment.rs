//! What the planner of a step is told. A *segment* is a part that has a gradient in this step, or that is
//! *idle*: it has no gradient, and its average must move.

use std::ops::Range;

use cubestep_kernels::step::update_tile::Formats;
use cubestep_kernels::tile::lines::LineKind;

use super::rounds::MatricesId;
use crate::dtype::DType;

/// Where an array begins: in which of a step's allocations, and at which element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Location {
    pub allocation: usize,
    pub offset: usize,
    pub dtype: DType,
}

/// What the segments of one launch have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BatchKey {
    pub is_idle: bool,
    pub slab: usize,
    pub formats: Formats,
    /// Whether the weights may share their first or last word with another array.
    pub ragged: bool,
    /// Whether the gradients lie in allocations that also hold weights. Both then use the weights' slots, so
    /// the kernel is the same however the two are paired.
    pub shares_slots: bool,
    /// For tensors that are iterated, their matrices and the number of their round, which the planner fills in.
    pub round: Option<(MatricesId, usize)>,
    /// For tensors with state for their lines, what the kernels are compiled for.
    pub lines: Option<LineKind>,
}

impl BatchKey {
    /// Whether the batch passes through work memory in f16.
    pub fn has_halves(&self) -> bool {
        self.round.is_some_and(|(matrices, _)| matrices.halves)
    }

    pub fn is_staged(&self) -> bool {
        self.round.is_some_and(|(matrices, _)| matrices.is_staged)
    }
}

/// What a part whose rule has a survey is given when it is added.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SurveyPlace {
    /// The size of the tensor's matrices. With fewer than two axes, `columns` is 0. For a staged
    /// tensor, `rows` is 0.
    pub rows: usize,
    pub columns: usize,
    /// Where its partial sums and its lines begin in the scratch memory, counted in sums and in words.
    pub sums: usize,
    pub lines: usize,
    /// Its matrices, if it is iterated and has elements.
    pub matrices: Option<MatricesId>,
    /// The kind of its lines, if it has elements and state for its lines.
    pub line_kind: Option<LineKind>,
}

/// What the planner is told of a segment whose rule has a survey.
#[derive(Clone, Debug)]
pub(crate) struct SurveySpec {
    pub place: SurveyPlace,
    /// Where it begins in the state arrays for rows and for columns.
    pub line_origins: [usize; 2],
    /// The indices of all parts of its tensor.
    pub parts: Range<usize>,
}

/// What the planner is told of one segment.
#[derive(Clone, Debug)]
pub(crate) struct SegmentSpec {
    /// The index of its part among all parts, and among those of its slab.
    pub part: usize,
    pub index_in_slab: usize,
    pub parts_in_slab: usize,
    pub key: BatchKey,
    /// The number of arrays that its launches bind, as [`check_bindings`](super::batch::check_bindings) counts them.
    pub arrays: usize,
    /// Where it begins in the rule's arrays, in the master, in the average, and in the array with one number for
    /// each tensor, if it has them.
    pub state: Option<usize>,
    pub master: Option<usize>,
    pub average: Option<usize>,
    pub carried: Option<usize>,
    /// Where it begins in the work memory, which the planner fills in.
    pub work: Option<usize>,
    pub survey: Option<SurveySpec>,
    /// Where its group's values begin among the controls.
    pub group_offset: usize,
    pub noise_key: u64,
    /// The elements of its tensor that the segment covers.
    pub elements: Range<usize>,
    pub weights: Location,
    /// For an idle segment, the same as `weights`.
    pub grad: Location,
}
