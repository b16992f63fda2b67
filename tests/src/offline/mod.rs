//! Compiles every kernel for hardware that is not present, and runs Metal's source on the CPU.
//!
//! The suite's own cases are run on a device that compiles where it would launch, so whatever variant
//! a case reaches through the public API is checked for each target.

#[cfg(feature = "offline")]
mod driver;
mod idle;
#[cfg(feature = "offline")]
mod metal;
mod profile;
mod server;
#[cfg(feature = "offline")]
mod targets;

use anyhow::Result;
use cubestep::Device;
use libtest_mimic::Trial;

use idle::Idle;
use profile::Profile;
use server::open;

/// The message of a kernel that a case means not to compile.
pub(crate) const ON_PURPOSE: &str = "broken on purpose";

/// A device that does nothing, that lacks f16, and whose allocations fail above `capacity` bytes.
pub(crate) fn idle_device(capacity: u64) -> Result<Device> {
    Ok(open(Profile { has_f16: false, ..Profile::default() }, Idle::with_capacity(capacity))?)
}

/// A device that does nothing, and from which every read fails.
pub(crate) fn unreadable_device() -> Result<Device> {
    Ok(open(Profile::default(), Idle::unreadable())?)
}

/// A device that does nothing, and tells `watch` the identity of each kernel that is launched on it.
pub(crate) fn watched_device(watch: impl Fn(String) + Send + 'static) -> Result<Device> {
    let on_launch = move |kernel: &dyn cubecl::CubeKernel| {
        watch(format!("{} {:?}", kernel.name(), kernel.id()));
        true
    };
    Ok(open(Profile::default(), Idle::watched(on_launch))?)
}

/// What becomes of a client that compiles to SPIR-V for a driver with no card.
pub(crate) fn software_spirv_device() -> cubestep::Result<Device> {
    let profile = Profile { runtime: "wgpu<spirv>", has_card: false, ..Profile::default() };
    open(profile, Idle::watched(|_| true))
}

/// The name of the test backend that runs Metal's source on the CPU, and of its device.
pub const METAL_ON_CPU: &str = "metal-on-cpu";

#[cfg(not(feature = "offline"))]
const NO_COMPILERS: &str = "the compilers are not in this build; turn on `offline`";

#[cfg(feature = "offline")]
pub(crate) fn metal_on_cpu() -> Result<Device> {
    let profile = Profile { name: METAL_ON_CPU, plane: None, has_f16: false, ..Profile::metal() };
    Ok(open(profile, metal::Emulator::new()?)?)
}

#[cfg(not(feature = "offline"))]
pub(crate) fn metal_on_cpu() -> Result<Device> {
    anyhow::bail!(NO_COMPILERS)
}

#[cfg(feature = "offline")]
pub(crate) fn trials() -> Vec<Trial> {
    let trial = |target: targets::Target| {
        crate::suite::trial(format!("compile::{}", target.name), || driver::compile_all(target))
    };
    targets::all().into_iter().map(trial).collect()
}

#[cfg(not(feature = "offline"))]
pub(crate) fn trials() -> Vec<Trial> {
    let fail = || anyhow::bail!(NO_COMPILERS);
    vec![crate::suite::trial("compile".into(), fail)]
}
