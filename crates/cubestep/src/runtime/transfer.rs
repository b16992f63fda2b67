//! Copies between the host and a buffer.

use std::borrow::Cow;

use cubecl::bytes::Bytes;

use super::allocate::Placement;
use super::buffer::Buffer;
use super::capture::clear_failure;
use super::client::browser::block;
use super::operand;
use super::wait::{Pending, blocking};
use crate::check;
use crate::dtype::{DType, Element};
use crate::error::{Checked, Result, named, named_async};
use crate::plan::span::pieces;
use crate::tensor::state::Storage;
use crate::tensor::values::Values;

/// Bytes in one copy. It bounds the staging memory, which wgpu keeps on the device after a read.
const WRITE_BYTES: usize = 64 << 20;
const READ_BYTES: usize = 16 << 20;
const WGPU_READ_BYTES: usize = 2 << 20;

impl Buffer {
    /// Replaces the elements with `values`, after the work that is already queued.
    pub fn write<T: Element>(&self, values: &[T]) -> Result<()> {
        named("write", || self.copy_from(values))
    }

    /// Waits for the device, and returns the elements.
    pub fn read<T: Element>(&self) -> Result<Vec<T>> {
        blocking("read", self.read_async())
    }

    /// The [async form](crate#async) of [`read`](Self::read).
    pub async fn read_async<T: Element>(&self) -> Result<Vec<T>> {
        named_async("read", self.to_vec()).await
    }

    /// [`write`](Self::write) for a buffer of any float type, which rounds `values` to the nearest numbers of its
    /// type.
    pub fn write_f32(&self, values: &[f32]) -> Result<()> {
        named("write", || self.copy_from_f32(values))
    }

    /// [`read`](Self::read) for a buffer of any float type.
    pub fn read_f32(&self) -> Result<Vec<f32>> {
        blocking("read", self.read_f32_async())
    }

    /// The [async form](crate#async) of [`read_f32`](Self::read_f32).
    pub async fn read_f32_async(&self) -> Result<Vec<f32>> {
        named_async("read", self.to_f32()).await
    }

    /// Replaces the buffer's contents with `bytes`, which must be as long.
    pub(crate) fn write_bytes(&self, mut bytes: Cow<[u8]>) -> Checked {
        check::length("the slice", bytes.len(), "the buffer", self.bytes().len())?;
        if self.is_on_host() {
            return block(self.with_host_bytes(|own| own.copy_from_slice(&bytes)))?;
        }
        if self.is_ragged() && !self.is_empty() {
            return self.write_ragged(&bytes);
        }
        pieces(bytes.len(), WRITE_BYTES).try_for_each(|range| {
            let (words, _) = self.words_around(&range);
            let completes_allocation = self.fills_allocation() && range.end == bytes.len();
            let piece = match range.len() == bytes.len() {
                true => std::mem::take(&mut bytes).into_owned(),
                false => bytes[range].to_vec(),
            };
            self.device().exclusive(|client| {
                let whole = self.allocation().handle();
                self.device().note_write(whole);
                client.write(&words, Bytes::from_bytes_vec(piece));
                client.check([&words])?;
                // A failed kernel also leaves its mark on the padding after the elements, which no write reaches.
                if completes_allocation && client.check([whole]).is_err() {
                    clear_failure(client, whole.clone().binding());
                }
                Ok(())
            })
        })
    }

    /// wgpu copies whole words. So a kernel writes each 16-bit element that shares its word with a neighbour.
    fn write_ragged(&self, bytes: &[u8]) -> Checked {
        let inner = self.offset() % 2..self.len() - self.end() % 2;
        for edge in (0..inner.start).chain(inner.end..self.len()) {
            let bits = u16::from_le_bytes([bytes[2 * edge], bytes[2 * edge + 1]]);
            self.view(edge..edge + 1).set_all(half::f16::from_bits(bits))?;
        }
        self.view(inner.clone()).write_bytes(bytes[2 * inner.start..2 * inner.end].into())
    }

