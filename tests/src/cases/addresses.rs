//! Steps on many allocations, which some backends reach by address. An address must never outlive its memory.

use anyhow::Result;
use cubecl::{MemoryPoolKind, MemoryScope};
use cubestep::checkpoint::{Checkpoint, LoadOptions, SaveOptions};
use cubestep::{Buffer, Device, Optimizer, Options, Parameter, Sgd};

use super::failures::spoil;
use super::has_graphs;
use crate::compare::{expect, refused, same_bits};
use crate::foreign::by_pointer;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    a_gradient_may_be_freed_at_once_and_its_memory_used_again,
    buffers_that_cubecl_moves_are_followed,
    a_gradient_that_fails_after_many_good_steps_is_refused,
    a_failed_gradient_at_the_last_steps_address_is_refused,
    a_callers_graph_and_plain_steps_keep_their_own_gradients,
];

/// A length that comes from CubeCL's pools, and a length that has memory of its own.
const SMALL: usize = 20_000;
const LARGE: usize = 300_000;

/// Each step subtracts the gradients from `weights`.
fn subtracting(device: &Device, weights: &[Buffer]) -> Result<Optimizer> {
    let mut optimizer = Optimizer::new(device, Sgd::new().lr(1.0), Options::new())?;
    let adopt = |(index, own): (usize, _)| Parameter::adopted(&index.to_string(), own);
    optimizer.add(weights.iter().enumerate().map(adopt))?;
    Ok(optimizer)
}

/// A buffer of each length, in which number `i` is all `first + i`.
fn counting(device: &Device, lengths: &[usize], first: f32) -> Result<Vec<Buffer>> {
    let filled = |(index, &len)| Buffer::filled(device, len, first + index as f32);
    Ok(lengths.iter().enumerate().map(filled).collect::<Result<_, _>>()?)
}

/// Buffer number `i` is all `want(i)`.
fn all_are(buffers: &[Buffer], want: impl Fn(f32) -> f32) -> Result<()> {
    buffers.iter().enumerate().try_for_each(|(index, own)| {
        same_bits(&format!("buffer {index}"), &own.read()?, &vec![want(index as f32); own.len()])
    })
}

fn a_gradient_may_be_freed_at_once_and_its_memory_used_again(device: &Device) -> Result<()> {
    const STEPS: usize = 8;
    let lengths = [SMALL, SMALL, SMALL, LARGE, LARGE];
    let weights = counting(device, &lengths, 0.0)?;
    let mut optimizer = subtracting(device, &weights)?;
    for step in 0..STEPS {
        // In another order of allocation, each gradient gets the memory that another had.
        let mut order: Vec<_> = (0..lengths.len()).collect();
        order.rotate_left(step % lengths.len());
        let mut grads = vec![None; lengths.len()];
        for index in order {
            grads[index] = Some(Buffer::filled(device, lengths[index], index as f32 + 1.0)?);
        }
        optimizer.step(&grads)?;
        drop(grads);
        if step % 2 == 1 {
            device.client().memory_cleanup()?;
        }
        counting(device, &lengths, f32::NAN)?;
    }
    all_are(&weights, |index| index - STEPS as f32 * (index + 1.0))
}

/// The size of the pages of CubeCL's pool for large allocations, if the device has such a pool.
fn page_size(device: &Device) -> Option<u64> {
    let streams = device.client().memory_report(MemoryScope::CurrentStream).streams;
    streams.iter().flat_map(|stream| &stream.pools.dynamic).find_map(|pool| match pool.kind {
        MemoryPoolKind::Adaptive { page_size, .. } => Some(page_size),
        _ => None,
    })
}

/// Makes CubeCL move `buffer`, if the device has pools: an allocation that outgrows the pages makes larger pages, and a
/// cleanup moves all others there.
fn have_moved(buffer: &Buffer) -> Result<()> {
    let device = buffer.device();
    let client = device.client();
    let Some(size) = page_size(device).filter(|&size| 2 * size < device.max_buffer_bytes()) else {
        return Ok(());
    };
    let pool = || buffer.handle().0.memory.descriptor().location().pool;
    let before = pool();
    // The new page has room for one more mebibyte.
    let outgrowing = client.empty(size as usize + (1 << 20));
    client.check([&outgrowing])?;
    device.sync()?;
    client.memory_cleanup()?;
    expect(pool() != before, || "CubeCL could not move the buffer".into())
}

