//! A CubeCL client, pinned to one stream, with its limits.

use std::fmt::{self, Display};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use cubecl::client::Client;
use cubecl::server::Handle;
use cubestep_kernels::tile::walk::TILE;
use rustc_hash::FxHashSet;

use super::capture::{Capture, CaptureLog, locked, revive_stream};
use super::client::browser::block;
use super::client::faults;
use super::client::foreign::{self, ForeignMemory};
use super::client::nvidia;
use super::client::{WGSL, address, check_cache, check_driver, compiles_with_llvm, wgpu};
use crate::backend::Backend;
use crate::check;
use crate::error::{Checked, ErrorKind, Result, named, named_async};
use crate::plan::limits::Limits;

/// Where buffers live and kernels run.
///
/// A device keeps the CubeCL stream of the thread that made it. All work that goes through it or
/// through its [`client`](Self::client) runs in order, from whichever thread. Clones are cheap and
/// are the same device.
#[derive(Clone)]
pub struct Device {
    stream: Arc<Stream>,
    limits: Limits,
}

/// What a device shares with its [restricted](Device::restricted) forms.
struct Stream {
    client: Client,
    /// Any handle of the client: it carries the identity of the device and of the stream.
    witness: Handle,
    foreign: Option<&'static dyn ForeignMemory>,
    launches: Mutex<LaunchCache>,
    captures: CaptureLog,
    scratch: Mutex<Option<Handle>>,
    passed_over: OnceLock<Vec<String>>,
}

/// What a device remembers between launches.
#[derive(Default)]
pub(super) struct LaunchCache {
    /// The kernel variants that are known to compile.
    pub rehearsed: FxHashSet<u64>,
    /// The allocations that unused slots are bound to: one for slots that are read, and one for slots that are
    /// written.
    pub padding: Option<[Handle; 2]>,
}

impl Device {
    /// The default device of `backend`. For another, use [`open_nth`](Self::open_nth).
    pub fn open(backend: Backend) -> Result<Self> {
        named("open", || block(Self::open_async(backend)))?
    }

    /// The [async form](crate#async) of [`open`](Self::open).
    pub async fn open_async(backend: Backend) -> Result<Self> {
        named_async("open", Self::of_backend(backend, 0)).await
    }

    /// GPU number `number` of `backend`, where number 0 is the device that [`open`](Self::open)
    /// gives. It is an error unless `number` is below the backend's [`count`](Self::count).
    ///
    /// ```
    /// use cubestep::{Backend, Device};
    ///
    /// for number in 0..Device::count(Backend::Cuda) {
    ///     println!("GPU {number} is {}", Device::open_nth(Backend::Cuda, number)?);
    /// }
    /// # Ok::<(), cubestep::Error>(())
    /// ```
    pub fn open_nth(backend: Backend, number: usize) -> Result<Self> {
        named("open_nth", || block(Self::of_backend(backend, number))?)
    }

    /// How many devices of `backend` this process sees. It opens none of them. The CPU counts as
    /// one device, and a backend whose feature is off has none.
    pub fn count(backend: Backend) -> usize {
        caught(|| Ok(backend.count())).unwrap_or(0)
    }

    /// The first device that opens, in the order of [`Backend::ALL`]. The CPU backend goes before a
    /// GPU that is emulated in software. [`passed_over`](Self::passed_over) says why the earlier backends did not open.
    pub fn best() -> Result<Self> {
        named("best", || block(Self::best_async()))?
    }

    /// The [async form](crate#async) of [`best`](Self::best).
    pub async fn best_async() -> Result<Self> {
        named_async("best", Self::first_that_opens(0)).await
    }

    /// [`best`](Self::best), for one of several processes on a host, which `local_rank` numbers
    /// from 0. It opens GPU number `local_rank`, modulo the backend's [`count`](Self::count), and
    /// no other GPU.
    pub fn best_for(local_rank: usize) -> Result<Self> {
        named("best_for", || block(Self::first_that_opens(local_rank))?)
    }

    async fn first_that_opens(local_rank: usize) -> Checked<Self> {
        let mut order = Backend::ALL.to_vec();
        order.retain(|backend| backend.is_compiled());
        order.sort_by_cached_key(|&backend| backend == Backend::Wgpu && !wgpu::has_gpu());
        let mut reasons = Vec::new();
        for backend in order {
            let number = if local_rank == 0 { 0 } else { local_rank % Self::count(backend).max(1) };
            match Self::of_backend(backend, number).await {
                Ok(device) => {
                    device.stream.passed_over.get_or_init(|| reasons);
                    return Ok(device);
                }
                Err(ErrorKind::NoDevice { reason }) => reasons.push(reason),
                Err(other) => reasons.push(format!("{backend}: {other}")),
            }
        }
        if reasons.is_empty() {
            reasons.push("turn on one of cubestep's backend features, such as `cpu`".into());
        }
        Err(ErrorKind::NoDevice { reason: reasons.join("; ") })
    }

