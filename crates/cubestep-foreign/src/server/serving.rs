//! CubeCL's calls, as work for an [`Engine`]. As in CubeCL's own servers, a failure stays with the buffers that the work
//! should have written.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use cubecl::CubeKernel;
use cubecl::bytes::Bytes;
use cubecl::client::Client;
use cubecl::future::DynFut;
use cubecl::ir::{DeviceProperties, TargetProperties};
use cubecl::profile::ProfileDuration;
use cubecl_common::device::{DeviceId, DeviceService, ServerUtilitiesHandle, ServiceId};
use cubecl_environment::backtrace::BackTrace;
use cubecl_environment::stream::StreamId;
use cubecl_runtime::id::{GraphId, KernelId};
use cubecl_server::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_server::dry_run::LaunchMode;
use cubecl_server::kernel::BufferIOAttr;
use cubecl_server::logging::ServerLogger;
use cubecl_server::memory_management::{
    ManagedMemoryHandle, MemoryAllocationMode, MemoryPoolKind, MemoryPoolReport, MemoryPoolsReport,
    MemoryUsage, StreamMemoryReport,
};
use cubecl_server::server::*;
use cubecl_server::storage::{BytesResource, BytesStorage, ManagedResource};
use cubecl_server::validation::{validate_cube_dim, validate_units};
use rustc_hash::FxHashMap;

use super::engine::{Engine, Graphs, Later, Outcome, Owner};
use super::recorder::Recorder;
use super::regions::{HandleMemory, SharedRegions};

type Compiled<E> = (<E as Engine>::Kernel, Vec<BufferIOAttr>);

/// Starts a server on `engine`, and returns its client and its memory. Like each of CubeCL's servers,
/// it lasts as long as the process.
///
/// `device_type` must be one that no runtime has, so that each server gets a thread of its own.
pub(crate) fn serve<E: Engine>(
    engine: E,
    device_type: u16,
    runtime_name: &'static str,
    properties: DeviceProperties,
) -> (Client, &'static SharedRegions) {
    static NEXT_NUMBER: AtomicU16 = AtomicU16::new(0);
    let id = DeviceId::new(device_type, NEXT_NUMBER.fetch_add(1, Ordering::Relaxed));
    let (utilities, captures) = ServerUtilities::init(
        ServiceId::of::<Serving<E>>(id),
        runtime_name,
        properties.clone(),
        TargetProperties::default(),
        Arc::new(ServerLogger::default()),
        ContiguousMemoryLayoutPolicy::new(256),
    );
    let regions: &'static SharedRegions = Box::leak(Box::default());
    let server = Serving {
        engine,
        regions,
        kernels: FxHashMap::default(),
        recorder: Recorder::new(captures.stream()),
        is_pooled: true,
        properties,
        utilities: Arc::new(utilities),
    };
    (Client::init(id, server), regions)
}

struct Serving<E: Engine> {
    engine: E,
    regions: &'static SharedRegions,
    kernels: FxHashMap<KernelId, Compiled<E>>,
    recorder: Recorder,
    /// Whether CubeCL would take the next allocation from its pool. If not, the allocation is meant to last.
    is_pooled: bool,
    properties: DeviceProperties,
    utilities: Arc<ServerUtilities>,
}

fn failure(reason: impl ToString) -> ServerError {
    ServerError::Generic { reason: reason.to_string(), backtrace: BackTrace::default() }
}

fn future<T: 'static>(later: Outcome<Later<T>>) -> DynFut<Result<T, ServerError>> {
    Box::pin(async move { later.and_then(|wait| wait()).map_err(failure) })
}

/// The bytes that `copy` moves.
fn dense_len(
    CopyDescriptor { handle, shape, strides, elem_size }: &CopyDescriptor,
) -> Outcome<usize> {
    let mut axes = shape.iter().zip(strides.iter()).rev();
    let len = axes.try_fold(1, |len, (&extent, &stride)| {
        (extent == 1 || stride == len).then(|| len.checked_mul(extent))?
    });
    let bytes = len.and_then(|len: usize| len.checked_mul(*elem_size));
    Ok(bytes
        .filter(|&bytes| bytes as u64 <= handle.size_in_used())
        .ok_or("a copy has gaps, or leaves its buffer")?)
}

