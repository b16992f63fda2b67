//! Which of the kernels for NVIDIA's cards a client can run.

use cubecl::client::Client;

use crate::plan::limits::Nvidia;

#[cfg(feature = "nvidia")]
pub(in crate::runtime) fn generation(client: &Client) -> Option<Nvidia> {
    use cubestep_kernels::matrix::nvidia::hopper::SHARED_BYTES;

    // Only CubeCL's LLVM compiler takes our PTX.
    let properties = super::compiles_with_llvm(client).then(|| client.properties())?;
    let capability: u32 = properties.identity.fingerprint.rsplit_once("ptx_sm")?.1.parse().ok()?;
    let has_room = properties.hardware.max_shared_memory_size >= SHARED_BYTES;
    match capability {
        // Later cards have other matrix instructions.
        90 if has_room && !has_old_driver() => Some(Nvidia::Hopper),
        80.. => Some(Nvidia::Ampere),
        _ => None,
    }
}

/// Before CUDA 12.8, the driver's assembler may give a map for the copy engine the wrong distances.
#[cfg(feature = "nvidia")]
fn has_old_driver() -> bool {
    let ask = || {
        let mut version = 0;
        // SAFETY: the call writes one number.
        let outcome = unsafe { cudarc::driver::sys::cuDriverGetVersion(&mut version) };
        outcome.result().is_err() || version < 12_080
    };
    // cudarc panics where there is no driver. A client that has none only compiles its kernels.
    std::panic::catch_unwind(ask).unwrap_or(false)
}

#[cfg(not(feature = "nvidia"))]
pub(in crate::runtime) fn generation(_client: &Client) -> Option<Nvidia> {
    None
}
