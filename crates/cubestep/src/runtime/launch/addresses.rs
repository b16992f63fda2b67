//! The addresses of the allocations that a step does not bind.
//!
//! CubeCL knows nothing of a kernel's use of such memory. So the memory is checked for failures here, and is neither
//! freed nor moved until the work has been queued. From then on the order of the stream protects it, since an optimizer
//! takes only buffers of its own stream. A launch that fails leaves its mark only on the buffers that it binds.

use std::sync::Mutex;

use cubecl::server::BufferBinding;

use crate::error::Checked;
use crate::runtime::buffer::Buffer;
use crate::runtime::capture::locked;
use crate::runtime::client::address::{self, Whereabouts};

/// The place of the addresses in a step's table.
pub(crate) struct AddressList {
    /// The number that each allocation has in the plan.
    allocations: Vec<usize>,
    words: Buffer,
    state: Mutex<State>,
}

struct State {
    /// The latest address of each allocation, or of the allocation that had its place in an earlier step.
    addresses: Vec<u64>,
    /// Where CubeCL had each allocation when it was asked for that address. Asking costs the host more than all else
    /// in a step, so it is done only after a change.
    asked_at: Vec<Option<Whereabouts>>,
    is_uploaded: bool,
    /// Whether a graph of the caller's writes its own addresses whenever it is replayed.
    is_captured: bool,
}

impl AddressList {
    /// `words` has two of the table's words for each of `allocations`.
    pub fn new(allocations: Vec<usize>, words: Buffer) -> Self {
        let state = State {
            addresses: vec![0; allocations.len()],
            asked_at: vec![None; allocations.len()],
            is_uploaded: false,
            is_captured: false,
        };
        Self { allocations, words, state: Mutex::new(state) }
    }

    pub(super) fn allocations(&self) -> &[usize] {
        &self.allocations
    }

    /// Makes the table hold the addresses of `buffers`, or fails if one of them is the result of a failure. They stay
    /// at those addresses while the buffers and the returned bindings live. Call it within `exclusive`.
    pub(super) fn fill<'a>(
        &self,
        buffers: impl Iterator<Item = &'a Buffer>,
    ) -> Checked<Vec<BufferBinding>> {
        let device = self.words.device();
        let client = device.client();
        let page_size = if device.is_foreign() { None } else { address::page_size(client) };
        let state = &mut *locked(&self.state);
        let mut unchecked = Vec::with_capacity(self.allocations.len());
        let mut held =
            Vec::with_capacity(if device.is_foreign() { 0 } else { self.allocations.len() });
        for (index, allocation) in buffers.map(Buffer::allocation).enumerate() {
            let address = if let Some(address) = allocation.foreign_address() {
                state.asked_at[index] = None;
                unchecked.extend(allocation.handle_if_any());
                address
            } else {
                let handle = allocation.handle();
                let asked_at = state.asked_at[index].as_ref();
                let unmoved =
                    asked_at.and_then(|own| own.bind_if_unmoved(allocation.id(), page_size));
                if let Some(binding) = unmoved {
                    held.push(binding);
                    unchecked.push(handle);
                    continue;
                }
                let binding = handle.clone().binding();
                let now = Whereabouts::of(&binding, page_size);
                held.push(binding);
                let address = address::ask(client, handle)?;
                state.asked_at[index] = Some(now);
                address
            };
            state.is_uploaded &= state.addresses[index] == address;
            state.addresses[index] = address;
        }
        client.check(unchecked)?;

        state.is_captured |= device.is_capturing();
        if state.is_captured || !state.is_uploaded {
            self.upload(&state.addresses)?;
            state.is_uploaded = true;
        }
        Ok(held)
    }

    fn upload(&self, addresses: &[u64]) -> Checked {
        let halves = addresses.iter().flat_map(|&address| [address as u32, (address >> 32) as u32]);
        // With 64-bit indices, each word of the table is two u32.
        let words: Vec<u32> = match self.words.len() == 2 * addresses.len() {
            true => halves.collect(),
            false => halves.flat_map(|half| [half, 0]).collect(),
        };
        self.words.copy_from(&words)
    }
}
