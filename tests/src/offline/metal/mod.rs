//! Runs the Metal source that CubeCL generates on the CPU, with fast-math and flush-to-zero as Metal has them.
//!
//! That checks the source's logic, and its results when a compiler reorders arithmetic. It does not check Apple's
//! compiler, address spaces, races or speed.

mod compile;
mod source;

use cubecl::CubeKernel;
use cubecl::ir::settings::Dim3;
use cubecl_server::kernel::BufferIOAttr;
use cubecl_server::server::MetadataBindingInfo;

use super::server::{Engine, Later, Outcome, Owner};
use compile::{Kernel, check_clang};
#[cfg(feature = "compile")]
pub use source::Source;

/// The largest allocation. The host would end the process where a device returns an error.
const MAX_BYTES: usize = 1 << 32;

/// It does all work at once.
pub struct Emulator(());

impl Emulator {
    pub fn new() -> anyhow::Result<Self> {
        check_clang().map(Self)
    }
}

impl Engine for Emulator {
    type Kernel = Kernel;

    fn allocate(&self, bytes: usize) -> Outcome<(u64, Owner)> {
        if bytes > MAX_BYTES {
            return Err("no memory is left".into());
        }
        // Aligned for the widest vector, and NaN, so that a read of unwritten memory spoils the result.
        let mut words = vec![u128::MAX; bytes.div_ceil(16)];
        Ok((words.as_mut_ptr() as u64, Box::new(words)))
    }

    fn compile(&self, kernel: &dyn CubeKernel) -> Outcome<(Kernel, Vec<BufferIOAttr>)> {
        Ok(Kernel::compile(kernel).map_err(|error| format!("{error:#}"))?)
    }

    unsafe fn launch(
        &self,
        kernel: &Kernel,
        cubes: [u32; 3],
        _: Dim3,
        addresses: Vec<u64>,
        info: &MetadataBindingInfo,
    ) -> Outcome {
        let buffers = addresses.into_iter().chain([info.data.as_ptr() as u64]);
        let buffers: Vec<_> = buffers.map(|address| address as *mut u8).collect();
        // SAFETY: these are the kernel's buffers and its scalars, in order. It only reads the scalars.
        unsafe { kernel.run(&buffers, cubes) };
        Ok(())
    }

    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Outcome {
        // SAFETY: the caller promises that there is room.
        unsafe { (address as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn read(&self, address: u64, len: usize) -> Outcome<Later<Vec<u8>>> {
        // SAFETY: the caller promises that these bytes exist.
        let bytes = unsafe { std::slice::from_raw_parts(address as *const u8, len) }.to_vec();
        Ok(Box::new(|| Ok(bytes)))
    }

    fn sync(&self) -> Outcome<Later<()>> {
        Ok(Box::new(|| Ok(())))
    }
}
