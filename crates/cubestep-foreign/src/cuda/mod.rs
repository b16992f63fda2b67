//! The caller's CUDA pointers, on the caller's stream.

mod capture;
mod download;
mod engine;
mod graphs;
mod memory;
mod properties;

use std::sync::{Arc, Mutex};

use cubestep::adapter::locked;
use cubestep::{Buffer, DType, Device, Element, ErrorKind};
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};

use crate::device::{Allocator, Foreign};
use crate::error::Result;
use engine::Stream;
use graphs::Streams;

/// An NVIDIA GPU, whose work goes on a stream of yours.
///
/// When one of cubestep's calls returns, its work is on that stream. So it follows what you queued there before, and
/// precedes what you queue afterwards, with no wait on the host.
///
/// ```no_run
/// use cubestep::{AdamW, Optimizer, Options, Parameter};
/// use cubestep_foreign::CudaDevice;
/// use cubestep_foreign::cudarc::driver::CudaContext;
///
/// let stream = CudaContext::new(0)?.new_stream()?;
/// let cuda = CudaDevice::new(&stream)?;
/// let weights = cuda.wrap(stream.clone_htod(&[1.0f32, 2.0])?)?;
/// let grad = cuda.wrap(stream.alloc_zeros::<f32>(2)?)?;
/// let mut optimizer = Optimizer::new(cuda.device(), AdamW::new(), Options::new())?;
/// optimizer.add([Parameter::adopted("w", &weights)])?;
///
/// // Your own kernels on `stream` read the first pointer, and write the second.
/// let pointers = (cuda.pointer(&weights)?, cuda.pointer(&grad)?);
/// optimizer.step([&grad])?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct CudaDevice {
    foreign: Foreign,
    streams: Arc<Streams>,
}

static OPENED: Mutex<Vec<CudaDevice>> = Mutex::new(Vec::new());

impl CudaDevice {
    /// The device that works on `stream`. The GPU must have compute capability 7.0 or more.
    ///
    /// A stream has one device, which keeps the stream, a thread and its compiled kernels until the process ends.
    ///
    /// That thread does the launching, so it refuses CUDA's *per-thread* stream, which is another stream on each thread.
    /// Make a second stream for the device, and `join` the two before and after each call.
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        let mut opened = locked(&OPENED);
        if let Some(device) = opened.iter().find(|device| device.stream() == stream) {
            return Ok(device.clone());
        }
        let device = Self::open(stream, None)?;
        opened.push(device.clone());
        Ok(device)
    }

    /// Another device on `stream`, which takes all its memory on the GPU from `allocator`. It lasts as long as that of
    /// [`new`](Self::new), and [`of`](Self::of) does not know it.
    pub fn with_allocator(stream: &Arc<CudaStream>, allocator: impl Allocator) -> Result<Self> {
        Self::open(stream, Some(Box::new(allocator)))
    }

    fn open(stream: &Arc<CudaStream>, allocator: Option<Box<dyn Allocator>>) -> Result<Self> {
        let context = stream.context();
        if stream.cu_stream() == context.per_thread_stream().cu_stream() {
            let found = "CUDA's per-thread stream".into();
            let expected = "a stream that all threads share".into();
            return Err(ErrorKind::Mismatch { name: "the stream".into(), found, expected }.into());
        }
        capture::check_driver()
            .map_err(|error| ErrorKind::NoDevice { reason: error.to_string() })?;
        let (properties, options) = properties::of(context)?;
        let streams = Arc::new(Streams::new(stream.clone())?);
        let foreign = Foreign::open(Stream::new(streams.clone(), options, allocator), properties)?;
        Ok(Self { foreign, streams })
    }

    /// The `CudaDevice` that `device` came from, if it came from one.
    pub fn of(device: &Device) -> Option<Self> {
        locked(&OPENED).iter().find(|opened| opened.foreign.is(device)).cloned()
    }

    /// The device for cubestep's calls.
    pub fn device(&self) -> &Device {
        &self.foreign.device
    }

    /// The stream that the work goes on.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.streams.callers
    }

    /// A buffer that owns `slice`, with no copy. Its work follows all that is queued on the slice's own stream.
    ///
    /// The memory is freed once no view of the buffer lives and the queued work has ended. The device looks for such
    /// memory when it allocates or wraps more, and in each `sync`.
    ///
    /// It is an error while a graph is being captured, since a graph cannot wait for the slice's earlier work.
    pub fn wrap<T: Element>(&self, slice: CudaSlice<T>) -> Result<Buffer> {
        if slice.context() != self.stream().context() {
            return Err(ErrorKind::ForeignDevice { name: "the slice".into() }.into());
        }
        if self.streams.capture().is_some() {
            // The slice is freed after the capture, which its own drop would spoil.
            drop(self.streams.unused.owner_of(slice));
            let cause = "the stream is capturing a graph, which cannot take over a slice".into();
            let remedy = "wrap the slice before the capture".into();
            return Err(ErrorKind::Misuse { cause, remedy }.into());
        }
        let earlier = slice.stream().clone();
        let span = self.foreign.span(slice.device_ptr(&earlier).0, T::DTYPE, slice.len())?;
        earlier.context().bind_to_thread()?;
        // Leaking makes the slice's stream wait for the slice's uses on all other streams.
        // SAFETY: the pointer has just left its one owner, and has this size.
        let owned = self.streams.unused.owner_of(unsafe {
            self.stream().upgrade_device_ptr::<u8>(slice.leak(), (span.end - span.start) as usize)
        });
        self.stream().join(&earlier)?;
        // SAFETY: the owner frees the memory on our stream. CUDA allocates at least whole words.
        let buffer = unsafe { self.foreign.wrap(span, T::DTYPE, Some(owned)) }?;
        // Only the device's thread frees memory, and in a loop of graphs that thread may get no other work.
        if !self.streams.unused.is_empty() {
            self.device().client().memory_cleanup().map_err(ErrorKind::from)?;
        }
        Ok(buffer)
    }

    /// A buffer of the `len` elements at `pointer`, with no copy.
    ///
    /// The pointer needs only the alignment of its type. Buffers may be views of one allocation: as with any buffers,
    /// a call refuses to write memory that another of its arguments covers.
    ///
    /// # Safety
    ///
    /// - The elements must be memory that this stream's context can read and write, whenever work on the buffer or on a
    ///   view of it runs. Freeing the memory on this stream, after the last call that uses it, is right. An optimizer
    ///   that has adopted the buffer uses it in most of its calls.
    /// - Work on any other stream that uses the elements must be ordered with that work.
    /// - Kernels move whole 32-bit words. So a 16-bit neighbour that shares a word with the first or the last element
    ///   must be such memory too. Its bits never change.
    /// - A kernel that you launch through the device's client reaches the stream only at the client's next `flush`.
    pub unsafe fn wrap_raw(
        &self,
        pointer: CUdeviceptr,
        dtype: DType,
        len: usize,
    ) -> Result<Buffer> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.foreign.wrap(self.foreign.span(pointer, dtype, len)?, dtype, None) }
    }

    /// The pointer to the first element of any buffer of this device. It is valid while a view of the buffer lives,
    /// and for the work that is on the stream by then.
    pub fn pointer(&self, buffer: &Buffer) -> Result<CUdeviceptr> {
        self.foreign.address(buffer)
    }
}

impl std::fmt::Debug for CudaDevice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.device().fmt(f)
    }
}
