//! Joins the caller's device to the *side stream*, on which gradients are packed and sent while the backward pass goes on.
//!
//! A `CudaDevice` has a stream that an event can order with the side stream. CubeCL keeps the streams of its own CUDA
//! device private, so there the host must wait for one stream before it feeds the other.

use std::sync::{Mutex, PoisonError};

use cubecl_runtime::runtime::Runtime;
use cubestep::cubecl::cuda::CudaRuntime;
use cubestep::{Backend, Buffer, Device, ErrorKind};
use cubestep_foreign::CudaDevice;
use cubestep_foreign::cudarc::driver::CudaContext;

use crate::error::{Error, Result};

/// The error for a failure of the driver or of a device.
pub(super) fn driver(error: impl ToString) -> Error {
    ErrorKind::Device { reason: error.to_string() }.into()
}

/// The memory of a buffer of the caller's device.
pub(super) struct Located {
    pub address: u64,
    /// Keeps the memory, and keeps CubeCL from moving it.
    _kept: Mutex<Box<dyn Send>>,
}

/// Side devices that no optimizer has. A device lasts as long as the process, so it is used again.
static IDLE: Mutex<Vec<CudaDevice>> = Mutex::new(Vec::new());

pub(super) struct Bridge {
    main: Device,
    /// `None` if `main` is CubeCL's own.
    foreign: Option<CudaDevice>,
    pub side: CudaDevice,
}

impl Bridge {
    pub fn new(main: &Device) -> Result<Self> {
        let foreign = CudaDevice::of(main);
        let ordinal = match foreign.as_ref().map(|device| device.stream().context()) {
            Some(context) if context.is_primary() => context.ordinal(),
            None if main.backend() == Some(Backend::Cuda) => {
                main.client().service_id().device.index_id.into()
            }
            _ => {
                return Err(Error::Nccl(format!(
                    "it needs a GPU's primary CUDA context, and the device is {main}"
                )));
            }
        };
        let mut idle = IDLE.lock().unwrap_or_else(PoisonError::into_inner);
        let side =
            match idle.iter().position(|device| device.stream().context().ordinal() == ordinal) {
                Some(index) => idle.swap_remove(index),
                None => {
                    // Through the caller's own `CudaContext`, a second stream would make cudarc track each of its slices. The
                    // priority lets the sending start while the backward pass fills the GPU.
                    let stream = CudaContext::new(ordinal)
                        .and_then(|context| context.new_stream_with_priority(-1));
                    CudaDevice::new(&stream.map_err(driver)?).map_err(driver)?
                }
            };
        Ok(Self { main: main.clone(), foreign, side })
    }

    pub fn is_on_main(&self, buffer: &Buffer) -> bool {
        let own = self.main.client();
        let other = buffer.device().client();
        own.service_id() == other.service_id()
    }

    /// Fails if the work that should have written any of `buffers` has failed.
    pub fn locate(&self, buffers: &[&Buffer]) -> Result<Vec<Located>> {
        let client = self.main.client();
        let locate = |&buffer: &&Buffer| -> Result<Located> {
            let (address, kept): (u64, Box<dyn Send>) = match &self.foreign {
                Some(foreign) => {
                    (foreign.pointer(buffer).map_err(driver)?, Box::new(buffer.clone()))
                }
                None => {
                    let (handle, offset) = buffer.handle();
                    let resource = client
                        .get_resource::<<CudaRuntime as Runtime>::Server>(handle.clone())
                        .map_err(driver)?;
                    let address = resource.resource().ptr + (offset * buffer.dtype().size()) as u64;
                    (address, Box::new(resource))
                }
            };
            Ok(Located { address, _kept: Mutex::new(kept) })
        };
        let locate_all = || {
            client.check(buffers.iter().map(|buffer| buffer.handle().0)).map_err(driver)?;
            buffers.iter().map(locate).collect()
        };
        match self.foreign {
            Some(_) => locate_all(),
            // Each resource would otherwise cost a trip to the device's thread.
            None => client.exclusive(locate_all).map_err(driver)?,
        }
    }

    /// `buffer`, which lies at `place`, as a buffer of the side device.
    ///
    /// # Safety
    ///
    /// The view may be used only between [`start_side`](Self::start_side) and [`join_side`](Self::join_side). Until the
    /// latter, a [`Located`] of this address and of a buffer of this type and length must be kept.
    pub unsafe fn view(&self, buffer: &Buffer, place: &Located) -> Result<Buffer> {
        // SAFETY: the place holds whole words, and the caller orders the two streams.
        unsafe { self.side.wrap_raw(place.address, buffer.dtype(), buffer.len()) }.map_err(driver)
    }

    /// Makes the side stream's next work follow all that is queued on the caller's device, which wrote `written`.
    pub fn start_side(&self, written: &[&Buffer]) -> Result {
        if let Some(foreign) = &self.foreign {
            self.main.client().flush().map_err(driver)?;
            return self.side.stream().join(foreign.stream()).map_err(driver);
        }
        // A gradient may come from another thread's stream.
        let mut devices = vec![&self.main];
        let mut streams = Vec::new();
        for buffer in written {
            if !streams.contains(&buffer.handle().0.stream) {
                streams.push(buffer.handle().0.stream);
                devices.push(buffer.device());
            }
        }
        Ok(devices.into_iter().try_for_each(Device::sync)?)
    }

    /// Makes the next work of the caller's device follow all that is queued on the side stream.
    pub fn join_side(&self) -> Result {
        match &self.foreign {
            Some(foreign) => foreign.stream().join(self.side.stream()),
            None => self.side.stream().synchronize(),
        }
        .map_err(driver)
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        drop(self.side.device().client().memory_cleanup());
        IDLE.lock().unwrap_or_else(PoisonError::into_inner).push(self.side.clone());
    }
}
