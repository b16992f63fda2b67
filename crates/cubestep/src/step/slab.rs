//! The buffers that a step has for one slab.

use cubestep_kernels::matrix::program::BUFFERS;
use cubestep_kernels::step::layout::factor;

use super::paging::HostArrays;
use crate::plan::batch::{AdvanceBatch, Batch, Batches};
use crate::plan::rounds::Iteration;
use crate::runtime::Buffer;
use crate::runtime::launch::Allocations;

/// The host's settings and the device's decision.
#[derive(Clone, Copy)]
pub(crate) struct Steering<'a> {
    pub controls: &'a Buffer,
    pub decision: &'a Buffer,
    pub loss_scale: &'a Buffer,
    /// Whether `decision` is of this step.
    pub is_decided: bool,
}

/// The buffers that [rounds](crate::plan::rounds) take turns in. Each is a whole allocation.
#[derive(Clone)]
pub(crate) struct WorkMemory {
    /// The matrices and the squares, as a program numbers them.
    pub buffers: [Buffer; BUFFERS],
    pub stage: Buffer,
    /// What the cubes of the kernel for Hopper share.
    pub signals: Buffer,
}

/// All that a rule's phases can reach.
pub(crate) struct SlabOperands<'a> {
    pub batches: &'a Batches,
    pub segments: &'a AdvanceBatch,
    pub table: &'a Buffer,
    pub allocations: Allocations<'a>,
    pub steering: Option<Steering<'a>>,
    /// The rule's arrays with a number for each element, for each row and each column, and for each tensor.
    pub state: Vec<&'a Buffer>,
    pub lines: Vec<&'a Buffer>,
    pub carried: Option<&'a Buffer>,
    /// The master copy and the average, as far as there are any.
    pub copies: Vec<&'a Buffer>,
    pub host: Option<HostArrays<'a>>,
    /// The memory for surveys and lines, if the rule has a survey.
    pub scratch: Option<&'a Buffer>,
    /// NorMuon's array with a number for each output.
    pub variances: Option<&'a Buffer>,
    pub iteration: Option<(Iteration, &'a WorkMemory)>,
    pub steps: &'a Buffer,
    pub factors: &'a Buffer,
    pub coefficients: usize,
}

impl<'a> SlabOperands<'a> {
    /// The words that each part has among the factors.
    pub(super) fn factors_stride(&self) -> usize {
        factor::COUNT + self.coefficients
    }

    /// The batches of the slab.
    pub(super) fn own_batches(&self) -> &'a [Batch] {
        &self.batches.list[self.segments.batches.clone()]
    }
}
