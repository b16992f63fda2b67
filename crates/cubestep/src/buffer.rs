//! Typed ranges of device allocations.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use cubecl::server::{BufferBinding, Handle};

use crate::error::{self, Checked, ErrorKind, Result, named};
use crate::plan::overlap;
use crate::view::View;
use crate::{DType, Device, Element, check, ops};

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
    handle: Handle,
    /// The handle as a launch takes it, which is half the work to clone.
    binding: BufferBinding,
    id: usize,
    device: Device,
}

impl Allocation {
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    pub fn binding(&self) -> &BufferBinding {
        &self.binding
    }

    /// The same for all views, adopted ones included.
    pub fn id(&self) -> usize {
        self.id
    }
}

impl Buffer {
    /// Copies `values` to a new buffer.
    pub fn from_slice<T: Element>(device: &Device, values: &[T]) -> Result<Self> {
        named("from_slice", || Self::upload(device, values))
    }

    /// A new buffer of any float type, with the nearest numbers to `values`.
    pub fn from_f32(device: &Device, dtype: DType, values: &[f32]) -> Result<Self> {
        named("from_f32", || {
            let buffer = Self::allocate(device, dtype, values.len())?;
            buffer.copy_from_f32(values).map(|()| buffer)
        })
    }

    /// A new buffer of `len` f32 zeros.
    pub fn zeros(device: &Device, len: usize) -> Result<Self> {
        Self::filled(device, len, 0.0f32)
    }

    /// A new buffer that holds `value` `len` times.
    pub fn filled<T: Element>(device: &Device, len: usize, value: T) -> Result<Self> {
        named("filled", || Self::of_value(device, len, value))
    }

    /// Takes a tensor of the caller's, without a copy. `strides` are in elements.
    ///
    /// The tensor must be dense and row-major, since padding would reach norms and moments. To adopt
    /// a transposed one, list its axes in the order of memory. The handle must have been made on the
    /// device's stream: CubeCL does not order writes in place across streams.
    pub fn adopt(
        device: &Device,
        handle: Handle,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        named("adopt", || View::dense(&Self::of_handle(device, handle, dtype)?, shape, strides))
    }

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
        let (offset, len) = (start / dtype.size(), bytes.len() / dtype.size());
        Ok(Self::new(device, handle, dtype, offset..offset + len))
    }

    /// The elements `range` of the allocation that `handle` is a part of.
    fn new(device: &Device, mut handle: Handle, dtype: DType, range: Range<usize>) -> Self {
        (handle.offset_start, handle.offset_end) = (None, None);
        let binding = handle.clone().binding();
        let allocation =
            Allocation { id: binding.claim_key().0.value, binding, handle, device: device.clone() };
        Self { allocation: Arc::new(allocation), dtype, offset: range.start, len: range.len() }
    }

    /// A buffer with undefined contents. If the allocation fails, its first use reports that.
    pub(crate) fn reserve(device: &Device, dtype: DType, len: usize) -> Checked<Self> {
        let bytes = (len as u64).saturating_mul(dtype.size() as u64);
        check::at_most("the buffer's size in bytes", bytes, device.max_buffer_bytes())?;
        // wgpu binds whole words, and at least one element of a kernel's widest type.
        let handle = device.client().empty((bytes as usize).next_multiple_of(4).max(16));
        Ok(Self::new(device, handle, dtype, 0..len))
    }

    /// A buffer with undefined contents, which must be written before it is handed out.
    pub(crate) fn allocate(device: &Device, dtype: DType, len: usize) -> Checked<Self> {
        let buffer = Self::reserve(device, dtype, len)?;
        let handle = buffer.allocation.handle();
        device.exclusive(|client| {
            client.check([handle]).map_err(|error| ErrorKind::OutOfMemory {
                bytes: buffer.bytes().len() as u64,
                reason: error::reason(&error),
            })
        })?;
        Ok(buffer)
    }

    pub(crate) fn upload<T: Element>(device: &Device, values: &[T]) -> Checked<Self> {
        let buffer = Self::allocate(device, T::DTYPE, values.len())?;
        buffer.copy_from(values)?;
        Ok(buffer)
    }

    pub(crate) fn of_value<T: Element>(device: &Device, len: usize, value: T) -> Checked<Self> {
        let buffer = Self::allocate(device, T::DTYPE, len)?;
        ops::fill(&buffer, value)?;
        Ok(buffer)
    }

    pub(crate) fn zeroed(device: &Device, dtype: DType, len: usize) -> Checked<Self> {
        let buffer = Self::allocate(device, dtype, len)?;
        ops::fill(&buffer, 0u32)?;
        Ok(buffer)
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

    /// Sets every element to `value`.
    pub fn fill<T: Element>(&self, value: T) -> Result<()> {
        named("fill", || {
            check::element_type("the buffer", self, T::DTYPE)?;
            ops::fill(self, value)
        })
    }

    /// Replaces the elements with `values`, after the work that is already queued.
    pub fn write<T: Element>(&self, values: &[T]) -> Result<()> {
        named("write", || self.copy_from(values))
    }

    /// Waits for the device, and returns the elements.
    pub fn read<T: Element>(&self) -> Result<Vec<T>> {
        named("read", || self.to_vec())
    }

    /// [`write`](Self::write) for a buffer of any float type, which takes the nearest numbers that it has.
    pub fn write_f32(&self, values: &[f32]) -> Result<()> {
        named("write", || self.copy_from_f32(values))
    }

    /// [`read`](Self::read) for a buffer of any float type.
    pub fn read_f32(&self) -> Result<Vec<f32>> {
        named("read", || self.to_f32())
    }

    /// Waits for the device. It is an error if any work that wrote this buffer failed.
    pub fn sync(&self) -> Result<()> {
        named("sync", || self.device().wait_for([self]))
    }

    /// `range`, which the caller has checked.
    pub(crate) fn view(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { offset: self.offset + range.start, len: range.len(), ..self.clone() }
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

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.allocation.id == other.allocation.id
            && !overlap(&self.bytes(), &other.bytes()).is_empty()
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