fn buffers_that_cubecl_moves_are_followed(device: &Device) -> Result<()> {
    let weights = counting(device, &[SMALL; 2], 0.0)?;
    let grads = counting(device, &[SMALL; 2], 0.0)?;
    let mut optimizer = subtracting(device, &weights)?;
    optimizer.step(&grads)?;
    let mut others = Vec::new();
    // After two moves, a buffer may be in a pool that has the number of its first pool.
    for (moves, grad) in [(1, 1.0f32), (2, 10.0), (2, 100.0)] {
        (0..moves).try_for_each(|_| have_moved(&grads[0]))?;
        others.push(Buffer::filled(device, SMALL, 7.0f32)?);
        grads.iter().try_for_each(|own| own.fill(grad))?;
        optimizer.step(&grads)?;
    }
    all_are(&weights, |_| -111.0)?;
    all_are(&others, |_| 7.0)
}

fn a_gradient_that_fails_after_many_good_steps_is_refused(device: &Device) -> Result<()> {
    let lengths = [SMALL, LARGE, SMALL];
    let weights = counting(device, &lengths, 0.0)?;
    let grads = counting(device, &lengths, 0.0)?;
    let mut optimizer = subtracting(device, &weights)?;
    optimizer.step(&grads)?;
    for (index, grad) in grads.iter().enumerate() {
        spoil(grad);
        refused(optimizer.step(&grads), "step: the device reported")?;
        grad.write(&vec![index as f32; grad.len()])?;
        optimizer.step(&grads)?;
    }
    all_are(&weights, |index| index - 4.0 * index)
}

fn a_failed_gradient_at_the_last_steps_address_is_refused(device: &Device) -> Result<()> {
    let weights = counting(device, &[SMALL; 2], 0.0)?;
    let grad = Buffer::filled(device, SMALL, 1.0f32)?;
    // SAFETY: `grad` outlives each step.
    let wrap = || unsafe { by_pointer(grad.clone()) };
    let mut optimizer = subtracting(device, &weights)?;
    optimizer.step([&wrap()?; 2])?;
    optimizer.step([&wrap()?, &wrap()?])?;
    let failed = wrap()?;
    spoil(&failed);
    refused(optimizer.step([&wrap()?, &failed]), "step: the device reported")?;
    all_are(&weights, |index| index - 2.0)
}

fn a_callers_graph_and_plain_steps_keep_their_own_gradients(device: &Device) -> Result<()> {
    let lengths = [SMALL, SMALL, LARGE];
    let weights = counting(device, &lengths, 0.0)?;
    let captured = counting(device, &lengths, 1.0)?;
    let plain = counting(device, &lengths, 100.0)?;
    let mut optimizer = subtracting(device, &weights)?;
    optimizer.step(&plain)?;
    let client = device.client();
    let saved = optimizer.to_bytes(&SaveOptions::new())?;
    let mut graph = None;
    if has_graphs(device) {
        client.graph_prepare()?;
        optimizer.step(&captured)?;
        client.start_capture()?;
        optimizer.step(&captured)?;
        refused(optimizer.add([Parameter::zeros("late", 1)]), "a graph is being captured")?;
        let mut checkpoint = Checkpoint::from_bytes(&saved)?;
        refused(optimizer.restore(&mut checkpoint, &LoadOptions::new()), "being captured")?;
        graph = Some(client.stop_capture()?);
    } else {
        optimizer.step(&captured)?;
    }
    for _ in 0..2 {
        optimizer.step(&plain)?;
        // To record is not to step, and it must not hold the caller's graph back.
        optimizer.record(&plain)?;
        match &graph {
            // SAFETY: the optimizer and the buffers live, and are used on this stream alone.
            Some(graph) => unsafe { graph.replay() }?,
            None => optimizer.step(&captured)?,
        }
    }
    optimizer.step(&plain)?;
    all_are(&weights, |index| index - 4.0 * (100.0 + index) - 3.0 * (1.0 + index))
}
