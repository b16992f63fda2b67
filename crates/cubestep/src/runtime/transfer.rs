//! Copies between the host and a buffer.

use std::borrow::Cow;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use cubecl::bytes::Bytes;
use cubecl::future::block_on;
use cubecl::server::Handle;

use super::buffer::Buffer;
use super::capture::{Gate, Holding};
use super::device::Device;
use super::operand;
use crate::check;
use crate::dtype::{DType, Element};
use crate::error::{Checked, Result, named};
use crate::plan::span::pieces;
use crate::plan::state::Storage;
use crate::plan::values::Values;

/// Bytes in one copy. It bounds the staging memory, which wgpu keeps on the device after a read.
const WRITE_BYTES: usize = 64 << 20;
const READ_BYTES: usize = 16 << 20;
const WGPU_READ_BYTES: usize = 2 << 20;

/// wgpu copies whole words, and would overwrite the neighbour of a 16-bit element.
const WORD: usize = 4;

impl Buffer {
    /// Replaces the elements with `values`, after the work that is already queued.
    pub fn write<T: Element>(&self, values: &[T]) -> Result<()> {
        named("write", || self.copy_from(values))
    }

    /// Waits for the device, and returns the elements.
    pub fn read<T: Element>(&self) -> Result<Vec<T>> {
        named("read", || self.to_vec())
    }

    /// [`write`](Self::write) for a buffer of any float type, which rounds `values` to the nearest numbers of its
    /// type.
    pub fn write_f32(&self, values: &[f32]) -> Result<()> {
        named("write", || self.copy_from_f32(values))
    }

    /// [`read`](Self::read) for a buffer of any float type.
    pub fn read_f32(&self) -> Result<Vec<f32>> {
        named("read", || self.to_f32())
    }

    /// The whole words that hold the bytes `range` of the buffer, and where those bytes lie among them.
    fn words_around(&self, range: &Range<usize>) -> (Handle, Range<usize>) {
        let (start, handle) =
            (self.bytes().start + range.start, self.allocation().handle().clone());
        let (before, end) = (start / WORD * WORD, (start + range.len()).next_multiple_of(WORD));
        let after = handle.size().saturating_sub(end as u64);
        let words = handle.offset_start(before as u64).offset_end(after);
        (words, start - before..start - before + range.len())
    }

    /// Replaces the buffer's contents with `bytes`, which must be as long.
    pub(crate) fn write_bytes(&self, mut bytes: Cow<[u8]>) -> Checked {
        check::length("the slice", bytes.len(), "the buffer", self.bytes().len())?;
        pieces(bytes.len(), WRITE_BYTES).try_for_each(|range| {
            let (words, within) = self.words_around(&range);
            let mut piece = match range.len() == bytes.len() {
                true => std::mem::take(&mut bytes).into_owned(),
                false => bytes[range].to_vec(),
            };
            let (device, is_ragged) = (self.device(), words.size_in_used() != piece.len() as u64);
            let _no_capture = is_ragged.then(|| Gate::pass(device.client(), Holding::Wait));
            device.exclusive(|client| {
                device.captures().note_write(client, self.allocation().handle());
                if is_ragged {
                    let old = client.read_one(words.clone())?;
                    piece = [&old[..within.start], &piece, &old[within.end..]].concat();
                }
                client.write(&words, Bytes::from_bytes_vec(piece));
                Ok(client.check([&words])?)
            })
        })
    }

    /// Waits for the device, and fills `out`, which is as long as the buffer, with its bytes.
    pub(crate) fn read_bytes(&self, out: &mut [u8]) -> Checked {
        let is_wgpu = self.device().client().name().starts_with("wgpu");
        pieces(out.len(), if is_wgpu { WGPU_READ_BYTES } else { READ_BYTES }).try_for_each(
            |range| {
                let ((words, within), out) = (self.words_around(&range), &mut out[range]);
                self.device().waiting(|client| {
                    out.copy_from_slice(&client.read_one(words)?[within]);
                    Ok(())
                })
            },
        )
    }