    /// Why [`best`](Self::best) took none of the backends that it tried before this one. Each reason begins with its
    /// backend's name. The list is empty for a device that was opened in another way.
    ///
    /// ```
    /// let device = cubestep::Device::best()?;
    /// for reason in device.passed_over() {
    ///     eprintln!("training on {device}, not on {reason}");
    /// }
    /// # Ok::<(), cubestep::Error>(())
    /// ```
    pub fn passed_over(&self) -> &[String] {
        self.stream.passed_over.get().map_or(&[], Vec::as_slice)
    }

    /// The device of the caller's own client. It joins the stream that the client is pinned to, or
    /// else that of the calling thread. Like [`open`](Self::open), it refuses SPIR-V on a software driver.
    pub fn from_client(client: Client) -> Result<Self> {
        named("from_client", || Self::pin(client))
    }

    /// See `adapter::DeviceExt`.
    pub(crate) fn from_foreign_client(
        client: Client,
        memory: &'static dyn ForeignMemory,
    ) -> Result<Self> {
        foreign::register(&client, memory);
        Self::from_client(client)
    }

    /// A handle that no work writes.
    pub(super) fn witness(&self) -> &Handle {
        &self.stream.witness
    }

    pub(super) fn is_foreign(&self) -> bool {
        self.stream.foreign.is_some()
    }

    /// The address of the allocation with `id`, if the device is foreign.
    pub(super) fn address_of(&self, id: usize) -> Option<u64> {
        let memory = self.stream.foreign?;
        // The allocation may still wait in CubeCL's queue.
        memory
            .address_of(id)
            .or_else(|| self.client().flush().ok().and_then(|()| memory.address_of(id)))
    }

    /// A handle of a foreign device for the caller's memory at `address`, of which these `bytes` exist.
    pub(super) fn handle_at(&self, address: u64, bytes: Range<u64>) -> Handle {
        let witness = &self.stream.witness;
        let handle = Handle::new(witness.service, witness.stream, bytes.end.next_multiple_of(4));
        if let Some(memory) = self.stream.foreign {
            memory.attach(&handle, address, bytes);
        }
        handle
    }

    async fn of_backend(backend: Backend, number: usize) -> Checked<Self> {
        backend.request().await?;
        match caught(|| backend.client(number)) {
            Err(ErrorKind::Device { reason }) => {
                Err(ErrorKind::NoDevice { reason: format!("{backend}: {reason}") })
            }
            client => Self::pin(client?),
        }
    }

    fn pin(mut client: Client) -> Checked<Self> {
        check_driver(&client).and(check_cache())?;
        let witness = caught(|| Ok(client.empty(4)))?;
        // SAFETY: a stream may be shared by threads as long as its work is submitted in order,
        // which the one queue to the device's thread sees to.
        unsafe { client.set_stream(witness.stream) };
        let foreign = foreign::memory_of(&client);
        let knows_addresses = foreign.is_some() || address::tells_addresses(&client);
        let limits = Limits::new(
            client.properties(),
            wgpu::runs_wgsl(&client),
            knows_addresses && compiles_with_llvm(&client),
            nvidia::generation(&client),
        );
        let stream = Stream {
            foreign,
            client,
            witness,
            launches: Mutex::default(),
            captures: CaptureLog::default(),
            scratch: Mutex::default(),
            passed_over: OnceLock::new(),
        };
        Ok(Self { stream: Arc::new(stream), limits })
    }

    /// The same device and stream, with limits no higher than these.
    ///
    /// Use it to see on a large GPU how a program behaves on a small GPU: WebGPU promises only 128 MiB and 7
    /// bindings. The lowest limits that are accepted are 64 KiB and 7 bindings. With fewer bindings than the device
    /// has, a step binds each allocation, as it does on WebGPU, and goes by no address.
    pub fn restricted(&self, max_buffer_bytes: u64, max_bindings: usize) -> Result<Self> {
        named("restricted", || {
            let bytes = max_buffer_bytes as f64;
            let bindings = max_bindings as f64;
            let tiles = max_buffer_bytes >= 4 * (TILE * size_of::<f32>()) as u64;
            check::setting("max_buffer_bytes", bytes, tiles, "at least 65536")?;
            check::setting("max_bindings", bindings, max_bindings >= 7, "at least 7")?;
            Ok(Self {
                limits: self.limits.restricted(max_buffer_bytes, max_bindings),
                ..self.clone()
            })
        })
    }

