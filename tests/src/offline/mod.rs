//! Compiles every kernel for hardware that is not present, and runs Metal's source on the CPU.
//!
//! The suite's own cases are run on a device that compiles where it would launch, so whatever variant
//! a case reaches through the public API is checked for each target.

#[cfg(feature = "compile")]
mod driver;
mod idle;
#[cfg(feature = "metal-on-cpu")]
mod metal;
mod profile;
#[path = "../../../crates/cubestep-foreign/src/server/mod.rs"]
#[allow(
    dead_code,
    unused_imports,
    reason = "no mock device wraps a caller's memory, or has graphs"
)]
mod server;
#[cfg(feature = "compile")]
mod targets;

use anyhow::Result;
use cubestep::Device;
use cubestep::adapter::DeviceExt;
use libtest_mimic::Trial;

use idle::Idle;
use profile::Profile;
use server::Engine;

/// A device on the server of `cubestep-foreign`, which says of itself what `profile` has.
fn open(profile: Profile, engine: impl Engine) -> cubestep::Result<Device> {
    const DEVICE_TYPE: u16 = 0x7000;
    let (client, memory) =
        server::serve(engine, DEVICE_TYPE, profile.runtime, profile.properties());
    // The runtimes that have the LLVM compiler also tell an allocation's address.
    match profile.runtime {
        "cuda" | "hip" => Device::from_foreign_client(client, memory),
        _ => Device::from_client(client),
    }
}

/// The message of a kernel that a case means not to compile.
pub(crate) const ON_PURPOSE: &str = "broken on purpose";

/// A device that does nothing, that lacks f16, and whose allocations fail above `capacity` bytes.
pub fn idle_device(capacity: u64) -> Result<Device> {
    Ok(open(
        Profile { has_f16: false, ..Profile::default() },
        Idle { capacity, ..Idle::default() },
    )?)
}

/// A device that does nothing, and from which every read fails.
pub(crate) fn unreadable_device() -> Result<Device> {
    Ok(open(Profile::default(), Idle { is_readable: false, ..Idle::default() })?)
}

/// A device that does nothing, and tells `watch` the identity of each kernel that is launched on it.
pub(crate) fn watched_device(watch: impl Fn(String) + Send + 'static) -> Result<Device> {
    Ok(open(Profile::default(), Idle { on_launch: Box::new(watch), ..Idle::default() })?)
}

/// The same, for a card of AMD's of which CubeCL says that it has matrix instructions.
pub(crate) fn watched_amd_device(
    card: &'static str,
    watch: impl Fn(String) + Send + 'static,
) -> Result<Device> {
    let profile = Profile {
        runtime: "hip",
        amd_card: Some(card),
        has_matrix_cores: true,
        ..Profile::default()
    };
    Ok(open(profile, Idle { on_launch: Box::new(watch), ..Idle::default() })?)
}

/// What becomes of a client that compiles to SPIR-V for a driver with no card.
pub(crate) fn software_spirv_device() -> cubestep::Result<Device> {
    let profile = Profile { runtime: "wgpu<spirv>", has_card: false, ..Profile::default() };
    open(profile, Idle::default())
}

/// The name of the test backend that runs Metal's source on the CPU, and of its device.
pub const METAL_ON_CPU: &str = "metal-on-cpu";

#[cfg(feature = "metal-on-cpu")]
pub(crate) fn metal_on_cpu() -> Result<Device> {
    let profile = Profile { name: METAL_ON_CPU, plane: None, has_f16: false, ..Profile::metal() };
    Ok(open(profile, metal::Emulator::new()?)?)
}

#[cfg(not(feature = "metal-on-cpu"))]
pub(crate) fn metal_on_cpu() -> Result<Device> {
    anyhow::bail!("turn on the feature `metal-on-cpu` of cubestep-tests")
}

#[cfg(feature = "compile")]
pub(crate) fn trials() -> Vec<Trial> {
    let trial = |target: targets::Target| {
        crate::harness::trial(format!("compile::{}", target.name), || driver::compile_all(target))
    };
    targets::all().into_iter().map(trial).collect()
}

#[cfg(not(feature = "compile"))]
pub(crate) fn trials() -> Vec<Trial> {
    let fail = || anyhow::bail!("turn on the feature `compile` of cubestep-tests");
    vec![crate::harness::trial("compile".into(), fail)]
}
