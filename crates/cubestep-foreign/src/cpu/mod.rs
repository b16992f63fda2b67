//! The caller's memory on the host.

mod engine;

use std::sync::Mutex;

use cubestep::adapter::locked;
use cubestep::{Buffer, Device, Element};

use crate::device::{Allocator, Foreign};
use crate::error::Result;
use engine::Threads;

/// The host's cores, on memory of your own.
///
/// Each of cubestep's calls has done all its work when it returns. No thread spins between calls.
///
/// ```
/// use cubestep::{Buffer, Optimizer, Options, Parameter, Sgd};
/// use cubestep_foreign::CpuDevice;
///
/// let cpu = CpuDevice::new()?;
/// let mut optimizer = Optimizer::new(cpu.device(), Sgd::new().lr(0.5), Options::new())?;
/// optimizer.add([Parameter::lent("w", 2)])?;
///
/// let (mut weights, grad) = (vec![1.0f32, 2.0], vec![2.0f32, 2.0]);
/// // SAFETY: both vectors outlive the step, nothing else uses them meanwhile, and a step never writes a gradient.
/// let pair = unsafe { (cpu.wrap_raw(weights.as_mut_ptr(), 2)?, cpu.wrap_raw(grad.as_ptr().cast_mut(), 2)?) };
/// optimizer.step_lent([Some((&pair.0, &pair.1))])?;
/// assert_eq!(weights, [0.0, 1.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct CpuDevice(Foreign);

static OPENED: Mutex<Option<CpuDevice>> = Mutex::new(None);

impl CpuDevice {
    /// The process's one such device.
    pub fn new() -> Result<Self> {
        let mut opened = locked(&OPENED);
        if let Some(device) = &*opened {
            return Ok(device.clone());
        }
        Ok(opened.insert(Self::open(None)?).clone())
    }

    /// Another device, which takes all its memory from `allocator`. It keeps a thread and its compiled kernels until the
    /// process ends, and [`of`](Self::of) does not know it.
    pub fn with_allocator(allocator: impl Allocator) -> Result<Self> {
        Self::open(Some(Box::new(allocator)))
    }

    fn open(allocator: Option<Box<dyn Allocator>>) -> Result<Self> {
        Ok(Self(Foreign::open(Threads { allocator }, engine::properties())?))
    }

    /// The `CpuDevice` that `device` came from, if it came from one.
    pub fn of(device: &Device) -> Option<Self> {
        locked(&OPENED).clone().filter(|opened| opened.0.is(device))
    }

    /// The device for cubestep's calls.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// A buffer of the `len` elements at `pointer`, with no copy.
    ///
    /// The pointer needs only the alignment of its type. Buffers may be views of one allocation: as with any buffers,
    /// a call refuses to write memory that another of its arguments covers.
    ///
    /// # Safety
    ///
    /// - During each call that uses the buffer or a view of it, the elements must be valid to read, and nothing else may
    ///   write them. If the call writes the buffer, they must be valid to write, and nothing else may read them.
    ///   An optimizer that has adopted the buffer uses it in most of its calls.
    /// - Kernels move whole 32-bit words. So a 16-bit neighbour that shares a word with the first or the last element
    ///   must be as valid as the elements are. Its bits never change.
    /// - A kernel that you launch through the device's client is queued, and uses the buffer until the device's next
    ///   `sync`.
    pub unsafe fn wrap_raw<T: Element>(&self, pointer: *mut T, len: usize) -> Result<Buffer> {
        let span = self.0.span(pointer.expose_provenance() as u64, T::DTYPE, len)?;
        // SAFETY: the caller makes the same promise.
        unsafe { self.0.wrap(span, T::DTYPE, None) }
    }

    /// The pointer to the first element of any buffer of this device. It is valid while a view of the buffer lives.
    pub fn pointer(&self, buffer: &Buffer) -> Result<*mut u8> {
        Ok(std::ptr::with_exposed_provenance_mut(self.0.address(buffer)? as usize))
    }
}

impl std::fmt::Debug for CpuDevice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.device().fmt(f)
    }
}
