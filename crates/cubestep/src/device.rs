//! A CubeCL client, pinned to one stream, with its limits.

use std::fmt::{self, Display};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError};

use cubecl::client::Client;
use cubecl::server::Handle;
use cubestep_kernels::walk::TILE;

use crate::backend::{WGSL, wgpu};
use crate::error::{Checked, ErrorKind, Result, named};
use crate::launch::Rehearsals;
use crate::limits::Limits;
use crate::{Backend, Buffer, DType, check};

/// Where buffers live and kernels run.
///
/// A device keeps the CubeCL stream of the thread that made it. All work that goes through it or
/// through its [`client`](Self::client) runs in order, from whichever thread. Clones are cheap and
/// are the same device.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    client: Client,
    /// Any handle of the client: it carries the identity of the device and of the stream.
    witness: Handle,
    limits: Limits,
    rehearsals: Mutex<Rehearsals>,
    scratch: Mutex<Option<Handle>>,
}

impl Device {
    /// The default device of `backend`. For another, use [`from_client`](Self::from_client).
    pub fn open(backend: Backend) -> Result<Self> {
        named("open", || Self::of_backend(backend))
    }

    /// The first device that opens, in the order of [`Backend::ALL`]. The CPU backend goes before a
    /// GPU that is emulated in software.
    pub fn best() -> Result<Self> {
        let mut order = Backend::ALL.to_vec();
        order.retain(|backend| backend.is_compiled());
        order.sort_by_cached_key(|&backend| backend == Backend::Wgpu && !wgpu::has_gpu());
        named("best", || {
            let mut reasons = Vec::new();
            for backend in order {
                match Self::of_backend(backend) {
                    Ok(device) => return Ok(device),
                    Err(ErrorKind::NoDevice { reason }) => reasons.push(reason),
                    Err(other) => reasons.push(format!("{backend}: {other}")),
                }
            }
            if reasons.is_empty() {
                reasons.push("turn on one of cubestep's backend features, such as `cpu`".into());
            }
            Err(ErrorKind::NoDevice { reason: reasons.join("; ") })
        })
    }

    /// The device of the caller's own client. It joins the stream that the client is pinned to, or
    /// else that of the calling thread.
    pub fn from_client(client: Client) -> Result<Self> {
        named("from_client", || Self::pin(client))
    }

    fn of_backend(backend: Backend) -> Checked<Self> {
        match caught(|| backend.client()) {
            Err(ErrorKind::Device { reason }) => {
                Err(ErrorKind::NoDevice { reason: format!("{backend}: {reason}") })
            }
            client => Self::pin(client?),
        }
    }

    fn pin(mut client: Client) -> Checked<Self> {
        let witness = caught(|| Ok(client.empty(4)))?;
        // SAFETY: a stream may be shared by threads as long as its work is submitted in order,
        // which the one queue to the device's thread sees to.
        unsafe { client.set_stream(witness.stream) };
        let limits = Limits::new(client.properties(), wgpu::runs_wgsl(&client));
        Ok(Self::with_limits(client, witness, limits))
    }

    fn with_limits(client: Client, witness: Handle, limits: Limits) -> Self {
        Self(Arc::new(Shared {
            client,
            witness,
            limits,
            rehearsals: Mutex::default(),
            scratch: Mutex::default(),
        }))
    }

    /// The same device and stream, with limits no higher than these.
    ///
    /// It shows on a large GPU how a program behaves on a small one: WebGPU promises only 128 MiB
    /// and 7 bindings. The least that is accepted is 64 KiB and 7.
    pub fn restricted(&self, max_buffer_bytes: u64, max_bindings: usize) -> Result<Self> {
        named("restricted", || {
            let (bytes, bindings) = (max_buffer_bytes as f64, max_bindings as f64);
            let tiles = max_buffer_bytes >= 4 * (TILE * size_of::<f32>()) as u64;
            check::setting("max_buffer_bytes", bytes, tiles, "at least 65536")?;
            check::setting("max_bindings", bindings, max_bindings >= 7, "at least 7")?;
            let own = self.0.limits;
            let limits = Limits {
                max_buffer_bytes: max_buffer_bytes.min(own.max_buffer_bytes),
                max_bindings: max_bindings.min(own.max_bindings),
                ..own
            };
            let (client, witness) = (self.0.client.clone(), self.0.witness.clone());
            Ok(Self::with_limits(client, witness, limits))
        })
    }

