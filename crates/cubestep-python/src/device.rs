//! A foreign device whose memory comes from Python.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use cubestep::adapter::locked;
use cubestep::half::{bf16, f16};
use cubestep::{Buffer, DType};
use cubestep_foreign::cudarc::driver::CudaContext;
use cubestep_foreign::{Allocator, CpuDevice, CudaDevice};
use pyo3::prelude::*;
use serde::Deserialize;

use crate::error::{Error, Result};

/// The type of a tensor, by PyTorch's name for it.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum FloatType {
    Float32,
    Float16,
    Bfloat16,
}

impl From<FloatType> for DType {
    fn from(own: FloatType) -> Self {
        match own {
            FloatType::Float32 => Self::F32,
            FloatType::Float16 => Self::F16,
            FloatType::Bfloat16 => Self::Bf16,
        }
    }
}

/// The address of a block, a number of bytes into it, and PyTorch's name for the type of the elements there.
pub(crate) type Place = (u64, usize, &'static str);

/// The addresses of the blocks that the device has given up.
type Freed = Arc<Mutex<Vec<u64>>>;

/// Leaves its address for Python to free, which may not be called here.
struct Block(u64, Freed);

impl Drop for Block {
    fn drop(&mut self) {
        locked(&self.1).push(self.0);
    }
}

struct PythonAllocator {
    allocate: Py<PyAny>,
    freed: Freed,
}

thread_local! {
    /// Whether this is a device's own thread. Python's garbage collector may run there, within an allocation.
    pub(crate) static IS_DEVICE_THREAD: Cell<bool> = const { Cell::new(false) };
}

// SAFETY: PyTorch's allocators align their blocks so, and the Python half allocates and frees on the device's stream.
unsafe impl Allocator for PythonAllocator {
    fn allocate(&self, bytes: usize) -> std::result::Result<(u64, Box<dyn Send>), String> {
        IS_DEVICE_THREAD.set(true);
        let address = Python::attach(|py| {
            let address = self.allocate.call1(py, (bytes,)).and_then(|own| own.extract::<u64>(py));
            address.map_err(|error| error.to_string())
        })?;
        Ok((address, Box::new(Block(address, self.freed.clone()))))
    }
}

#[derive(Clone)]
enum Kind {
    Cpu(CpuDevice),
    Cuda(CudaDevice),
}

/// The host, or one GPU's default stream.
#[pyclass(frozen, from_py_object, module = "cubestep_native")]
#[derive(Clone)]
pub(crate) struct Device {
    kind: Kind,
    freed: Freed,
    process: u32,
}

#[pymethods]
impl Device {
    /// `allocate` takes a number of bytes, and returns their address.
    #[new]
    fn new(py: Python, gpu: Option<usize>, allocate: Py<PyAny>) -> Result<Self> {
        let freed = Freed::default();
        let allocator = PythonAllocator { allocate, freed: freed.clone() };
        let kind = py.detach(|| -> Result<Kind> {
            let Some(gpu) = gpu else {
                return Ok(Kind::Cpu(CpuDevice::with_allocator(allocator)?));
            };
            let stream = CudaContext::new(gpu).map_err(Error::runtime)?.default_stream();
            Ok(Kind::Cuda(CudaDevice::with_allocator(&stream, allocator)?))
        })?;
        Ok(Self { kind, freed, process: std::process::id() })
    }

    /// The addresses of the blocks that no later work uses.
    fn take_freed(&self) -> Vec<u64> {
        std::mem::take(&mut locked(&self.freed))
    }
}

impl Device {
    /// Fails in a forked process, which lacks the device's thread and would wait for it for ever.
    pub fn get(&self) -> Result<&cubestep::Device> {
        if self.process != std::process::id() {
            return Err(Error::runtime(
                "cubestep cannot be used in a process that was forked after its first step; start the process with \"spawn\"",
            ));
        }
        Ok(match &self.kind {
            Kind::Cpu(cpu) => cpu.device(),
            Kind::Cuda(cuda) => cuda.device(),
        })
    }

    /// Gives up the blocks of the buffers that have been dropped.
    pub fn free_unused(&self) -> Result {
        self.get()?.client().memory_cleanup().map_err(Error::runtime)
    }

    /// # Safety
    ///
    /// The device must be able to use the elements in each call that is given the buffer.
    pub unsafe fn wrap(&self, address: u64, dtype: DType, len: usize) -> Result<Buffer> {
        let pointer = std::ptr::with_exposed_provenance_mut::<u8>(address as usize);
        // SAFETY: the caller makes the same promise.
        Ok(unsafe {
            match (&self.kind, dtype) {
                (Kind::Cuda(cuda), _) => cuda.wrap_raw(address, dtype, len),
                (Kind::Cpu(cpu), DType::F16) => cpu.wrap_raw(pointer.cast::<f16>(), len),
                (Kind::Cpu(cpu), DType::Bf16) => cpu.wrap_raw(pointer.cast::<bf16>(), len),
                (Kind::Cpu(cpu), _) => cpu.wrap_raw(pointer.cast::<f32>(), len),
            }
        }?)
    }

    /// Where one of the device's own buffers lies.
    pub fn place_of(&self, buffer: &Buffer) -> Result<Place> {
        let address = match &self.kind {
            Kind::Cpu(cpu) => cpu.pointer(buffer)?.addr() as u64,
            Kind::Cuda(cuda) => cuda.pointer(buffer)?,
        };
        let offset = buffer.handle().1 * buffer.dtype().size();
        let dtype = match buffer.dtype() {
            DType::F16 => "float16",
            DType::Bf16 => "bfloat16",
            DType::U32 => "int32",
            _ => "float32",
        };
        Ok((address - offset as u64, offset, dtype))
    }
}
