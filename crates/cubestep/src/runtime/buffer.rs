//! Typed ranges of device allocations.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use cubecl::server::Handle;

use super::capture::id_of;
use super::device::Device;
use super::host::HostMemory;
use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, ErrorKind, Result, named};
use crate::plan::span::overlap;

/// Elements of one type on a [`Device`]: one allocation, or a range of one.
///
/// A clone or a [`slice`](Self::slice) is a view of the same memory, which lives as long as any view.
#[derive(Clone)]
pub struct Buffer {
    allocation: Arc<Allocation>,
    dtype: DType,
    /// In elements. `offset + len` never passes the allocation's end, which kernels rely on.
    offset: usize,
    len: usize,
}

/// A whole allocation, which is what a launch binds.
pub(crate) struct Allocation {
    memory: Memory,
    id: usize,
    /// The bytes that hold elements. The handle may have a few more.
    len: usize,
    device: Device,
}

enum Memory {
    /// Of one of CubeCL's own runtimes. No binding is held, since that would stop CubeCL from compacting the page.
    Movable(Handle),
    /// What a foreign device has allocated or owns.
    Foreign { handle: Handle, address: u64 },
    /// The caller's, of which only these `bytes` exist. Most such memory is lent for one step, which needs no handle.
    Callers { handle: OnceLock<Handle>, address: u64, bytes: Range<u64> },
    /// The host's. No kernel may bind it, and no such buffer is ever handed to the caller.
    Host(HostMemory),
}

/// What a buffer's memory is known by. Of two buffers with equal keys, offsets, lengths and types, either can stand
/// for the other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MemoryKey {
    /// The id of the allocation. No two allocations ever have one id.
    Id(usize),
    /// The address of the caller's memory, which an adapter wraps anew for each step.
    Address(u64),
}

/// CubeCL counts its ids up from 0, and these go down.
fn id_without_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(usize::MAX - 1);
    NEXT.fetch_sub(1, Ordering::Relaxed)
}

impl Allocation {
    pub fn handle(&self) -> &Handle {
        match &self.memory {
            Memory::Movable(handle) | Memory::Foreign { handle, .. } => handle,
            Memory::Callers { handle, address, bytes } => {
                handle.get_or_init(|| self.device.handle_at(*address, bytes.clone()))
            }
            Memory::Host(_) => self.device.witness(),
        }
    }

    /// The handle, if there is one yet. Memory with no handle cannot be the result of a failure.
    pub fn handle_if_any(&self) -> Option<&Handle> {
        match &self.memory {
            Memory::Callers { handle, .. } => handle.get(),
            _ => Some(self.handle()),
        }
    }

    /// The address, if the device is foreign. It never changes.
    pub(super) fn foreign_address(&self) -> Option<u64> {
        match self.memory {
            Memory::Movable(_) | Memory::Host(_) => None,
            Memory::Foreign { address, .. } | Memory::Callers { address, .. } => Some(address),
        }
    }

    pub(super) fn host(&self) -> Option<&HostMemory> {
        if let Memory::Host(memory) = &self.memory { Some(memory) } else { None }
    }

    /// An id that all views of the allocation share, adopted views included.
    pub fn id(&self) -> usize {
        self.id
    }
}

impl Buffer {
    /// All the elements that `handle` covers.
    pub(crate) fn of_handle(device: &Device, handle: Handle, dtype: DType) -> Checked<Self> {
        device.owns("the handle", &handle)?;
        let size = handle.size();
        check::at_most("the allocation's size in bytes", size, device.max_buffer_bytes())?;
        let start = handle.offset_start.unwrap_or(0) as usize;
        let end = size.saturating_sub(handle.offset_end.unwrap_or(0)) as usize;
        let bytes = check::range("the handle's bytes", start..end, 0..size as usize)?;
        let aligned = start.is_multiple_of(dtype.size());
        check::setting("the handle's offset", start as f64, aligned, "a whole number of elements")?;
        let offset = start / dtype.size();
        let len = bytes.len() / dtype.size();
        Ok(Self { offset, len, ..Self::new(device, handle, dtype, size as usize / dtype.size()) })
    }

    /// The first `len` elements of the allocation that `handle` is a part of.
    pub(super) fn new(device: &Device, mut handle: Handle, dtype: DType, len: usize) -> Self {
        (handle.offset_start, handle.offset_end) = (None, None);
        let id = id_of(&handle);
        let memory = match device.address_of(id) {
            Some(address) => Memory::Foreign { handle, address },
            None => Memory::Movable(handle),
        };
        let allocation = Allocation { memory, id, len: len * dtype.size(), device: device.clone() };
        Self { allocation: Arc::new(allocation), dtype, offset: 0, len }
    }

