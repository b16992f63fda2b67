//! The memory that the device gives up for an optimizer, beside what the optimizer says it holds.

use crate::choice::Choice;
use anyhow::Result;
use cubecl::MemoryScope;
use cubestep::half::{bf16, f16};
use cubestep::{AdamW, Buffer, DType, Device, Optimizer, Options, Parameter};

use crate::model::gpt2;

const MIB: f64 = (1 << 20) as f64;

/// GPT-2's tensors in `choice`, all zeros, with clipping.
pub fn optimizer(device: &Device, choice: Choice) -> Result<Optimizer> {
    let options = Options::new().precision(choice.precision()).max_grad_norm(1.0);
    let mut optimizer = Optimizer::new(device, AdamW::new(), options)?;
    let tensors = gpt2().into_iter().enumerate();
    optimizer
        .add(tensors.map(|(i, len)| Parameter::zeros(&i.to_string(), len).dtype(choice.dtype())))?;
    Ok(optimizer)
}

fn ones(device: &Device, dtype: DType, len: usize) -> cubestep::Result<Buffer> {
    match dtype {
        DType::F16 => Buffer::filled(device, len, f16::ONE),
        DType::Bf16 => Buffer::filled(device, len, bf16::ONE),
        _ => Buffer::filled(device, len, 1.0f32),
    }
}

/// Prints a line for each choice, or for `only` some.
pub fn measure(device: &Device, only: &[Choice]) -> Result<()> {
    println!(
        "{:<10} {:<30} footprint   allowed   reserved MiB after: add, step, record, step",
        "memory", "gpt2"
    );
    for choice in Choice::all().filter(|choice| only.is_empty() || only.contains(choice)) {
        device.sync()?;
        device.client().memory_cleanup()?;
        // The caller's own buffers are taken off at their own size.
        let reserved = |own: &[Buffer]| -> Result<f64> {
            device.sync()?;
            let own: usize = own.iter().map(|buffer| buffer.len() * buffer.dtype().size()).sum();
            Ok((device.client().memory_report(MemoryScope::Device).usage().bytes_reserved as f64
                - own as f64)
                / MIB)
        };
        let mut optimizer = optimizer(device, choice)?;
        let added = reserved(&[])?;
        let grads =
            optimizer.parts().iter().map(|part| ones(device, choice.dtype(), part.range().len()));
        let grads = grads.collect::<Result<Vec<_>, _>>()?;
        optimizer.step(&grads)?;
        let stepped = reserved(&grads)?;
        let _recording = optimizer.record(&grads)?;
        let recorded = reserved(&grads)?;
        optimizer.step(&grads)?;
        optimizer.report()?;
        let last = reserved(&grads)?;
        let footprint = optimizer.footprint().total() as f64 / MIB;
        let name = choice.to_string();
        let allowed = 1.05 * footprint + 16.0;
        println!(
            "{:<10} {name:<30} {footprint:>9.1} {allowed:>9.1} {added:>9.1} {stepped:>9.1} {recorded:>9.1} {last:>9.1}",
            "memory"
        );
    }
    Ok(())
}
