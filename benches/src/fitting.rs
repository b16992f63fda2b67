//! The memory and the time of a large model's step, for each way to make the model fit.

use std::time::Instant;

use anyhow::{Result, anyhow};
use cubecl::MemoryScope;
use cubestep::Device;

use crate::choice::Choice;
use crate::subject::Subject;
use crate::timing::{Row, Table};

const GIB: f64 = (1 << 30) as f64;
const CHOICES: [&str; 8] = [
    "bf16_master_f32",
    "bf16_split_f32",
    "bf16_split_bf16",
    "bf16_split8_8bit",
    "bf16_stochastic_8bit",
    "bf16_split_f32_host",
    "bf16_split_bf16_host",
    "bf16_split8_8bit_host",
];

/// The lengths of the tensors of a Llama. Its output layer is its embedding unless it `has_head`.
fn llama(width: usize, of_keys: usize, hidden: usize, layers: usize, has_head: bool) -> Vec<usize> {
    let embedding = 128_256 * width;
    let attention = [width * width, of_keys * width, of_keys * width, width * width];
    let layer = [&attention[..], &[hidden * width; 3], &[width; 2]].concat();
    let mut lengths = [vec![embedding], layer.repeat(layers), vec![width]].concat();
    lengths.extend(has_head.then_some(embedding));
    lengths
}

pub fn llama1b() -> Vec<usize> {
    llama(2048, 512, 8192, 16, false)
}

pub fn llama8b() -> Vec<usize> {
    llama(4096, 1024, 14_336, 32, true)
}

/// A clipped step in each usual choice, or in `only` some. With state on the host, a row's bytes are those that cross
/// the bus.
pub fn measure(
    device: &Device,
    table: &mut Table,
    (name, lengths): (&str, &[usize]),
    only: &[Choice],
) -> Result<()> {
    let usual = CHOICES.map(|name| name.parse().map_err(|error: String| anyhow!(error)));
    let usual = usual.into_iter().collect::<Result<Vec<Choice>>>()?;
    for &choice in if only.is_empty() { &usual } else { only } {
        device.sync()?;
        device.client().memory_cleanup()?;
        let mut subject = Subject::new(device, lengths, choice, true)?;
        subject.check_step()?;
        // A step may take a second, so each sample is one step.
        let mut samples = Vec::new();
        for _ in 0..3 {
            device.sync()?;
            let start = Instant::now();
            subject.step()?;
            let queued = start.elapsed();
            subject.optimizer.sync()?;
            samples.push((start.elapsed(), queued));
        }
        samples.sort();
        let (time, queued) = samples[1];
        let held = subject.optimizer.footprint();
        let bytes = if held.host > 0 { 2 * held.host as usize } else { subject.bytes };
        table.push(Row::once((name, &choice.to_string()), bytes, time));
        let reserved = device.client().memory_report(MemoryScope::Device).usage().bytes_reserved;
        // The gradients are as large as the weights.
        let [own, reserved, host] =
            [held.total() - held.weights, reserved.saturating_sub(2 * held.weights), held.host]
                .map(|bytes| bytes as f64 / GIB);
        println!(
            "  GiB beside weights and gradients: {own:.2} held, {reserved:.2} reserved, {host:.2} on the host; queued in {queued:.1?}"
        );
    }
    Ok(())
}