    /// See `adapter::DeviceExt`.
    pub(crate) unsafe fn of_callers_memory(
        device: &Device,
        address: u64,
        bytes: Range<u64>,
        dtype: DType,
    ) -> Checked<Self> {
        if !device.is_foreign() {
            return Err(ErrorKind::Unsupported { feature: "a way to take outside memory".into() });
        }
        let offset = bytes.start as usize / dtype.size();
        let len = bytes.end as usize / dtype.size() - offset;
        let allocation = Allocation {
            id: id_without_handle(),
            len: bytes.end.next_multiple_of(4) as usize,
            memory: Memory::Callers { handle: OnceLock::new(), address, bytes },
            device: device.clone(),
        };
        Ok(Self { allocation: Arc::new(allocation), dtype, offset, len })
    }

    /// Zeros in the host's memory, which reach `device` only through a [window](super::Window).
    pub(crate) fn zeroed_on_host(device: &Device, dtype: DType, len: usize) -> Checked<Self> {
        let bytes = len * dtype.size();
        let memory = Memory::Host(HostMemory::new(device, bytes)?);
        let allocation =
            Allocation { memory, id: id_without_handle(), len: bytes, device: device.clone() };
        Ok(Self { allocation: Arc::new(allocation), dtype, offset: 0, len })
    }

    pub(crate) fn is_on_host(&self) -> bool {
        self.allocation.host().is_some()
    }

    /// The address of the first element, if the device is foreign.
    pub(crate) fn foreign_address(&self) -> Option<u64> {
        Some(self.allocation.foreign_address()? + self.bytes().start as u64)
    }

    /// The key of the buffer among those that are offered to `device`.
    pub(crate) fn memory_key(&self, device: &Device) -> MemoryKey {
        let by_id = MemoryKey::Id(self.allocation.id);
        let Memory::Callers { handle, address, bytes } = &self.allocation.memory else {
            return by_id;
        };
        // A plan depends on which slices share an allocation, and a handle can bear the mark of a failure.
        let is_whole = self.bytes() == (bytes.start as usize..bytes.end as usize);
        let is_own = device.owns_buffers_of("the buffer", self.device()).is_ok();
        if is_whole && is_own && handle.get().is_none() {
            MemoryKey::Address(*address)
        } else {
            by_id
        }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The device that holds the buffer.
    pub fn device(&self) -> &Device {
        &self.allocation.device
    }

    /// A view of some of the elements. Any offset and length works.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        named("slice", || Ok(self.view(check::range("the range", range, 0..self.len)?)))
    }

    /// The CubeCL handle of the whole allocation, and the index in it of this buffer's first element.
    ///
    /// Bind the handle and pass the index to your kernel: backends restrict the offsets of bindings.
    pub fn handle(&self) -> (&Handle, usize) {
        (self.allocation.handle(), self.offset)
    }

    /// Whether the buffer has all of its allocation's elements.
    pub(super) fn fills_allocation(&self) -> bool {
        self.bytes() == (0..self.allocation.len)
    }

    /// The whole words that hold the bytes `range` of the buffer, and where those bytes lie among them.
    pub(super) fn words_around(&self, range: &Range<usize>) -> (Handle, Range<usize>) {
        const WORD: usize = 4;
        let start = self.bytes().start + range.start;
        let handle = self.allocation().handle().clone();
        let before = start / WORD * WORD;
        let end = (start + range.len()).next_multiple_of(WORD);
        let after = handle.size().saturating_sub(end as u64);
        let words = handle.offset_start(before as u64).offset_end(after);
        (words, start - before..start - before + range.len())
    }

    /// A view of `range`, which the caller has checked.
    pub(crate) fn view(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { offset: self.offset + range.start, len: range.len(), ..self.clone() }
    }

    /// The first `len` elements, of which there are at least as many.
    pub(super) fn truncated(self, len: usize) -> Self {
        Self { len: len.min(self.len), ..self }
    }

    pub(crate) fn allocation(&self) -> &Allocation {
        &self.allocation
    }

    pub(crate) fn offset(&self) -> usize {
        self.offset
    }

    /// The index in the allocation after the last element.
    pub(crate) fn end(&self) -> usize {
        self.offset + self.len
    }

    /// The bytes of the allocation that the buffer covers.
    pub(crate) fn bytes(&self) -> Range<usize> {
        self.offset * self.dtype.size()..(self.offset + self.len) * self.dtype.size()
    }

    /// A space of memory, and the bytes that the buffer covers in it. Each allocation is a space of its own, but
    /// for those of a foreign device.
    pub(crate) fn place(&self) -> (usize, Range<usize>) {
        let bytes = self.bytes();
        match self.foreign_address() {
            Some(first) => (usize::MAX, first as usize..first as usize + bytes.len()),
            None => (self.allocation.id, bytes),
        }
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let ((space, bytes), (other_space, other_bytes)) = (self.place(), other.place());
        space == other_space && !overlap(&bytes, &other_bytes).is_empty()
    }

    pub(crate) fn is_ragged(&self) -> bool {
        self.dtype.is_ragged(self.offset, self.len)
    }

    /// The farthest [`end`](Self::end) of `buffers`.
    pub(crate) fn reach<'a>(buffers: impl IntoIterator<Item = &'a Self>) -> usize {
        buffers.into_iter().map(Self::end).max().unwrap_or(0)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer([{}; {}] on {})", self.dtype, self.len, self.device())
    }
}
