//! What a tensor is on the host: who holds it, its arrays and their formats, and its matrices.
//!
//! Plans, the step and checkpoints all describe tensors in these terms.

mod blocks;
mod layout;
pub(crate) mod remainders;
mod schema;
pub(crate) mod state;
pub(crate) mod values;

pub use layout::{Axes, MatrixLayout};
pub(crate) use schema::{Holder, TensorSchema};
