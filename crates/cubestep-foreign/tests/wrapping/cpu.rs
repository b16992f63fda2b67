//! Memory that the caller wraps on the host.

use anyhow::{Context, Result};
use cubestep::{Buffer, Device};
use cubestep_foreign::CpuDevice;
use cubestep_tests::compare::{equal, refused};
use cubestep_tests::offline::idle_device;
use cubestep_tests::suite::{Case, list};

pub const CASES: &[Case] = list![a_bad_pointer_is_refused];

fn a_bad_pointer_is_refused(device: &Device) -> Result<()> {
    let cpu = CpuDevice::of(device).context("no such device")?;
    let mut words = [0.0f32; 2];
    // SAFETY: no call uses any of these.
    unsafe {
        refused(cpu.wrap_raw(std::ptr::null_mut::<f32>(), 1), "the pointer is 0x0")?;
        refused(cpu.wrap_raw(words.as_mut_ptr().byte_add(2), 1), "not the address of an f32")?;
        refused(cpu.wrap_raw(words.as_mut_ptr(), usize::MAX), "the limit is")?;
        equal("the length", cpu.wrap_raw(std::ptr::null_mut::<f32>(), 0)?.len(), 0)?;
    }
    refused(cpu.pointer(&Buffer::zeros(&idle_device(u64::MAX)?, 1)?), "on another device")
}
