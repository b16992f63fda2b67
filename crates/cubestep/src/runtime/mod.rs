//! Devices, buffers, and the one way in which kernels are launched on them.

mod allocate;
mod buffer;
pub(crate) mod capture;
mod client;
mod device;
mod disjoint;
mod fill;
pub(crate) mod launch;
pub(crate) mod operand;
mod transfer;
mod view;

pub(crate) use allocate::Placement;
pub use buffer::Buffer;
pub use device::Device;
pub(crate) use device::caught;
pub(crate) use disjoint::{DisjointRanges, Quoted, check_disjoint};
pub(crate) use transfer::PendingRead;
pub use view::View;
