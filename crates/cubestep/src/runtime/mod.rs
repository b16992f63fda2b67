//! Devices, buffers, and the one way in which kernels are launched on them.

mod allocate;
mod buffer;
pub(crate) mod capture;
mod client;
mod device;
mod disjoint;
mod fill;
mod host;
pub(crate) mod launch;
pub(crate) mod operand;
mod transfer;
mod view;
mod wait;
mod window;

pub(crate) use allocate::Placement;
pub use buffer::Buffer;
pub(crate) use buffer::MemoryKey;
pub use capture::locked;
#[cfg(target_family = "wasm")]
pub use client::browser::set_executor;
pub(crate) use client::browser::{IN_BROWSER, block};
pub use client::foreign::ForeignMemory;
pub use device::Device;
pub(crate) use device::caught;
pub use disjoint::DisjointRanges;
pub(crate) use disjoint::{Quoted, SortedRanges, check_disjoint};
pub(crate) use host::check_host_room;
pub use view::View;
pub(crate) use wait::{PendingRead, blocking};
pub(crate) use window::Window;
