//! A device whose memory is the framework's.

use cubecl::client::Client;

use crate::error::Result;
use crate::runtime::Device;

/// What an adapter can do with a [`Device`].
pub trait DeviceExt: Sized {
    /// A device on a server whose allocations may overlap, as those of `cubestep-foreign` do.
    ///
    /// `locator` gives the address of the allocation that has an id, so that cubestep can refuse an overlap.
    fn from_foreign_client(
        client: Client,
        locator: &'static (dyn Fn(usize) -> Option<usize> + Send + Sync),
    ) -> Result<Self>;
}

impl DeviceExt for Device {
    fn from_foreign_client(
        client: Client,
        locator: &'static (dyn Fn(usize) -> Option<usize> + Send + Sync),
    ) -> Result<Self> {
        Self::from_foreign_client(client, locator)
    }
}
