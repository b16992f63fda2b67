//! All that is known of a tensor apart from its numbers.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::layout::MatrixLayout;
use super::state::{Extent, Role, StateSpec};

/// Who holds a tensor's weights between steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Holder {
    /// The optimizer.
    Owned,
    /// The caller, in a buffer that the optimizer keeps a view of.
    Adopted,
    /// The caller alone.
    Lent,
}

/// One tensor, or a shard of one.
#[derive(Clone)]
pub(crate) struct TensorSchema {
    pub name: Arc<str>,
    pub group: Arc<str>,
    /// The elements that the optimizer holds, of `total`.
    pub range: Range<usize>,
    pub total: usize,
    pub shape: Option<Arc<[usize]>>,
    /// What was said of its matrices, if its rule reads that.
    pub layout: MatrixLayout,
    /// Who holds the weights, as checkpoints see it.
    pub holder: Holder,
    pub specs: Arc<[StateSpec]>,
}

impl TensorSchema {
    /// The index of the first spec with `role`.
    pub fn array_with(&self, role: Role) -> Option<usize> {
        self.specs.iter().position(|spec| spec.role == role)
    }

    pub fn has_split_master(&self) -> bool {
        self.specs.iter().any(|spec| spec.storage.is_remainder())
    }

    /// The range of an array that the optimizer holds. Only an array with a number for each element is sharded.
    pub fn range_of(&self, spec: &StateSpec) -> Range<usize> {
        match spec.extent {
            Extent::Element => self.range.clone(),
            _ if self.range.is_empty() => 0..0,
            extent => 0..extent.len(self.total, self.shape.as_deref()),
        }
    }
}