    /// The same device and stream, without the kernel that only Hopper runs.
    ///
    /// On NVIDIA's H100 and H200, [`Muon`](crate::Muon) has a kernel of its own. An optimizer on the
    /// portable device takes the slower kernel of other cards, so that you can compare the two.
    #[must_use]
    pub fn portable(&self) -> Self {
        Self { limits: self.limits.portable(), ..self.clone() }
    }

    /// The client, pinned to this device's stream. Launch your own kernels through it.
    pub fn client(&self) -> &Client {
        &self.stream.client
    }

    /// The size of the largest [`Buffer`](crate::Buffer).
    pub fn max_buffer_bytes(&self) -> u64 {
        self.limits.max_buffer_bytes
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The backend, unless the client belongs to a runtime that is not one of CubeCL's own.
    ///
    /// ```
    /// let device = cubestep::Device::best()?;
    /// assert!(device.backend().is_some_and(|backend| backend.is_compiled()));
    /// # Ok::<(), cubestep::Error>(())
    /// ```
    pub fn backend(&self) -> Option<Backend> {
        Backend::of_client(self.client())
    }

    pub(super) fn launch_cache(&self) -> MutexGuard<'_, LaunchCache> {
        locked(&self.stream.launches)
    }

    pub(super) fn scratch(&self) -> MutexGuard<'_, Option<Handle>> {
        locked(&self.stream.scratch)
    }

    /// The capture of a graph that the device's work now goes into, if any.
    pub(crate) fn capture(&self) -> Option<Capture> {
        let of_driver = self.stream.foreign.and_then(|foreign| foreign.drivers_capture());
        let of_cubecl = || self.client().is_capturing().then_some(Capture::OfCubeCl);
        of_driver.map(Capture::OfDriver).or_else(of_cubecl)
    }

    /// See `adapter::DeviceExt`.
    pub(crate) fn is_capturing(&self) -> bool {
        self.capture().is_some()
    }

    /// Notes a write from the host or a fill, in case a capture is under way and fails.
    pub(super) fn note_write(&self, handle: &Handle) {
        if self.is_capturing() {
            self.captures().note_write(handle);
        }
    }

    fn recover(&self) {
        if self.captures().is_pending() && !self.is_capturing() {
            self.captures().recover(self.client());
        }
    }

    pub(crate) fn captures(&self) -> &CaptureLog {
        &self.stream.captures
    }

    /// Undoes the harm of any capture that has failed, as [`exclusive`](Self::exclusive) does.
    pub(super) fn recover_from_captures(&self) -> Checked {
        if self.backend() == Some(Backend::Rocm) {
            // Another thread's launch must not fall into the capture that revives the stream.
            return self.exclusive(|_| Ok(()));
        }
        self.recover();
        Ok(())
    }

    /// An allocation outside CubeCL's pools. Call it within [`exclusive`](Self::exclusive), since the mode of
    /// allocation belongs to the stream.
    pub(super) fn dedicated(&self, bytes: usize) -> Handle {
        let client = self.client();
        // CubeCL sets the mode of the calling thread's stream, not that of the client's.
        let stream = self.stream.witness.stream;
        stream.executes(|| client.memory_dedicated_allocation((), |()| client.empty(bytes)))
    }

    /// Checks that `handle` belongs to this device and stream.
    pub(crate) fn owns(&self, name: impl Display, handle: &Handle) -> Checked {
        let name = || name.to_string();
        if handle.service != self.stream.witness.service {
            return Err(ErrorKind::ForeignDevice { name: name() });
        }
        if handle.stream != self.stream.witness.stream {
            return Err(ErrorKind::ForeignStream { name: name() });
        }
        Ok(())
    }

    /// Checks that the buffers of `other` belong to this device and stream.
    pub(crate) fn owns_buffers_of(&self, name: impl Display, other: &Self) -> Checked {
        self.owns(name, &other.stream.witness)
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
        faults::check()?;
        client.exclusive(move || {
            caught(|| {
                revive_stream(client, &self.stream.witness);
                self.recover();
                task(client)
            })
        })?
    }
}

/// Turns a panic in `task` into an error. CubeCL reports some failures, a driver's among them, by panicking.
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
