//! Asks CubeCL's own runtimes where an allocation lies.

use cubecl::client::Client;
use cubecl::server::{BufferBinding, Handle, ServerError, WeakBufferBinding};
use cubecl::{MemoryPoolKind, MemoryScope};

use crate::error::{Checked, ErrorKind};

/// Where CubeCL has put an allocation. While this stays the same, so does the allocation's address.
///
/// To compact its pages, CubeCL moves an allocation to another pool. It gives the number of an emptied pool to a new
/// pool, but only as its pages grow, and they never shrink.
#[derive(Clone)]
pub(in crate::runtime) struct Whereabouts {
    /// Upgrading this takes a third of the atomic operations that a new binding takes.
    binding: WeakBufferBinding,
    id: usize,
    place: Place,
}

#[derive(Clone, Copy, PartialEq)]
struct Place {
    pool: u8,
    page: u16,
    slice: u32,
    page_size: Option<u64>,
}

impl Place {
    fn of(binding: &BufferBinding, page_size: Option<u64>) -> Self {
        let location = binding.memory.descriptor().location();
        Self { pool: location.pool, page: location.page, slice: location.slice, page_size }
    }
}

impl Whereabouts {
    /// `page_size` is the present [`page_size()`].
    pub fn of(binding: &BufferBinding, page_size: Option<u64>) -> Self {
        let id = binding.memory.id().value;
        Self { binding: binding.downgrade(), id, place: Place::of(binding, page_size) }
    }

    /// A binding of the allocation with `id`, if these are still its whereabouts.
    pub fn bind_if_unmoved(&self, id: usize, page_size: Option<u64>) -> Option<BufferBinding> {
        if id != self.id {
            return None;
        }
        self.binding.upgrade().filter(|binding| Place::of(binding, page_size) == self.place)
    }
}

/// The size of new pages in the pools whose allocations can move, if there are such pools.
pub(in crate::runtime) fn page_size(client: &Client) -> Option<u64> {
    let streams = client.memory_report(MemoryScope::CurrentStream).streams;
    streams.iter().flat_map(|stream| &stream.pools.dynamic).find_map(|pool| match pool.kind {
        MemoryPoolKind::Adaptive { page_size, .. } => Some(page_size),
        _ => None,
    })
}

type Ask = fn(&Client, Handle) -> Result<u64, ServerError>;

/// The way to ask `client` for an address, if its memory has addresses.
#[allow(unused_variables, reason = "a build may have none of these runtimes")]
fn way_to_ask(client: &Client) -> Option<Ask> {
    /// Returns the function that reads the address of a resource, if the client is of this runtime.
    #[allow(unused_macros, reason = "as above")]
    macro_rules! return_if_of {
        ($runtime:ty, |$resource:ident| $address:expr) => {{
            type Server = <$runtime as cubecl_runtime::runtime::Runtime>::Server;
            if client.service_id().service == std::any::TypeId::of::<Server>() {
                return Some(|client, handle| {
                    let held = client.get_resource::<Server>(handle)?;
                    let $resource = held.resource();
                    Ok($address)
                });
            }
        }};
    }
    #[cfg(feature = "cuda")]
    return_if_of!(cubecl::cuda::CudaRuntime, |resource| resource.ptr);
    #[cfg(feature = "rocm")]
    return_if_of!(cubecl::hip::HipRuntime, |resource| resource.ptr as u64);
    #[cfg(feature = "cpu")]
    return_if_of!(cubecl::cpu::CpuRuntime, |resource| resource.get_write_ptr_and_length().0 as u64);
    None
}

pub(in crate::runtime) fn tells_addresses(client: &Client) -> bool {
    way_to_ask(client).is_some()
}

/// The address of an allocation, which holds while a binding of it lives. It fails if the work that should have written
/// the allocation has failed.
pub(in crate::runtime) fn ask(client: &Client, handle: &Handle) -> Checked<u64> {
    let Some(ask) = way_to_ask(client) else {
        client.check([handle])?;
        return Err(ErrorKind::Device { reason: "a buffer has no address".into() });
    };
    Ok(ask(client, handle.clone())?)
}
