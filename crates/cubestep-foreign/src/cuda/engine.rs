//! Compiles kernels to PTX with CubeCL's compiler, and launches them through cudarc.

use std::ffi::{CString, c_void};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use cubecl::Compiler;
use cubecl::CubeKernel;
use cubecl::ir::settings::Dim3;
use cubecl_llvm::{LlvmTarget, PlironArtifact, PlironCompiler, PlironOptions};
use cubecl_server::kernel::BufferIOAttr;
use cubecl_server::server::MetadataBindingInfo;
use cudarc::driver::sys::CUfunction;
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::{CudaStream, DevicePtr, result};

use super::download::{Download, SMALL, Spare};
use super::graphs::Streams;
use crate::device::{Allocator, CaptureProbe, ForeignEngine};
use crate::server::{Engine, Graphs, Later, Outcome, Owner};

/// A kernel whose module is never unloaded.
pub(super) struct Kernel {
    function: CUfunction,
    shared_bytes: u32,
}

// SAFETY: the driver's handles are valid on any thread.
unsafe impl Send for Kernel {}

pub(super) struct Stream {
    stream: Arc<CudaStream>,
    streams: Arc<Streams>,
    options: PlironOptions,
    spare: Spare,
    allocator: Option<Box<dyn Allocator>>,
}

impl Stream {
    pub fn new(
        streams: Arc<Streams>,
        options: PlironOptions,
        allocator: Option<Box<dyn Allocator>>,
    ) -> Self {
        Self {
            stream: streams.callers.clone(),
            streams,
            options,
            spare: Spare::default(),
            allocator,
        }
    }
}

impl ForeignEngine for Stream {
    const NAME: &'static str = "foreign-cuda";
    const ALIGNMENT: u64 = 16;

    fn capture_probe(&self) -> CaptureProbe {
        let streams = AssertUnwindSafe(self.streams.clone());
        Box::new(move || streams.capture().map(|capture| capture.id))
    }
}

impl Engine for Stream {
    type Kernel = Kernel;

    fn graphs(&self) -> Option<&dyn Graphs> {
        Some(&*self.streams)
    }

    fn allocate(&self, bytes: usize) -> Outcome<(u64, Owner)> {
        self.free_unused()?;
        if let Some(allocator) = &self.allocator {
            return Ok(allocator.allocate(bytes)?);
        }
        let (address, slice) = if self.streams.is_capturing() {
            self.streams.allocate_now(bytes)?
        } else {
            // SAFETY: any bits are a valid element of a buffer.
            let slice = unsafe { self.stream.alloc(bytes) }?;
            let address = slice.device_ptr(&self.stream).0;
            (address, slice)
        };
        Ok((address, self.streams.unused.owner_of(slice)))
    }

    fn compile(&self, kernel: &dyn CubeKernel) -> Outcome<(Kernel, Vec<BufferIOAttr>)> {
        let kernel = cubecl::define_kernel(kernel)?;
        let compiled =
            PlironCompiler { target: LlvmTarget::Nvptx }.compile(kernel, &self.options)?;
        let PlironArtifact::NvptxCode(module) = compiled else {
            return Err("no PTX came out".into());
        };
        let name = CString::new(module.entrypoint)?;
        let shared_bytes = module.shared_memory_size.try_into()?;
        self.streams.bind()?;
        // SAFETY: the PTX ends with a zero, and each handle comes from the call before it.
        let function = unsafe {
            let function = result::module::get_function(
                result::module::load_data(module.ptx.as_ptr().cast())?,
                name,
            )?;
            result::function::set_function_attribute(
                function,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                shared_bytes,
            )?;
            function
        };
        Ok((Kernel { function, shared_bytes: shared_bytes as u32 }, module.io))
    }

    /// The arguments are the buffers, then the shapes and strides of any tensors, and then all scalars by value.
    unsafe fn launch(
        &self,
        kernel: &Kernel,
        [x, y, z]: [u32; 3],
        units: Dim3,
        mut addresses: Vec<u64>,
        info: &MetadataBindingInfo,
    ) -> Outcome {
        self.free_unused()?;
        let shapes =
            info.data.get(info.dynamic_metadata_offset..).filter(|shapes| !shapes.is_empty());
        let mut uploaded = None;
        if let Some(shapes) = shapes {
            addresses.push(match self.streams.capture() {
                Some(capture) => self.streams.stage(capture, bytemuck::cast_slice(shapes))?,
                None => uploaded.insert(self.stream.clone_htod(shapes)?).device_ptr(&self.stream).0,
            });
        }
        let buffers =
            addresses.iter_mut().map(|address| std::ptr::from_mut(address).cast::<c_void>());
        let mut arguments: Vec<_> = buffers.chain([info.data.as_ptr().cast_mut().cast()]).collect();
        let units = (units.x, units.y, units.z);
        let stream = self.streams.target();
        // SAFETY: the arguments are those that the compiler gave the kernel, and the caller has promised the rest.
        Ok(unsafe {
            result::launch_kernel(
                kernel.function,
                (x, y, z),
                units,
                kernel.shared_bytes,
                stream,
                &mut arguments,
            )
        }?)
    }

    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Outcome {
        self.streams.bind()?;
        if let Some(capture) = self.streams.capture().filter(|_| !bytes.is_empty()) {
            let staged = self.streams.stage(capture, bytes)?;
            // SAFETY: the graph keeps the staged copy, and the caller has promised the room.
            return Ok(unsafe {
                result::memcpy_dtod_async(address, staged, bytes.len(), self.streams.target())
            }?);
        }
        // A copy of this size travels in the stream itself. The driver may wait for the device before a larger copy.
        const INLINE: usize = 1 << 16;
        let size = if bytes.len() <= 16 * INLINE { INLINE } else { bytes.len() };
        for (piece, address) in bytes.chunks(size).zip((address..).step_by(size)) {
            // SAFETY: the driver has taken bytes that are not pinned by the time it returns. The caller has promised the room.
            unsafe { result::memcpy_htod_async(address, piece, self.stream.cu_stream()) }?;
        }
        Ok(())
    }

    unsafe fn read(&self, address: u64, len: usize) -> Outcome<Later<Vec<u8>>> {
        self.streams.bind()?;
        if (1..=SMALL).contains(&len) {
            // SAFETY: the caller makes the same promise.
            let download = unsafe { Download::start(&self.stream, &self.spare, address, len) }?;
            return Ok(Box::new(|| download.wait()));
        }
        let mut bytes = vec![0; len];
        // SAFETY: the copy ends before `bytes` is used.
        unsafe { result::memcpy_dtoh_async(&mut bytes, address, self.stream.cu_stream()) }?;
        self.stream.synchronize()?;
        Ok(Box::new(|| Ok(bytes)))
    }

    fn sync(&self) -> Outcome<Later<()>> {
        self.free_unused()?;
        let end = self.stream.record_event(None)?;
        Ok(Box::new(move || Ok(end.synchronize()?)))
    }

    /// It also binds the thread.
    fn free_unused(&self) -> Outcome {
        self.streams.bind()?;
        self.streams.free_unused();
        Ok(())
    }
}
