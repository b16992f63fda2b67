//! An engine with no memory, which runs nothing and reads zeros.

use std::sync::atomic::{AtomicU64, Ordering};

use cubecl::CubeKernel;
use cubecl::ir::settings::Dim3;
use cubecl_server::kernel::BufferIOAttr;
use cubecl_server::server::MetadataBindingInfo;

use super::server::{Engine, Later, Outcome, Owner};

type OnCompile = Box<dyn Fn(&dyn CubeKernel) -> Outcome + Send>;

pub struct Idle {
    /// The size above which an allocation fails.
    pub capacity: u64,
    pub is_readable: bool,
    /// Stands in for the compiler.
    pub on_compile: OnCompile,
    /// Is told the identity of the kernel of each launch.
    pub on_launch: Box<dyn Fn(String) + Send>,
}

impl Default for Idle {
    fn default() -> Self {
        Self {
            capacity: u64::MAX,
            is_readable: true,
            on_compile: Box::new(|_| Ok(())),
            on_launch: Box::new(drop),
        }
    }
}

impl Engine for Idle {
    /// The kernel's identity.
    type Kernel = String;

    fn allocate(&self, bytes: usize) -> Outcome<(u64, Owner)> {
        if bytes as u64 > self.capacity {
            return Err("no memory is left".into());
        }
        // No two allocations overlap.
        static NEXT_ADDRESS: AtomicU64 = AtomicU64::new(0);
        let room = (bytes as u64).next_multiple_of(256);
        Ok((NEXT_ADDRESS.fetch_add(room, Ordering::Relaxed), Box::new(())))
    }

    fn compile(&self, kernel: &dyn CubeKernel) -> Outcome<(String, Vec<BufferIOAttr>)> {
        (self.on_compile)(kernel)?;
        Ok((format!("{} {:?}", kernel.name(), kernel.id()), Vec::new()))
    }

    unsafe fn launch(
        &self,
        identity: &String,
        _: [u32; 3],
        _: Dim3,
        _: Vec<u64>,
        _: &MetadataBindingInfo,
    ) -> Outcome {
        (self.on_launch)(identity.clone());
        Ok(())
    }

    unsafe fn write(&self, _: u64, _: &[u8]) -> Outcome {
        Ok(())
    }

    unsafe fn read(&self, _: u64, len: usize) -> Outcome<Later<Vec<u8>>> {
        if !self.is_readable {
            return Err("this device must not be read".into());
        }
        Ok(Box::new(move || Ok(vec![0; len])))
    }

    fn sync(&self) -> Outcome<Later<()>> {
        Ok(Box::new(|| Ok(())))
    }
}
