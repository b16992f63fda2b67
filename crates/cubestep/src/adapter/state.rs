//! For an adapter whose framework saves the optimizer's state itself.

use crate::error::Result;
use crate::optimizer::{Optimizer, StoredArray};

/// What an adapter can do with the state of an [`Optimizer`].
pub trait StateExt {
    /// All that the optimizer holds of a tensor, apart from its weights. The tensor must fit one buffer.
    fn stored_arrays(&self, tensor: &str) -> Result<Vec<StoredArray>>;

    /// Waits for the device, and fills `out` with one of those arrays, as a checkpoint has it.
    fn read_stored(&self, tensor: &str, array: &str, out: &mut [f32]) -> Result<()>;

    /// Replaces whole arrays of a tensor together, as a load does. `None` gives an array its first values.
    fn load_stored(&mut self, tensor: &str, arrays: &[(&str, Option<&[f32]>)]) -> Result<()>;
}

impl StateExt for Optimizer {
    fn stored_arrays(&self, tensor: &str) -> Result<Vec<StoredArray>> {
        Self::stored_arrays(self, tensor)
    }

    fn read_stored(&self, tensor: &str, array: &str, out: &mut [f32]) -> Result<()> {
        Self::read_stored(self, tensor, array, out)
    }

    fn load_stored(&mut self, tensor: &str, arrays: &[(&str, Option<&[f32]>)]) -> Result<()> {
        Self::load_stored(self, tensor, arrays)
    }
}
