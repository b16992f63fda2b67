//! What a scene holds: its attributes as the caller describes them, their layouts, and their buffers.

pub(super) mod attribute;
pub(super) mod layout;
pub(super) mod storage;
pub(super) mod strided;