impl<E: Engine> Serving<E> {
    fn check_all<'a>(&self, mut buffers: impl Iterator<Item = &'a BufferBinding>) -> Outcome {
        let regions = self.regions.lock();
        buffers.try_for_each(|buffer| regions.check(buffer))
    }

    /// The engine's graphs, if its work now goes into one.
    fn capture(&self) -> Option<&dyn Graphs> {
        self.engine.graphs().filter(|graphs| graphs.is_capturing())
    }

    /// A graph has only the addresses of `buffers`, so it must keep their memory.
    fn keep_for_graph<'a>(&self, buffers: impl Iterator<Item = &'a BufferBinding>) -> Outcome {
        self.capture().map_or(Ok(()), |graphs| graphs.keep(buffers.cloned().collect()))
    }

    fn check_not_capturing(&self, deed: &str) -> Outcome {
        let refusal =
            |_| Err(format!("the stream is capturing a graph, which cannot hold {deed}").into());
        self.capture().map_or(Ok(()), refusal)
    }

    fn allocate(&self, bytes: usize) -> Outcome<(u64, Owner)> {
        if !self.is_pooled {
            // Each replay would set such memory to its first values again.
            self.check_not_capturing("the making of an optimizer's state")?;
        }
        self.engine.allocate(bytes.max(1))
    }

    fn start_read(&self, buffer: &BufferBinding, len: usize) -> Outcome<Later<Vec<u8>>> {
        self.check_not_capturing("a read")?;
        self.check_all([buffer].into_iter())?;
        let (range, address) = self.regions.lock().existing(buffer, len)?;
        // SAFETY: these bytes exist.
        let wait = unsafe { self.engine.read(address, range.len()) }?;
        Ok(Box::new(move || {
            let mut bytes = wait()?;
            bytes.splice(..0, vec![0; range.start]);
            bytes.resize(len, 0);
            Ok(bytes)
        }))
    }

    fn start_write(&self, copy: &CopyDescriptor, bytes: &[u8]) -> Outcome {
        let (range, address) =
            self.regions.lock().existing(&copy.handle, dense_len(copy)?.min(bytes.len()))?;
        self.keep_for_graph([&copy.handle].into_iter())?;
        // SAFETY: there is room for these bytes.
        unsafe { self.engine.write(address, &bytes[range]) }
    }

    fn compile(&mut self, id: &KernelId, kernel: &dyn CubeKernel) -> Outcome {
        if let Entry::Vacant(place) = self.kernels.entry(id.clone()) {
            validate_cube_dim(&self.properties, id).and(validate_units(&self.properties, id))?;
            let compile = || self.engine.compile(kernel);
            // CubeCL would only log a panic, and the launch would seem to have run.
            let compiled = std::panic::catch_unwind(std::panic::AssertUnwindSafe(compile));
            place.insert(compiled.map_err(|_| "the compiler panicked")??);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The kernel must stay within its arguments.
    unsafe fn start_launch(
        &self,
        id: &KernelId,
        (kernel, io): &Compiled<E>,
        cubes: CubeCount,
        arguments: &KernelArguments,
    ) -> Outcome {
        let cubes = match cubes {
            CubeCount::Static(x, y, z) => [x, y, z],
            CubeCount::Dynamic(counts) => {
                bytemuck::pod_read_unaligned(&self.start_read(&counts, 12)?()?)
            }
        };
        self.check_all(arguments.buffers_read(Some(io)))?;
        let regions = self.regions.lock();
        let addresses =
            arguments.buffers().map(|buffer| regions.address(buffer)).collect::<Outcome<_>>()?;
        drop(regions);
        if cubes.contains(&0) {
            return Ok(());
        }
        self.keep_for_graph(arguments.buffers())?;
        // SAFETY: the caller makes the same promise, and `arguments` hold the memory until the launch is queued.
        unsafe { self.engine.launch(kernel, cubes, id.cube_dim, addresses, &arguments.info) }
    }
}

impl<E: Engine> Server for Serving<E> {
    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.utilities.clone()
    }

    fn initialize_memory(
        &mut self,
        memory: ManagedMemoryHandle,
        size: u64,
        _: StreamId,
    ) -> Result<(), ServerError> {
        let mut regions = self.regions.lock();
        regions.make_room(size);
        let allocated = self.allocate(size as usize).map_err(|error| error.to_string());
        let outcome = allocated.as_ref().map(drop).map_err(failure);
        let is_pooled = self.is_pooled;
        let region = |(address, owner)| HandleMemory {
            address,
            bytes: 0..size,
            owner: Some(owner),
            is_pooled,
        };
        regions.insert(memory, allocated.map(region));
        outcome
    }

    fn check(&mut self, handles: Vec<BufferBinding>, _: StreamId) -> Result<(), ServerError> {
        self.check_all(handles.iter()).map_err(failure)
    }

    fn read(
        &mut self,
        copies: Vec<CopyDescriptor>,
        _: StreamId,
    ) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        let reads = copies.iter().map(|copy| self.start_read(&copy.handle, dense_len(copy)?));
        let reads = reads.collect::<Outcome<Vec<_>>>();
        self.recorder.note(&reads);
        future(reads.map(|reads| -> Later<_> {
            Box::new(|| reads.into_iter().map(|wait| wait().map(Bytes::from_bytes_vec)).collect())
        }))
    }

    fn write(&mut self, copies: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {
        for (copy, bytes) in &copies {
            let outcome = self.start_write(copy, bytes);
            self.recorder.note(&outcome);
            self.regions.lock().note([&copy.handle].into_iter(), outcome);
        }
    }

    fn sync(
        &mut self,
        handles: Vec<BufferBinding>,
        _: StreamId,
    ) -> DynFut<Result<(), ServerError>> {
        self.regions.lock().sweep();
        let checked = self.check_not_capturing("a wait").and(self.check_all(handles.iter()));
        self.recorder.note(&checked);
        future(checked.and_then(|()| self.engine.sync()))
    }

    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        cubes: CubeCount,
        arguments: KernelArguments,
        _: StreamId,
        mode: LaunchMode,
    ) {
        let id = kernel.id();
        let outcome = self.compile(&id, &*kernel);
        if mode.is_skipped() {
            return;
        }
        let compiled = self.kernels.get(&id);
        // SAFETY: the caller makes the same promise.
        let outcome = compiled.map_or(outcome, |compiled| unsafe {
            self.start_launch(&id, compiled, cubes, &arguments)
        });
        self.recorder.note(&outcome);
        self.regions.lock().note(arguments.buffers_written(compiled.map(|(_, io)| &**io)), outcome);
    }

    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn graph_prepare(&mut self, stream: StreamId) -> Result<(), ServerError> {
        let graphs = self.engine.graphs();
        graphs.map_or(Ok(()), |graphs| self.recorder.prepare(graphs, stream)).map_err(failure)
    }

    fn begin_capture(&mut self, _: StreamId) -> Result<(), ServerError> {
        let graphs = self.engine.graphs().ok_or_else(ServerError::graph_capture_unsupported)?;
        self.recorder.begin(graphs).map_err(failure)
    }

    fn end_capture(&mut self, _: StreamId) -> Result<GraphId, ServerError> {
        let graphs = self.engine.graphs().ok_or_else(ServerError::graph_capture_unsupported)?;
        self.recorder.end(graphs).map_err(failure)
    }

    fn replay(&mut self, graph: GraphId, _: StreamId) -> Result<(), ServerError> {
        self.check_not_capturing("a replay")
            .and_then(|()| self.recorder.replay(graph))
            .map_err(failure)
    }

    fn graph_destroy(&mut self, graph: GraphId, _: StreamId) {
        self.recorder.destroy(graph);
    }

    fn memory_report(&mut self, stream: StreamId) -> Option<StreamMemoryReport> {
        let mut regions = self.regions.lock();
        regions.sweep();
        let holding = |bytes| MemoryPoolReport {
            kind: MemoryPoolKind::Direct,
            usage: MemoryUsage { bytes_in_use: bytes, bytes_reserved: bytes, ..Default::default() },
            pages: 0,
            pages_peak: 0,
            pages_unmapped: 0,
            largest_alloc: 0,
        };
        let [pooled, dedicated] =
            [true, false].map(|is_pooled| holding(regions.bytes_in_use(is_pooled)));
        let pools = MemoryPoolsReport { dynamic: vec![pooled], persistent: holding(0), dedicated };
        Some(StreamMemoryReport { stream, pools, auxiliary: Vec::new() })
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Result<(), ServerError> {
        self.regions.lock().sweep();
        self.engine.free_unused().map_err(failure)
    }

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        Err(failure("this device has no profiler"))
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        _: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        Err(ProfileError::from(&failure("this device has no profiler")))
    }

    fn allocation_mode(&mut self, mode: MemoryAllocationMode, _: StreamId) {
        self.is_pooled = matches!(mode, MemoryAllocationMode::Auto);
    }
}

impl<E: Engine> ServerCommunication for Serving<E> {}

impl<E: Engine> ServerStorage for Serving<E> {
    type Storage = BytesStorage;

    fn get_resource(
        &mut self,
        _: BufferBinding,
        _: StreamId,
    ) -> Result<ManagedResource<BytesResource>, ServerError> {
        Err(failure("ask the device for a buffer's pointer"))
    }
}

impl<E: Engine> DeviceService for Serving<E> {
    fn init(_: DeviceId) -> Self {
        unreachable!("`serve` registers each server")
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl<E: Engine> std::fmt::Debug for Serving<E> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(std::any::type_name::<E>())
    }
}
