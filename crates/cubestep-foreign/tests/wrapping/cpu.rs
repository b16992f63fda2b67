//! Memory that the caller wraps on the host.

use anyhow::{Context, Result};
use cubestep::{Buffer, Device, Optimizer, Options, Parameter, Sgd};
use cubestep_foreign::{Allocator, CpuDevice};
use cubestep_tests::compare::{equal, refused};
use cubestep_tests::offline::idle_device;
use cubestep_tests::suite::{Case, list};

pub const CASES: &[Case] =
    list![a_bad_pointer_is_refused, the_last_steps_memory_is_refused_from_another_device];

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

struct Heap;

#[derive(Clone)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "the device uses the bytes")] [u8; 64]);

// SAFETY: a block is whole lines, which live as long as their vector.
unsafe impl Allocator for Heap {
    fn allocate(&self, bytes: usize) -> Result<(u64, Box<dyn Send>), String> {
        let mut lines = vec![Line([0; 64]); bytes.div_ceil(64)];
        Ok((lines.as_mut_ptr().expose_provenance() as u64, Box::new(lines)))
    }
}

fn the_last_steps_memory_is_refused_from_another_device(device: &Device) -> Result<()> {
    let own = CpuDevice::of(device).context("no such device")?;
    let other = CpuDevice::with_allocator(Heap)?;
    let mut optimizer = Optimizer::new(device, Sgd::new().lr(1.0), Options::new())?;
    optimizer.add([Parameter::zeros("w", 2)])?;
    let mut grad = [1.0f32; 2];
    // SAFETY: the gradient outlives both steps, and nothing else uses it.
    unsafe {
        optimizer.step([&own.wrap_raw(grad.as_mut_ptr(), 2)?])?;
        refused(optimizer.step([&other.wrap_raw(grad.as_mut_ptr(), 2)?]), "on another device")?;
    }
    equal("the count of steps", optimizer.step_count("w")?, 1)
}
