//! Memory that the device owns, and that it frees on its stream.
//!
//! Its owner may be dropped where the driver must not be called: on a thread of the driver's, or on any thread while
//! another captures a graph. So only the device's own thread frees memory.

use std::sync::{Arc, Mutex};

use cubestep::adapter::locked;
use cudarc::driver::CudaSlice;

use crate::server::Owner;

/// A device's slices that nothing uses. Clones share them.
#[derive(Clone, Default)]
pub(super) struct Unused(Arc<Mutex<Vec<Box<dyn Send>>>>);

impl Unused {
    /// An owner of `slice`, which leaves the slice here when it is dropped.
    pub fn owner_of<T: 'static>(&self, slice: CudaSlice<T>) -> Owner {
        Box::new(Owned { slice: Some(Box::new(slice)), unused: self.clone() })
    }

    pub fn is_empty(&self) -> bool {
        locked(&self.0).is_empty()
    }

    /// Frees the slices. Their stream must not be capturing, or freeing would be part of the graph.
    pub fn free(&self) {
        // The driver may be waiting for a thread that wants this lock, so no call of the driver's is made with it.
        let slices = std::mem::take(&mut *locked(&self.0));
        drop(slices);
    }
}

struct Owned {
    slice: Option<Box<dyn Send>>,
    unused: Unused,
}

impl Drop for Owned {
    fn drop(&mut self) {
        locked(&self.unused.0).extend(self.slice.take());
    }
}
