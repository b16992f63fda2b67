//! What the device holds for an optimizer: its tensors, their parts, and the slabs of their arrays.

mod access;
mod add;
mod array;
mod clocks;
mod new_tensor;
mod parameter;
mod parts;
mod scratch;
mod slab;
mod tensors;

pub use add::MAX_TENSORS;
pub(super) use new_tensor::{NewTensor, Seat};
pub use parameter::Parameter;
pub(super) use parts::Parts;
pub use parts::{Part, TensorId};
pub(super) use scratch::Scratch;
pub(super) use slab::{StateSlab, bound_arrays};
pub(super) use tensors::Store;
