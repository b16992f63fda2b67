//! Tensors on candle's CUDA device. The work goes on candle's stream, so candle frees no memory before the work ends.

use std::sync::Arc;

use candle_core::cuda::CudaStorageSlice;
use candle_core::{Layout, Storage, Tensor};
use cubestep::{Buffer, Element};
use cubestep_foreign::CudaDevice;
use cubestep_foreign::cudarc::driver::{
    CudaSlice, CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop,
};

use super::dense;
use super::locks::{Locked, unexpected, with_lock};
use crate::error::Result;

pub(crate) struct Gpu {
    device: CudaDevice,
    /// candle's.
    stream: Arc<CudaStream>,
}

impl Gpu {
    pub fn new(device: &candle_core::CudaDevice) -> Result<Self> {
        let stream = device.cuda_stream();
        Ok(Self { device: CudaDevice::new(&stream)?, stream })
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
        let locks: Vec<_> =
            written.iter().copied().chain(read).map(Tensor::storage_and_layout).collect();
        let wrapped = locks.iter().map(|(storage, layout)| match &**storage {
            Storage::Cuda(storage) => match &storage.slice {
                CudaStorageSlice::F32(slice) => self.wrap(slice, layout),
                CudaStorageSlice::F16(slice) => self.wrap(slice, layout),
                CudaStorageSlice::BF16(slice) => self.wrap(slice, layout),
                _ => Err(unexpected().into()),
            },
            _ => Err(unexpected().into()),
        });
        let (buffers, reads): (Vec<_>, Vec<_>) = wrapped.collect::<Result<_>>()?;
        let outcome = work(&buffers[..written.len()], &buffers[written.len()..]);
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
        tensors.iter().try_for_each(|tensor| {
            with_lock(tensor, |storage, _| {
                let Locked::Cuda(storage) = storage else { return Err(unexpected().into()) };
                match &mut storage.slice {
                    CudaStorageSlice::F32(slice) => drop(slice.device_ptr_mut(&self.stream)),
                    CudaStorageSlice::F16(slice) => drop(slice.device_ptr_mut(&self.stream)),
                    CudaStorageSlice::BF16(slice) => drop(slice.device_ptr_mut(&self.stream)),
                    _ => return Err(unexpected().into()),
                }
                Ok(())
            })
        })
    }
}
