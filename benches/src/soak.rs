//! Memory over a long run, in which the learning rate and the gradients' buffers keep changing.

use anyhow::Result;
use cubecl::MemoryScope;
use cubestep::{AdamW, Buffer, Device, LossScale, Optimizer, Options, Parameter};

use crate::input;

const STEPS: usize = 100_000;
const TENSORS: usize = 16;
const LEN: usize = 1024;

/// The process's resident memory, where the system shows it as Linux does.
fn resident() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap_or("unknown").trim().into()
}

pub fn measure(device: &Device) -> Result<()> {
    let options = Options::new().max_grad_norm(1.0).loss_scale(LossScale::Dynamic);
    let mut optimizer = Optimizer::new(device, AdamW::new(), options)?;
    optimizer.add((0..TENSORS).map(|i| Parameter::zeros(&i.to_string(), LEN)))?;
    let pool = (0..2 * TENSORS).map(|seed| input::upload(device, seed, 0..LEN));
    let pool: Vec<Buffer> = pool.collect::<Result<_>>()?;
    let recording = optimizer.record(&pool[..TENSORS])?;

    for step in 1..=STEPS {
        optimizer.set_lr(Optimizer::DEFAULT_GROUP, 1e-3 / (step as f64).sqrt())?;
        match step % 2 {
            0 => optimizer.replay(&recording)?,
            _ => optimizer.step(&pool[step % TENSORS..][..TENSORS])?,
        }
        if step % (STEPS / 5) == 0 {
            optimizer.sync()?;
            let usage = device.client().memory_report(MemoryScope::Device).usage();
            let used = usage.bytes_in_use;
            let reserved = usage.bytes_reserved;
            println!(
                "soak       step {step:>6}: device {used} B in use, {reserved} B reserved; host {}",
                resident()
            );
        }
    }
    Ok(())
}
