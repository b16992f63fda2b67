//! The collectives that the exchange queues.

use cubestep_foreign::cudarc::driver::sys::CUstream;

use super::library::{Code, Handle, Library, Operation, Type};

/// One collective, in place at `address`.
#[derive(Clone, Copy)]
pub(super) enum Collective {
    Reduce {
        address: u64,
        len: usize,
        of: Type,
        by: Operation,
        root: usize,
    },
    Broadcast {
        address: u64,
        bytes: usize,
        root: usize,
    },
    /// `own` lies among the blocks at `address`.
    Gather {
        address: u64,
        own: u64,
        bytes: usize,
    },
}

impl Collective {
    /// # Safety
    ///
    /// The handle must be alive. The memory must last until the stream has run the collective.
    pub unsafe fn queue(self, nccl: &Library, handle: Handle, stream: CUstream) -> Code {
        // SAFETY: the caller makes the same promise.
        unsafe {
            match self {
                Self::Reduce { address, len, of, by, root } => {
                    (nccl.reduce)(address, address, len, of, by, root as i32, handle, stream)
                }
                Self::Broadcast { address, bytes, root } => {
                    (nccl.broadcast)(address, address, bytes, Type::U8, root as i32, handle, stream)
                }
                Self::Gather { address, own, bytes } => {
                    (nccl.all_gather)(own, address, bytes, Type::U8, handle, stream)
                }
            }
        }
    }
}
