//! The caller's own CUDA memory and streams.

use anyhow::{Context, Result};
use cubestep::cubecl::MemoryScope;
use cubestep::{Buffer, Device};
use cubestep_foreign::CudaDevice;
use cubestep_foreign::cudarc::driver::{CudaContext, sys};
use cubestep_tests::compare::{equal, refused, same_bits};
use cubestep_tests::suite::{Case, list};

use super::any_device::sgd_on;

pub const CASES: &[Case] = list![
    a_slice_is_kept_until_its_work_ends_and_is_then_freed,
    the_per_thread_stream_is_refused_and_the_legacy_stream_is_not,
    a_stream_that_is_capturing_is_refused,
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

fn a_stream_that_is_capturing_is_refused(device: &Device) -> Result<()> {
    let stream = CudaDevice::of(device).context("no such device")?.stream().clone();
    let weights = Buffer::zeros(device, 4)?;
    let grad = Buffer::filled(device, 4, 1.0f32)?;
    let mut optimizer = sgd_on(&weights)?;
    optimizer.step([&grad])?;
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    let outcome = optimizer.step([&grad]);
    stream.end_capture(
        sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH,
    )?;
    refused(outcome, "the stream is capturing a graph")?;
    optimizer.step([&grad])?;
    same_bits("the weights", &weights.read()?, &[-2.0; 4])
}
