//! Runs CubeCL's compiled kernels on threads that last for one launch.

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};

use cubecl::Compiler;
use cubecl::CubeKernel;
use cubecl::ir::settings::Dim3;
use cubecl::ir::{DeviceProperties, HardwareProperties, MemoryDeviceProperties};
use cubecl_llvm::{PlironCompiler, PlironData, PlironEngine, PlironOptions};
use cubecl_server::kernel::BufferIOAttr;
use cubecl_server::server::MetadataBindingInfo;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::device::{self, Allocator, ForeignEngine};
use crate::server::{Engine, Later, Outcome, Owner};

pub(super) fn properties() -> DeviceProperties {
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
    let system = System::new_with_specifics(
        RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()),
    );
    let bytes = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    let hardware = HardwareProperties {
        load_width: vector_bits(),
        vector_register_count: None,
        plane_size_min: 1,
        plane_size_max: 1,
        max_bindings: u32::MAX,
        max_shared_memory_size: 32 << 10,
        max_cube_count: (u32::MAX, u32::MAX, u32::MAX),
        max_units_per_cube: cores,
        max_cube_dim: (cores, cores, cores),
        num_streaming_multiprocessors: None,
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: Some(cores),
        last_level_cache_size: None,
        max_vector_size: 16,
        cube_mma_reserved_shared_memory: 0,
    };
    // With so low an alignment, cubestep's kernels load runs of words, of which LLVM makes unaligned vectors.
    let memory = MemoryDeviceProperties::new(bytes, Threads::ALIGNMENT).with_max_memory(bytes);
    device::properties(format!("{cores} cores"), memory, hardware)
}

/// 512 with AVX-512, which is all that cubestep asks of the registers.
fn vector_bits() -> u32 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512f") {
        return 512;
    }
    128
}

/// Memory from Rust's allocator.
struct Block(NonNull<u8>, Layout);

// SAFETY: a block is the only owner of its memory.
unsafe impl Send for Block {}

impl Block {
    fn new(bytes: usize, alignment: usize) -> Outcome<Self> {
        let layout = Layout::from_size_align(bytes.max(1), alignment)?;
        // SAFETY: the size is not 0.
        let pointer = NonNull::new(unsafe { alloc::alloc_zeroed(layout) });
        Ok(Self(pointer.ok_or("the host has no memory left")?, layout))
    }

    fn address(&self) -> u64 {
        self.0.as_ptr().expose_provenance() as u64
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { alloc::dealloc(self.0.as_ptr(), self.1) }
    }
}

fn pointer<T>(address: u64) -> *mut T {
    ptr::with_exposed_provenance_mut(address as usize)
}

pub(super) struct Threads {
    pub allocator: Option<Box<dyn Allocator>>,
}

impl ForeignEngine for Threads {
    const NAME: &'static str = "foreign-cpu";
    const ALIGNMENT: u64 = 4;
}

impl Engine for Threads {
    type Kernel = PlironEngine;

    fn allocate(&self, bytes: usize) -> Outcome<(u64, Owner)> {
        if let Some(allocator) = &self.allocator {
            return Ok(allocator.allocate(bytes)?);
        }
        let block = Block::new(bytes, 64)?;
        Ok((block.address(), Box::new(block)))
    }

    fn compile(&self, kernel: &dyn CubeKernel) -> Outcome<(PlironEngine, Vec<BufferIOAttr>)> {
        let kernel = cubecl::define_kernel(kernel)?;
        let options = PlironOptions {
            cpu_buffer_alignment: Some(Self::ALIGNMENT as u32),
            ..PlironOptions::default()
        };
        let kernel = PlironCompiler::default().compile(kernel, &options)?.expect_jit();
        let io = kernel.buffer_io().to_vec();
        Ok((kernel, io))
    }

    unsafe fn launch(
        &self,
        kernel: &PlironEngine,
        cubes: [u32; 3],
        units: Dim3,
        mut addresses: Vec<u64>,
        info: &MetadataBindingInfo,
    ) -> Outcome {
        // The kernel finds its shared memory in the same table as its buffers.
        let shared = &kernel.requirements().shared_memories;
        let blocks = shared.blocks.iter().map(|block| Block::new(block.size, block.align));
        let blocks = blocks.collect::<Outcome<Vec<_>>>()?;
        if !blocks.is_empty() {
            addresses.resize(shared.base, 0);
            addresses.extend(blocks.iter().map(Block::address));
        }
        let data = PlironData::new(
            addresses.into_iter().map(pointer).collect(),
            info.data.clone(),
            cubes,
            Vec::new(),
        );
        let run = |unit: u32| {
            let mut data = data.clone();
            data.set_unit_pos([unit % units.x, unit / units.x % units.y, unit / units.x / units.y]);
            kernel.run_kernel(&mut data);
        };
        std::thread::scope(|scope| {
            for unit in 1..units.num_elems() {
                // Without a thread for it, a unit runs here.
                if std::thread::Builder::new().spawn_scoped(scope, move || run(unit)).is_err() {
                    run(unit);
                }
            }
            run(0);
        });
        Ok(())
    }

    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Outcome {
        // SAFETY: the caller has promised the room.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), pointer(address), bytes.len()) };
        Ok(())
    }

    unsafe fn read(&self, address: u64, len: usize) -> Outcome<Later<Vec<u8>>> {
        // SAFETY: the caller has promised the bytes.
        let bytes = unsafe { std::slice::from_raw_parts(pointer(address), len) }.to_vec();
        Ok(Box::new(|| Ok(bytes)))
    }

    fn sync(&self) -> Outcome<Later<()>> {
        Ok(Box::new(|| Ok(())))
    }
}
