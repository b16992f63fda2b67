//! Compiles every kernel for hardware that is not present.
//!
//! The suite's own cases are run on a device that compiles where it would launch, so whatever variant
//! a case reaches through the public API is checked for each target.

mod server;
#[cfg(feature = "offline")]
mod targets;

use anyhow::Result;
use cubestep::Device;
use libtest_mimic::Trial;

use server::{Profile, open};

/// The message of a kernel that a case means not to compile.
pub(crate) const ON_PURPOSE: &str = "broken on purpose";

/// A device that does nothing, that lacks f16, and whose allocations fail above `capacity` bytes.
pub(crate) fn idle_device(capacity: u64) -> Result<Device> {
    let profile = Profile { capacity, has_f16: false, ..Profile::default() };
    open(profile, Box::new(|_| true))
}

/// A device that does nothing, and tells `watch` the identity of each kernel that is launched on it.
pub(crate) fn watched_device(watch: impl Fn(String) + Send + 'static) -> Result<Device> {
    let on_launch = move |kernel: &dyn cubecl::CubeKernel| {
        watch(format!("{} {:?}", kernel.name(), kernel.id()));
        true
    };
    open(Profile::default(), Box::new(on_launch))
}

/// What becomes of a client that compiles to SPIR-V for a driver with no card.
pub(crate) fn software_spirv_device() -> cubestep::Result<Device> {
    Device::from_client(server::client(
        Profile { runtime: "wgpu<spirv>", has_card: false, ..Profile::default() },
        Box::new(|_| true),
    ))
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
    let fail = || anyhow::bail!("the compilers are not in this build; turn on `offline`");
    vec![crate::suite::trial("compile".into(), fail)]
}

#[cfg(feature = "offline")]
mod driver;