    /// The client, pinned to this device's stream. Launch your own kernels through it.
    pub fn client(&self) -> &Client {
        &self.0.client
    }

    /// The size of the largest [`Buffer`].
    pub fn max_buffer_bytes(&self) -> u64 {
        self.0.limits.max_buffer_bytes
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.0.limits
    }

    pub(crate) fn rehearsals(&self) -> &Mutex<Rehearsals> {
        &self.0.rehearsals
    }

    /// Lends `task` `len` f32 that it may use within one batch of launches.
    ///
    /// The allocation is kept for the next call, so that a warm operation allocates nothing. It is given
    /// up if `task` fails, which may have marked it as failed.
    pub(crate) fn with_scratch(
        &self,
        len: usize,
        task: impl FnOnce(&Buffer) -> Checked,
    ) -> Checked {
        const KEPT_BYTES: u64 = 4 << 20;
        let slot = || self.0.scratch.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = slot().take().filter(|handle| handle.size() >= (len * size_of::<f32>()) as u64);
        let scratch = match kept {
            Some(handle) => Buffer::of_handle(self, handle, DType::F32)?.view(0..len),
            None => Buffer::reserve(self, DType::F32, len)?,
        };
        task(&scratch)?;
        *slot() = Some(scratch.allocation().handle().clone())
            .filter(|handle| handle.size() <= KEPT_BYTES);
        Ok(())
    }

    /// `handle` is of this device and stream.
    pub(crate) fn owns(&self, name: impl Display, handle: &Handle) -> Checked {
        let name = || name.to_string();
        if handle.service != self.0.witness.service {
            return Err(ErrorKind::ForeignDevice { name: name() });
        }
        if handle.stream != self.0.witness.stream {
            return Err(ErrorKind::ForeignStream { name: name() });
        }
        Ok(())
    }

    /// Runs `task` on the thread that feeds the device, with no other thread's work in between.
    ///
    /// It waits for that thread, not for the device. Launches made there reach the driver at once,
    /// where those of any other thread would sit in CubeCL's queue until 32 have gathered.
    pub(crate) fn exclusive<T: Send + 'static>(
        &self,
        task: impl FnOnce(&Client) -> Checked<T> + Send,
    ) -> Checked<T> {
        let client = self.client();
        client.exclusive(move || caught(|| task(client)))?
    }

    /// Waits for the device, and reports a failure of the work that wrote `buffers`.
    pub(crate) fn wait_for<'a>(&self, buffers: impl IntoIterator<Item = &'a Buffer>) -> Checked {
        let handles: Vec<_> =
            buffers.into_iter().map(|buffer| buffer.allocation().handle()).collect();
        self.waiting(|client| Ok(cubecl::future::block_on(client.sync_buffers(handles))?))
    }

    /// Runs `task`, which waits for the device.
    pub(crate) fn waiting<T: Send + 'static>(
        &self,
        task: impl FnOnce(&Client) -> Checked<T> + Send,
    ) -> Checked<T> {
        if self.limits().is_cpu {
            // The CPU runtime's reads are views of live memory, which no launch may write meanwhile.
            self.exclusive(task)
        } else {
            caught(|| task(self.client()))
        }
    }
}

/// CubeCL reports some failures, a driver's among them, by panicking.
pub(crate) fn caught<T>(task: impl FnOnce() -> Checked<T>) -> Checked<T> {
    catch_unwind(AssertUnwindSafe(task)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<&str>().copied();
        let text = text.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
        Err(ErrorKind::Device { reason: text.unwrap_or("a panic").into() })
    })
}

/// The hardware and the runtime, as in `NVIDIA H100 (cuda)`.
impl Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let client = self.client();
        let runtime = if wgpu::runs_wgsl(client) { WGSL } else { client.name() };
        write!(f, "{} ({runtime})", client.properties().identity.name)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