    fn check_slice<T: Element>(&self, len: usize) -> Checked {
        operand::element_type("the buffer", self, T::DTYPE)?;
        check::length("the slice", len, "the buffer", self.len())
    }

    pub(crate) fn copy_from<T: Element>(&self, values: &[T]) -> Checked {
        self.check_slice::<T>(values.len())?;
        self.write_bytes(bytemuck::cast_slice(values).into())
    }

    pub(crate) fn copy_to<T: Element>(&self, values: &mut [T]) -> Checked {
        self.check_slice::<T>(values.len())?;
        self.read_bytes(bytemuck::cast_slice_mut(values))
    }

    pub(crate) fn to_vec<T: Element>(&self) -> Checked<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(self.len());
        self.copy_to(&mut values).map(|()| values)
    }

    /// The buffer's bytes, as `len` numbers of `storage`.
    pub(crate) fn to_values(&self, storage: Storage, len: usize) -> Checked<Values<'static>> {
        let mut bytes = vec![0; self.bytes().len()];
        self.read_bytes(&mut bytes).map(|()| Values { storage, len, bytes: bytes.into() })
    }

    pub(crate) fn to_f32(&self) -> Checked<Vec<f32>> {
        match self.dtype() {
            DType::F32 | DType::U32 => self.to_vec(),
            half => Ok(self.to_values(Storage::of(half), self.len())?.to_f32().into_owned()),
        }
    }

    pub(crate) fn copy_from_f32(&self, values: &[f32]) -> Checked {
        check::float_type("the buffer", self.dtype())?;
        check::length("the slice", values.len(), "the buffer", self.len())?;
        self.write_bytes(Values::nearest(values, Storage::of(self.dtype())).bytes)
    }
}

/// A copy to the host that has been queued, and that no one has waited for yet.
pub(crate) struct PendingRead {
    device: Device,
    words: Option<Pin<Box<dyn Future<Output = Checked<Vec<u32>>> + Send>>>,
}

impl PendingRead {
    /// Queues a copy of small `buffers` of 32-bit elements, one after another.
    pub fn start<const N: usize>(device: &Device, buffers: [&Buffer; N]) -> Checked<Self> {
        let handles = buffers.map(|buffer| buffer.words_around(&(0..buffer.bytes().len())).0);
        // The CPU runtime's reads are views of live memory, so their words are taken at once.
        let (client, is_cpu) = (device.client().clone(), device.limits().is_cpu);
        // The future of a read borrows its client. So it is made in a future that owns one, and that is run up to
        // the pause.
        let mut words = Box::pin(async move {
            let (read, mut is_ready) = (client.read_async(handles.into()), is_cpu);
            std::future::poll_fn(|_| match std::mem::replace(&mut is_ready, true) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            })
            .await;
            Ok(read.await?.iter().flat_map(|bytes| bytemuck::pod_collect_to_vec(bytes)).collect())
        });
        let words =
            device.exclusive(move |_| -> Checked<Pin<Box<dyn Future<Output = _> + Send>>> {
                if is_cpu {
                    return Ok(Box::pin(std::future::ready(block_on(words))));
                }
                let _paused = words.as_mut().poll(&mut Context::from_waker(Waker::noop()));
                Ok(words)
            })?;
        Ok(Self { device: device.clone(), words: Some(words) })
    }

    pub fn wait(mut self) -> Checked<Vec<u32>> {
        self.finish()
    }

    fn finish(&mut self) -> Checked<Vec<u32>> {
        let words = self.words.take();
        words.map_or(Ok(Vec::new()), |words| self.device.waiting(|_| block_on(words)))
    }
}

/// CUDA's runtime would hand the copy's host memory to another use while the device still writes it.
impl Drop for PendingRead {
    fn drop(&mut self) {
        drop(self.finish());
    }
}
