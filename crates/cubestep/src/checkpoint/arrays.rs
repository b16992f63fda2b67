//! How the code that saves and loads reaches an optimizer's arrays.

use std::ops::Range;

use cubestep_kernels::tile::walk::TILE;

use crate::error::Checked;
use crate::tensor::state::Storage;
use crate::tensor::values::Values;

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
