//! Planning: lengths and limits go in, and layouts and launch shapes come out.
//!
//! Nothing here touches a buffer or a device, so it is tested for sizes and limits that no test machine has.

pub(crate) mod batch;
pub(crate) mod limits;
pub(crate) mod lines;
pub(crate) mod rounds;
pub(crate) mod segment;
pub(crate) mod slab;
pub(crate) mod slots;
pub(crate) mod span;
pub(crate) mod stretch;
