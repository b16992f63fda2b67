//! Burn's tensors as buffers, and work on those buffers in order with Burn's own.

mod bridge;
mod buffers;
mod dispatch;
mod queue;

pub(crate) use cubestep::adapter::locked;

pub(crate) use bridge::{Bridge, Primitive};
pub(crate) use buffers::{adopt, copy, copy_into, dtype_of, fit, other_streams, packed_copies};
pub(crate) use dispatch::{primitive_of, tensor_of};
pub(crate) use queue::{Fixed, Queue, between_streams, writable_copy};
