//! Compiles a kernel's Metal source into a shared library for the host.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use cubecl::CubeKernel;
use cubecl_server::kernel::BufferIOAttr;
use libloading::Library;

use super::source::Source;

const FLAGS: [&str; 12] = [
    "-std=c++17",
    "-O2",
    "-march=native",
    "-ffast-math",
    // x86 would put some of the reordered arithmetic back.
    "-mllvm",
    "-x86-machine-combiner=false",
    // x86 would divide by an estimate and a step of Newton's method, which makes NaN of `inf / 1`.
    "-mrecip=none",
    "-fno-strict-aliasing",
    "-w",
    "-shared",
    "-fPIC",
    // One of these files would turn flush-to-zero on for the thread that loads the library.
    "-nostartfiles",
];

pub struct Kernel {
    launch: unsafe extern "C" fn(buffers: *const *mut u8, cubes: *const u32),
    _library: Library,
}

pub fn check_clang() -> Result<()> {
    Command::new("clang++").arg("--version").output().map(drop).context("clang++ did not start")
}

impl Kernel {
    pub fn compile(kernel: &dyn CubeKernel) -> Result<(Self, Vec<BufferIOAttr>)> {
        let source = Source::of(cubecl::define_kernel(kernel)?)?;
        let folder = tempfile::tempdir()?;
        std::fs::write(folder.path().join("metal_stdlib"), include_str!("metal_stdlib"))?;
        let [text, library] = ["kernel.cpp", "kernel.so"].map(|name| folder.path().join(name));
        std::fs::write(&text, source.for_host())?;
        let mut clang = Command::new("clang++");
        let output = clang
            .args(FLAGS)
            .arg("-I")
            .arg(folder.path())
            .arg(&text)
            .arg("-o")
            .arg(&library)
            .output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        // SAFETY: the library runs nothing when it is loaded, and its `launch` has this type.
        unsafe {
            let library = Library::new(library)?;
            Ok((Self { launch: *library.get(b"launch")?, _library: library }, source.io))
        }
    }

    /// # Safety
    ///
    /// `buffers` must be all of the kernel's buffers, and the kernel must stay within them.
    pub unsafe fn run(&self, buffers: &[*mut u8], cubes: [u32; 3]) {
        // SAFETY: the caller's promise.
        unsafe { (self.launch)(buffers.as_ptr(), cubes.as_ptr()) }
    }
}
