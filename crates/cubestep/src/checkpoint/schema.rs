//! How an optimizer describes its tensors to the code that saves and loads, and how that code reaches their arrays.

use std::ops::Range;
use std::sync::Arc;

use cubestep_kernels::tile::walk::TILE;

use super::format::Holder;
use crate::error::Checked;
use crate::plan::rounds::MatrixLayout;
use crate::plan::state::{Extent, Role, StateSpec, Storage};
use crate::plan::values::Values;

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

    /// The range of an array that the optimizer holds. Only an array with a number for each element is sharded.
    pub fn range_of(&self, spec: &StateSpec) -> Range<usize> {
        match spec.extent {
            Extent::Element => self.range.clone(),
            _ if self.range.is_empty() => 0..0,
            extent => 0..extent.len(self.total, self.shape.as_deref()),
        }
    }
}

/// The arrays of an optimizer. Tensors and arrays are named by their index, and ranges count from the start
/// of the whole tensor.
pub(crate) trait Arrays {
    /// Arrays are read and written in multiples of this many numbers.
    fn granule(&self, _tensor: usize) -> usize {
        TILE
    }

    /// `range` of an array, in `storage`, which is f32 or the array's own.
    async fn read(
        &self,
        tensor: usize,
        array: usize,
        range: Range<usize>,
        storage: Storage,
    ) -> Checked<Values<'static>>;

    /// Replaces numbers from `start` on with the nearest to `values` that the array can hold.
    fn write(&self, tensor: usize, array: usize, start: usize, values: Values) -> Checked;

    /// [`write`](Self::write), within a load that has already written the second moments.
    fn load(&self, tensor: usize, array: usize, start: usize, values: Values) -> Checked {
        self.write(tensor, array, start, values)
    }

    /// The numbers that move between the device and a file at a time. A piece stays in the host's cache.
    fn piece_len(&self, tensor: usize) -> usize {
        (1usize << 20).next_multiple_of(self.granule(tensor))
    }
}
