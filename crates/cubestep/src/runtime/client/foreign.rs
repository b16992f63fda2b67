//! Devices whose buffers may be the caller's own memory, which `cubestep-foreign` makes.
//!
//! Two allocations of such a device can be the same memory, so overlaps are found by address.

use std::sync::{Mutex, PoisonError};

use cubecl::client::Client;

/// The address of the allocation with this id, if the allocation has memory.
pub(crate) type Locator = &'static (dyn Fn(usize) -> Option<usize> + Send + Sync);

static LOCATORS: Mutex<Vec<(Client, Locator)>> = Mutex::new(Vec::new());

pub(crate) fn register(client: &Client, locator: Locator) {
    LOCATORS.lock().unwrap_or_else(PoisonError::into_inner).push((client.clone(), locator));
}

pub(crate) fn locator_of(client: &Client) -> Option<Locator> {
    let all = LOCATORS.lock().unwrap_or_else(PoisonError::into_inner);
    all.iter().find(|(own, _)| own.service_id() == client.service_id()).map(|&(_, locator)| locator)
}
