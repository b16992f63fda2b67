//! The memory behind each of CubeCL's handles, and which bytes of that memory a failure has left unwritten.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use cubecl_server::memory_management::ManagedMemoryHandle;
use cubecl_server::server::{BufferBinding, Handle};
use cubestep::adapter::{ForeignMemory, locked};
use rustc_hash::FxHashMap;

use super::engine::{Outcome, Owner};

/// The memory of one handle.
pub(crate) struct HandleMemory {
    /// That of the handle's first byte.
    pub address: u64,
    /// The bytes of the handle that exist. A handle begins at a vector's boundary, and ends at a word's.
    pub bytes: Range<u64>,
    /// `None` if the caller keeps the memory.
    pub owner: Option<Owner>,
    pub is_pooled: bool,
}

struct Entry {
    handle: ManagedMemoryHandle,
    /// Or why there is no memory.
    region: Result<HandleMemory, String>,
    unwritten: Vec<(Range<u64>, Arc<str>)>,
}

#[derive(Default)]
pub(crate) struct Regions {
    entries: FxHashMap<usize, Entry>,
    /// The entries that the last sweep left, and the owned bytes that have been added since.
    kept: usize,
    new_bytes: u64,
}

/// The [`Regions`] of a server, which its device uses too.
#[derive(Default)]
pub(crate) struct SharedRegions(Mutex<Regions>);

impl SharedRegions {
    pub fn lock(&self) -> MutexGuard<'_, Regions> {
        locked(&self.0)
    }
}

// SAFETY: memory is freed only once no handle is left, and then after the work that has been queued.
unsafe impl ForeignMemory for SharedRegions {
    fn address_of(&self, id: usize) -> Option<u64> {
        Some(self.lock().entries.get(&id)?.region.as_ref().ok()?.address)
    }

    fn attach(&self, handle: &Handle, address: u64, bytes: Range<u64>) {
        let mut regions = self.lock();
        regions.make_room(0);
        let memory = HandleMemory { address, bytes, owner: None, is_pooled: false };
        regions.insert(handle.memory.clone(), Ok(memory));
    }
}

impl Regions {
    pub fn insert(&mut self, handle: ManagedMemoryHandle, region: Result<HandleMemory, String>) {
        let owned = region.as_ref().ok().filter(|region| region.owner.is_some());
        self.new_bytes += owned.map_or(0, |region| region.bytes.end);
        let id = handle.clone().binding().id().value;
        self.entries.insert(id, Entry { handle, region, unwritten: Vec::new() });
    }

    /// Frees the memory that nothing holds.
    pub fn sweep(&mut self) {
        self.entries.retain(|_, entry| !entry.handle.is_free());
        (self.kept, self.new_bytes) = (self.entries.len(), 0);
    }

    /// Sweeps before `bytes` more are owned, unless so little is new that sweeps would take most of the time.
    pub fn make_room(&mut self, bytes: u64) {
        if self.entries.len() > 2 * self.kept || self.new_bytes.saturating_add(bytes) >= 16 << 20 {
            self.sweep();
        }
    }

    /// The bytes that are owned, in the pool or outside it.
    pub fn bytes_in_use(&self, is_pooled: bool) -> u64 {
        let regions = self.entries.values().flat_map(|entry| &entry.region);
        let counted =
            regions.filter(|region| region.owner.is_some() && region.is_pooled == is_pooled);
        counted.map(|region| region.bytes.end).sum()
    }

    fn entry(&self, buffer: &BufferBinding) -> Outcome<(&Entry, &HandleMemory)> {
        let entry = self.entries.get(&buffer.memory.id().value).ok_or("a buffer has no memory")?;
        Ok((entry, entry.region.as_ref().map_err(String::as_str)?))
    }

    /// The address at which a kernel finds `buffer`.
    pub fn address(&self, buffer: &BufferBinding) -> Outcome<u64> {
        Ok(self.entry(buffer)?.1.address + buffer.range().start)
    }

    /// Which of the first `len` bytes of `buffer` exist, and the address of the first of those.
    pub fn existing(&self, buffer: &BufferBinding, len: usize) -> Outcome<(Range<usize>, u64)> {
        let (HandleMemory { address, bytes, .. }, first) =
            (self.entry(buffer)?.1, buffer.range().start);
        let within = |edge: u64| (edge.saturating_sub(first) as usize).min(len);
        let range = within(bytes.start)..within(bytes.end);
        Ok((range.clone(), address + first + range.start as u64))
    }

    /// Fails if `buffer` has no memory, or if the work that should have written some of it has failed.
    pub fn check(&self, buffer: &BufferBinding) -> Outcome {
        let mut unwritten = self.entry(buffer)?.0.unwritten.iter();
        let own = buffer.range();
        let failure = unwritten.find(|(bytes, _)| bytes.start < own.end && own.start < bytes.end);
        failure.map_or(Ok(()), |(_, reason)| Err((**reason).into()))
    }

    /// Notes the `outcome` of some work that writes `buffers`.
    pub fn note<'a>(&mut self, buffers: impl Iterator<Item = &'a BufferBinding>, outcome: Outcome) {
        let reason: Option<Arc<str>> = outcome.err().map(|error| error.to_string().into());
        for buffer in buffers {
            let Some(entry) = self.entries.get_mut(&buffer.memory.id().value) else { continue };
            let own = buffer.range();
            for (bytes, earlier) in std::mem::take(&mut entry.unwritten) {
                let sides =
                    [bytes.start..bytes.end.min(own.start), bytes.start.max(own.end)..bytes.end];
                let left = sides.into_iter().filter(|side| !side.is_empty());
                entry.unwritten.extend(left.map(|side| (side, earlier.clone())));
            }
            entry.unwritten.extend(reason.clone().map(|reason| (own, reason)));
        }
    }
}
