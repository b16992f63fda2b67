//! The backend `rocm-on-cpu`, and the cases that only it has. `tests/rocm-on-cpu` has its interpreter.
//!
//! A fault in a kernel ends the process, and HIP reads its settings once. So each case here starts
//! this program again, with other variables.

use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use cubestep::{Backend, Buffer, Device};

use crate::compare::equal;
use crate::suite::{Case, list};

/// Names a fault that [`open`] then commits.
const PLANTED_FAULT: &str = "CUBESTEP_PLANTED_FAULT";
/// Several waves, on every card.
const UNITS: usize = 256;

pub(crate) const CASES: &[Case] = list![
    a_race_in_shared_memory_is_reported,
    an_access_outside_an_allocation_is_reported,
    an_unknown_instruction_is_named,
    a_card_that_cubecl_lacks_is_named,
    a_library_that_does_not_load_is_named,
];

/// Whether `cargo xtask` has started this process for the interpreter.
pub fn is_set_up() -> bool {
    std::env::var_os("CUBESTEP_CARD").is_some()
}

pub(crate) fn open() -> Result<Device> {
    ensure!(is_set_up(), "rocm-on-cpu runs only under `cargo xtask`, which sets HIP up for it");
    let device = Device::open(Backend::Rocm)?;
    ensure!(device.to_string().contains("on the CPU"), "HIP has opened a real card: {device}");
    if let Ok(fault) = std::env::var(PLANTED_FAULT) {
        match &*fault {
            "race" => drop(reversed(&device, false)?),
            "stray" => launch(&device, write_far_away::launch_unchecked)?.sync()?,
            "unknown" => launch(&device, square_in_f64::launch_unchecked)?.sync()?,
            _ => {}
        }
        // The parent must not see the tests run again.
        anyhow::bail!("nothing was reported");
    }
    Ok(device)
}

#[cube(launch_unchecked)]
fn reverse(out: &mut [f32], #[comptime] has_barrier: bool) {
    let mut shared = Shared::<[f32]>::new_slice(UNITS);
    let unit = UNIT_POS as usize;
    shared[unit] = unit as f32;
    if has_barrier {
        sync_cube();
    }
    out[unit] = shared[UNITS - 1 - unit];
}

/// The index lies 8 GiB past the buffer, and so past the page of CubeCL's pool too.
#[cube(launch_unchecked)]
fn write_far_away(out: &mut [f32]) {
    out[(1usize << 31) - 1 - UNIT_POS as usize] = 1.0;
}

#[cube(launch_unchecked)]
fn square_in_f64(out: &mut [f32]) {
    let wide = f64::cast_from(out[UNIT_POS as usize]) + 0.1f64;
    out[UNIT_POS as usize] = f32::cast_from(wide * wide);
}

type Kernel = unsafe fn(&Client, CubeCount, CubeDim, BufferArg);

/// Launches one cube of `kernel` on a new buffer.
fn launch(device: &Device, kernel: Kernel) -> Result<Buffer> {
    let out = Buffer::zeros(device, UNITS)?;
    // SAFETY: the interpreter stops a kernel before it touches memory that is not the card's.
    unsafe {
        let argument = BufferArg::from_raw_parts(out.handle().0.clone(), UNITS);
        kernel(
            device.client(),
            CubeCount::Static(1, 1, 1),
            CubeDim::new_1d(UNITS as u32),
            argument,
        );
    }
    Ok(out)
}

fn reversed(device: &Device, has_barrier: bool) -> Result<Vec<f32>> {
    // SAFETY: the kernel stays within its buffer.
    let kernel: Kernel = unsafe {
        match has_barrier {
            true => |client, cubes, units, out| {
                reverse::launch_unchecked(client, cubes, units, out, true)
            },
            false => |client, cubes, units, out| {
                reverse::launch_unchecked(client, cubes, units, out, false)
            },
        }
    };
    Ok(launch(device, kernel)?.read()?)
}

/// Starts this program again with one more variable, and checks that it fails with all of `words`.
fn fails_with(variable: &str, value: impl AsRef<OsStr>, words: &[&str]) -> Result<String> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).env(PLANTED_FAULT, "none").env(variable, value);
    let output = command.output()?;
    let said = String::from_utf8([output.stdout, output.stderr].concat())?;
    let has_words = words.iter().all(|word| said.contains(word));
    ensure!(!output.status.success() && has_words, "it ended with {}: {said}", output.status);
    Ok(said)
}

fn a_race_in_shared_memory_is_reported(device: &Device) -> Result<()> {
    let want = (0..UNITS).rev().map(|unit| unit as f32).collect();
    equal("the result with a barrier", reversed(device, true)?, want)?;
    fails_with(PLANTED_FAULT, "race", &["two waves race for byte", "a fault in reverse"]).map(drop)
}

fn an_access_outside_an_allocation_is_reported(_: &Device) -> Result<()> {
    let words = ["no allocation holds 4 bytes", "a fault in write_far_away"];
    fails_with(PLANTED_FAULT, "stray", &words).map(drop)
}

fn an_unknown_instruction_is_named(_: &Device) -> Result<()> {
    fails_with(PLANTED_FAULT, "unknown", &["does not know `v_cvt_f64_f32"]).map(drop)
}

fn a_card_that_cubecl_lacks_is_named(_: &Device) -> Result<()> {
    let words = ["CubeCL has no support for gfx906", "\"gfx906 on the CPU\""];
    let said = fails_with("CUBESTEP_CARD", "gfx906", &words)?;
    ensure!(!said.contains("panicked"), "a panic was printed: {said}");
    Ok(())
}

fn a_library_that_does_not_load_is_named(_: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let place = format!("It was sought in {}", folder.path().join("lib").display());
    fails_with("ROCM_PATH", folder.path(), &["libamdhip64.so did not load", &place])?;
    std::fs::write(folder.path().join("libamdhip64.so"), "")?;
    fails_with("ROCM_PATH", folder.path(), &["libamdhip64.so: file too short"]).map(drop)
}
