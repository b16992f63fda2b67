//! Tensors on candle's CUDA device. The work takes its turn on candle's stream, so candle frees no memory before the work ends.

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{Layout, Storage, Tensor};
use cubestep::{Buffer, Element};
use cubestep_foreign::CudaDevice;
use cubestep_foreign::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop,
};

use super::dense;
use super::locks::{read_all, unexpected, write};
use crate::error::Result;

pub(crate) struct Gpu {
    device: CudaDevice,
    /// candle's.
    stream: Arc<CudaStream>,
}

/// The stream that stands in for the per-thread streams of a GPU, which cubestep's own thread cannot reach.
fn stand_in(ordinal: usize) -> candle_core::Result<Arc<CudaStream>> {
    static STREAMS: Mutex<Vec<Arc<CudaStream>>> = Mutex::new(Vec::new());
    let mut streams = STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(stream) = streams.iter().find(|stream| stream.context().ordinal() == ordinal) {
        return Ok(stream.clone());
    }
    // Through candle's own `CudaContext`, a second stream would make cudarc track each of candle's slices.
    let stream = CudaContext::new(ordinal).w()?.new_stream().w()?;
    streams.push(stream.clone());
    Ok(stream)
}

impl Gpu {
    pub fn new(device: &candle_core::CudaDevice) -> Result<Self> {
        let stream = device.cuda_stream();
        let context = stream.context();
        let is_per_thread = stream == context.per_thread_stream();
        let own = if is_per_thread { stand_in(context.ordinal())? } else { stream.clone() };
        Ok(Self { device: CudaDevice::new(&own)?, stream })
    }

    /// Runs `work` after all that is queued on candle's stream, and makes that stream's next work follow.
    fn in_turn(&self, work: impl FnOnce() -> Result) -> Result {
        let own = self.device.stream();
        if *own == self.stream {
            return work();
        }
        own.join(&self.stream).w()?;
        let outcome = work();
        outcome.and(self.stream.join(own).w().map_err(Into::into))
    }

    pub fn device(&self) -> &cubestep::Device {
        self.device.device()
    }

    /// As [`Memory::lend`](super::Memory::lend).
    pub unsafe fn lend(
        &self,
        written: &[&Tensor],
        read: &[Tensor],
        work: impl FnOnce(&[Buffer], &[Buffer]) -> Result,
    ) -> Result {
        self.note_writes(written)?;
        // The locks keep each storage as it is until the work is queued.
        let tensors: Vec<&Tensor> = written.iter().copied().chain(read).collect();
        let locks = read_all(&tensors);
        let wrapped = locks.iter().zip(&tensors).map(|(storage, tensor)| match &**storage {
            Storage::Cuda(storage) => match &storage.slice {
                CudaStorageSlice::F32(slice) => self.wrap(slice, tensor.layout()),
                CudaStorageSlice::F16(slice) => self.wrap(slice, tensor.layout()),
                CudaStorageSlice::BF16(slice) => self.wrap(slice, tensor.layout()),
                _ => Err(unexpected().into()),
            },
            _ => Err(unexpected().into()),
        });
        let (buffers, reads): (Vec<_>, Vec<_>) = wrapped.collect::<Result<_>>()?;
        let outcome = self.in_turn(|| work(&buffers[..written.len()], &buffers[written.len()..]));
        drop(reads);
        drop(locks);
        outcome.and(self.note_writes(written))
    }

    /// Where candle has streams of its own, dropping the guard makes the slice's next writer wait for the queued work.
    fn wrap<'a, T: Element>(
        &'a self,
        slice: &'a CudaSlice<T>,
        layout: &Layout,
    ) -> Result<(Buffer, SyncOnDrop<'a>)> {
        let range = dense(layout, slice.len())?;
        let (start, guard) = slice.device_ptr(&self.stream);
        let pointer = start + (range.start * size_of::<T>()) as u64;
        // SAFETY: the elements lie in the slice, which candle frees on its stream. CUDA allocates at least whole words.
        Ok((unsafe { self.device.wrap_raw(pointer, T::DTYPE, range.len()) }?, guard))
    }

    /// Where candle has streams of its own, cudarc orders them by events in each slice. This makes candle's stream wait
    /// for all uses of `tensors`, and makes their next uses wait for all that is on the stream.
    fn note_writes(&self, tensors: &[&Tensor]) -> Result {
        if !self.stream.context().is_managing_stream_synchronization() {
            return Ok(());
        }
        for tensor in tensors {
            let mut guard = write(tensor);
            let Storage::Cuda(storage) = &mut *guard else { return Err(unexpected().into()) };
            match &mut storage.slice {
                CudaStorageSlice::F32(slice) => drop(slice.device_ptr_mut(&self.stream)),
                CudaStorageSlice::F16(slice) => drop(slice.device_ptr_mut(&self.stream)),
                CudaStorageSlice::BF16(slice) => drop(slice.device_ptr_mut(&self.stream)),
                _ => return Err(unexpected().into()),
            }
        }
        Ok(())
    }
}
