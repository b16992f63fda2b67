//! What differs in a browser: no thread may wait, and bindings have a stricter rule.

use std::pin::{Pin, pin};

use cubecl::prelude::{BufferArg, Client, CubeCount, CubeDim};
use cubecl::server::Handle;
use cubestep_kernels::ops::fill::copy_words;

use crate::error::{Checked, ErrorKind};

pub(crate) const IN_BROWSER: bool = cfg!(target_family = "wasm");

/// Runs a future to its end, on the caller's stack.
type Executor = fn(Pin<&mut dyn Future<Output = ()>>);

thread_local!(static EXECUTOR: std::cell::Cell<Option<Executor>> = const { std::cell::Cell::new(None) });

/// Lets blocking calls work in a browser, on a thread where `executor` can run a future to its end.
/// It returns the executor that the thread had.
#[cfg(target_family = "wasm")]
pub fn set_executor(executor: Option<Executor>) -> Option<Executor> {
    EXECUTOR.replace(executor)
}

/// Runs `future` to its end. In a browser it is an error, and the future is not started.
pub(crate) fn block<T>(future: impl Future<Output = T>) -> Checked<T> {
    if !IN_BROWSER {
        return Ok(cubecl::future::block_on(future));
    }
    let mut output = None;
    if let Some(executor) = EXECUTOR.get() {
        executor(pin!(async { output = Some(future.await) }));
    }
    output.ok_or(ErrorKind::WouldBlock)
}

/// Asks the browser for its WebGPU device, unless CubeCL has that already.
#[cfg(feature = "wgpu")]
pub(super) async fn request_device(device: &cubecl::wgpu::WgpuDevice) -> Result<(), String> {
    use std::sync::OnceLock;

    use cubecl::wgpu::{RuntimeOptions, WebGpu, WgpuInitError, try_init_setup_async};
    static IS_OPEN: OnceLock<()> = OnceLock::new();
    if IS_OPEN.get().is_some() {
        return Ok(());
    }
    match try_init_setup_async::<WebGpu>(device, RuntimeOptions::default()).await {
        Ok(setup) => super::faults::scopes::open(setup.device, None),
        Err(WgpuInitError::Registration { .. }) => {}
        Err(error) => return Err(format!("the browser offers no WebGPU device: {error}")),
    }
    IS_OPEN.get_or_init(|| ());
    Ok(())
}

/// A copy of a whole allocation, for a launch that reads and writes it through different bindings.
pub(crate) fn copy_of(client: &Client, handle: &Handle) -> Handle {
    const UNITS: usize = 256;
    let copy = client.empty(handle.size() as usize);
    let words = handle.size() as usize / 4;
    let cubes = CubeCount::Static(words.div_ceil(UNITS).clamp(1, 4096) as u32, 1, 1);
    // SAFETY: both allocations have `words` words.
    unsafe {
        let [to, from] = [&copy, handle].map(|all| BufferArg::from_raw_parts(all.clone(), words));
        copy_words::launch_unchecked(client, cubes, CubeDim::new_1d(UNITS as u32), to, from, words);
    }
    copy
}
