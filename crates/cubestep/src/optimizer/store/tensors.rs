//! The tensors of an optimizer.

use std::collections::HashMap;

use super::parts::Parts;
use crate::checkpoint::UnfinishedLoads;
use crate::error::Checked;
use crate::plan::slab::SlabSize;
use crate::step::KernelsId;
use crate::tensor::TensorSchema;
use crate::tensor::state::{Extent, TensorFormat};

pub(in crate::optimizer) struct Store {
    /// In the order of [`Parts::of_tensors`].
    pub tensors: Vec<TensorSchema>,
    pub parts: Parts,
    pub unfinished: UnfinishedLoads,
    pub(super) growth: HashMap<SlabKind, Growth>,
}

/// What the tensors of one slab have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct SlabKind {
    pub kernels: KernelsId,
    pub coefficients: usize,
    pub format: TensorFormat,
    pub extents: Vec<Extent>,
}

/// The slabs of one kind that small calls of `add` have made.
#[derive(Default)]
pub(super) struct Growth {
    /// The total size of the slabs that take no more parts.
    pub closed: SlabSize,
    /// The index of the last slab, which may have room to spare.
    pub open: Option<usize>,
}

impl Store {
    pub fn new(parts: Parts) -> Self {
        Self {
            tensors: Vec::new(),
            parts,
            unfinished: UnfinishedLoads::default(),
            growth: HashMap::new(),
        }
    }

    /// Refuses a call that would use or save what a load left half written.
    pub fn check_no_unfinished_load(&self) -> Checked {
        self.unfinished.check(|tensor| &self.tensors[tensor].name)
    }
}
