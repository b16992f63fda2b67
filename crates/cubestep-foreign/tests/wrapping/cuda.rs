//! The caller's own CUDA memory and streams.

use anyhow::{Context, Result};
use cubestep::cubecl::MemoryScope;
use cubestep::{Buffer, Device, Optimizer, Options, Parameter, Sgd};
use cubestep_foreign::CudaDevice;
use cubestep_foreign::cudarc::driver::{CudaContext, CudaGraph, sys};
use cubestep_tests::compare::{equal, refused, same_bits};
use cubestep_tests::suite::{Case, list};

use super::any_device::sgd_on;

pub const CASES: &[Case] = list![
    a_slice_is_kept_until_its_work_ends_and_is_then_freed,
    wrapping_alone_frees_the_earlier_slices,
    the_per_thread_stream_is_refused_and_the_legacy_stream_is_not,
    a_callers_graph_takes_steps_at_the_latest_rate,
    a_graph_needs_no_warm_up_and_keeps_what_it_uses,
    what_a_graph_cannot_hold_is_refused,
];

fn a_slice_is_kept_until_its_work_ends_and_is_then_freed(device: &Device) -> Result<()> {
    const LEN: usize = 1 << 24;
    let cuda = CudaDevice::of(device).context("no such device")?;
    let other = cuda.stream().context().new_stream()?;
    let weights = Buffer::zeros(device, LEN)?;
    let in_use = || device.client().memory_report(MemoryScope::Device).usage().bytes_in_use;
    let mut optimizer = sgd_on(&weights)?;
    let before = in_use();
    let ones = other.clone_htod(&vec![1.0f32; LEN])?;
    for _ in 0..20 {
        // Each gradient is written on another stream, and the next takes its memory as soon as that is free.
        optimizer.step([&cuda.wrap(other.clone_dtod(&ones)?)?])?;
        device.client().memory_cleanup()?;
        drop(other.alloc_zeros::<f32>(LEN)?);
    }
    same_bits("the weights", &weights.read()?, &vec![-20.0; LEN])?;
    equal("the whole gradients that are still held", (in_use() - before) / (4 * LEN as u64), 0)
}

/// The slices add up to twice the card's memory.
fn wrapping_alone_frees_the_earlier_slices(device: &Device) -> Result<()> {
    const LEN: usize = 1 << 26;
    let cuda = CudaDevice::of(device).context("no such device")?;
    let capacity = cuda.stream().context().total_mem()?;
    for _ in 0..2 * capacity / (4 * LEN) {
        cuda.wrap(cuda.stream().alloc_zeros::<f32>(LEN)?)?;
    }
    Ok(device.sync()?)
}

fn the_per_thread_stream_is_refused_and_the_legacy_stream_is_not(_: &Device) -> Result<()> {
    let context = CudaContext::new(0)?;
    refused(CudaDevice::new(&context.per_thread_stream()), "per-thread stream")?;
    let cuda = CudaDevice::new(&context.default_stream())?;
    // A slice of the per-thread stream is as good as any.
    let weights = cuda.wrap(context.per_thread_stream().clone_htod(&[3.0f32; 5])?)?;
    let mut optimizer = sgd_on(&weights)?;
    let grad = Buffer::filled(cuda.device(), 5, 1.0f32)?;
    optimizer.step([&grad])?;
    same_bits("the weights", &weights.read()?, &[2.0; 5])
}

/// The graph of `work`, which the caller captures in the strictest mode.
fn captured(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
    let stream = CudaDevice::of(device).context("no such device")?.stream().clone();
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let outcome = work();
    let graph = stream.end_capture(
        sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH,
    );
    outcome?;
    graph?.context("there is no graph")
}

/// Two tensors of zeros under SGD at the rate 1, each in an allocation of its own.
fn two_tensors(device: &Device, options: Options) -> Result<(Optimizer, [Buffer; 2])> {
    let weights = [Buffer::zeros(device, 5000)?, Buffer::zeros(device, 5000)?];
    let mut optimizer = Optimizer::new(device, Sgd::new().lr(1.0), options)?;
    optimizer.add([Parameter::adopted("a", &weights[0]), Parameter::adopted("b", &weights[1])])?;
    Ok((optimizer, weights))
}

fn both_filled(device: &Device, value: f32) -> Result<[Buffer; 2]> {
    Ok([Buffer::filled(device, 5000, value)?, Buffer::filled(device, 5000, value)?])
}

fn a_callers_graph_takes_steps_at_the_latest_rate(device: &Device) -> Result<()> {
    for is_replayed in [false, true] {
        let (mut optimizer, weights) = two_tensors(device, Options::new().skip_nonfinite())?;
        let [ones, hundreds] = [both_filled(device, 1.0)?, both_filled(device, 100.0)?];
        let recording = optimizer.record(&ones)?;
        optimizer.step(&hundreds)?;
        let graph = captured(device, || match is_replayed {
            true => Ok(optimizer.replay(&recording)?),
            false => Ok(optimizer.step(&ones)?),
        })?;
        same_bits("the weights after the capture", &weights[1].read()?, &[-100.0; 5000])?;
        graph.launch()?;
        optimizer.set_learning_rate(0.25)?;
        graph.launch()?;
        optimizer.step(&hundreds)?;
        graph.launch()?;
        same_bits("the weights", &weights[1].read()?, &[-126.5; 5000])?;
        equal("the steps", optimizer.step_count("b")?, 5)?;
    }
    Ok(())
}

fn a_graph_needs_no_warm_up_and_keeps_what_it_uses(device: &Device) -> Result<()> {
    let (mut optimizer, weights) = two_tensors(device, Options::new().max_grad_norm(1e9))?;
    let ones = both_filled(device, 1.0)?;
    let never_launched = captured(device, || Ok(optimizer.step(&ones)?))?;
    let graph = captured(device, || Ok(optimizer.step(&ones)?))?;
    drop((never_launched, optimizer, ones));
    for _ in 0..3 {
        device.sync()?;
        let _in_freed_memory = both_filled(device, f32::NAN)?;
        graph.launch()?;
    }
    same_bits("the weights", &weights[0].read()?, &[-3.0; 5000])
}

fn what_a_graph_cannot_hold_is_refused(device: &Device) -> Result<()> {
    let (mut optimizer, weights) = two_tensors(device, Options::new())?;
    let ones = both_filled(device, 1.0)?;
    let cuda = CudaDevice::of(device).context("no such device")?;
    let slice = cuda.stream().alloc_zeros::<f32>(1)?;
    let graph = captured(device, || {
        refused(cuda.wrap(slice), "wrap the slice before the capture")?;
        refused(weights[0].read::<f32>(), "cannot hold a read")?;
        refused(device.sync(), "cannot hold a wait")?;
        refused(Optimizer::new(device, Sgd::new(), Options::new()), "is capturing a graph")?;
        refused(optimizer.accumulate(&ones), "in a capture")?;
        Ok(optimizer.step(&ones)?)
    })?;
    graph.launch()?;
    same_bits("the weights", &weights[0].read()?, &[-1.0; 5000])
}