    /// Waits for the device, and fills `out`, which is as long as the buffer, with its bytes.
    pub(super) async fn read_bytes(&self, out: &mut [u8]) -> Checked {
        if self.is_on_host() {
            return self.with_host_bytes(|own| out.copy_from_slice(own)).await;
        }
        let device = self.device();
        let client = self.device().client();
        let most = if client.name().starts_with("wgpu") { WGPU_READ_BYTES } else { READ_BYTES };
        for (index, out) in out.chunks_mut(most).enumerate() {
            let (words, within) = self.words_around(&(index * most..index * most + out.len()));
            if device.limits().is_cpu {
                // The CPU runtime's reads are views of live memory, which no launch may write meanwhile.
                device.exclusive(|client| {
                    out.copy_from_slice(&client.read_one(words)?[within]);
                    Ok(())
                })?;
            } else {
                let client = client.clone();
                let read = async move { Ok(client.read_async(vec![words]).await?) };
                out.copy_from_slice(&Pending::new(device, read).wait().await?[0][within]);
            }
        }
        Ok(())
    }

    /// Calls `task` with the bytes of a buffer that is on the host, once the steps that use them have ended.
    pub(super) async fn with_host_bytes<T>(&self, task: impl FnOnce(&mut [u8]) -> T) -> Checked<T> {
        let memory = check::present("the host's memory", self.allocation().host())?;
        if memory.pinned_address().is_some() {
            self.device().wait_for([]).wait().await?;
        }
        // SAFETY: a step ends with the device waiting for its copies. No step is queued meanwhile, since a step
        // borrows its optimizer mutably, and only that optimizer has the buffer.
        unsafe { memory.with_bytes(|all| task(&mut all[self.bytes()])) }
    }

    /// This buffer, or a copy on the device if it is on the host.
    pub(crate) fn on_device(&self) -> Checked<Self> {
        if !self.is_on_host() {
            return Ok(self.clone());
        }
        let copy = Self::allocate(self.device(), self.dtype(), self.len(), Placement::Caller)?;
        copy.write_bytes(block(self.with_host_bytes(|own| own.to_vec()))??.into())?;
        Ok(copy)
    }

    /// Lets `change` launch kernels on this buffer, or on a copy that then replaces it.
    pub(crate) fn change_on_device(&self, change: impl FnOnce(&Self) -> Checked) -> Checked {
        let buffer = self.on_device()?;
        change(&buffer)?;
        if self.is_on_host() {
            let mut bytes = vec![0; self.bytes().len()];
            block(buffer.read_bytes(&mut bytes))??;
            self.write_bytes(bytes.into())?;
        }
        Ok(())
    }

    fn check_slice<T: Element>(&self, len: usize) -> Checked {
        operand::element_type("the buffer", self, T::DTYPE)?;
        check::length("the slice", len, "the buffer", self.len())
    }

    pub(crate) fn copy_from<T: Element>(&self, values: &[T]) -> Checked {
        self.check_slice::<T>(values.len())?;
        self.write_bytes(bytemuck::cast_slice(values).into())
    }

    pub(crate) async fn copy_to<T: Element>(&self, values: &mut [T]) -> Checked {
        self.check_slice::<T>(values.len())?;
        self.read_bytes(bytemuck::cast_slice_mut(values)).await
    }

    pub(crate) async fn to_vec<T: Element>(&self) -> Checked<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(self.len());
        self.copy_to(&mut values).await.map(|()| values)
    }

    /// The buffer's bytes, as `len` numbers of `storage`.
    pub(crate) async fn to_values(&self, storage: Storage, len: usize) -> Checked<Values<'static>> {
        let mut bytes = vec![0; self.bytes().len()];
        self.read_bytes(&mut bytes).await.map(|()| Values { storage, len, bytes: bytes.into() })
    }

    pub(crate) async fn to_f32(&self) -> Checked<Vec<f32>> {
        match self.dtype() {
            DType::F32 | DType::U32 => self.to_vec().await,
            half => Ok(self.to_values(Storage::of(half), self.len()).await?.to_f32().into_owned()),
        }
    }

    pub(crate) fn copy_from_f32(&self, values: &[f32]) -> Checked {
        check::float_type("the buffer", self.dtype())?;
        check::length("the slice", values.len(), "the buffer", self.len())?;
        self.write_bytes(Values::nearest(values, Storage::of(self.dtype())).bytes)
    }
}
