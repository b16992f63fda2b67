//! Memory that the caller wraps.

use anyhow::{Context, Result};
use cubecl::MemoryScope;
use cubestep::{Buffer, DType, Device, Optimizer, Options, Parameter, Sgd};
use cubestep_foreign::cudarc::driver::{CudaContext, sys};
use cubestep_foreign::{CpuDevice, CudaDevice};

use super::{FOREIGN_CPU, FOREIGN_CUDA, by_pointer};
use crate::compare::{equal, refused, same_bits};
use crate::suite::{Case, list};

const OF_BOTH: &[Case] = list![
    pointers_of_any_alignment_leave_their_neighbours_alone,
    overlap_with_a_writer_is_refused_by_address
];
const OF_CPU: &[Case] = list![a_bad_pointer_is_refused];
const OF_CUDA: &[Case] = list![
    a_slice_is_kept_until_its_work_ends_and_is_then_freed,
    the_per_thread_stream_is_refused_and_the_legacy_stream_is_not,
    a_stream_that_is_capturing_is_refused,
];

/// The further cases of the test backend with this name.
pub(crate) fn cases_of(backend: &str) -> impl Iterator<Item = &'static Case> + use<> {
    let lists: &[&[Case]] = match backend {
        FOREIGN_CPU => &[OF_BOTH, OF_CPU],
        FOREIGN_CUDA => &[OF_BOTH, OF_CUDA],
        _ => &[],
    };
    lists.iter().copied().flatten()
}

fn sgd_on(weights: &Buffer) -> Result<Optimizer> {
    let mut optimizer = Optimizer::new(weights.device(), Sgd::new().lr(1.0), Options::new())?;
    optimizer.add([Parameter::adopted("w", weights)])?;
    Ok(optimizer)
}

fn pointers_of_any_alignment_leave_their_neighbours_alone(device: &Device) -> Result<()> {
    const LEN: usize = 5001;
    for (dtype, start) in [DType::F32, DType::Bf16]
        .into_iter()
        .flat_map(|dtype| (0..9).map(move |start| (dtype, start)))
    {
        // The gradient begins where the weights end.
        let mut numbers: Vec<_> =
            (0..start + 2 * LEN + 3).map(|index| (index % 97) as f32).collect();
        let whole = Buffer::from_f32(device, dtype, &numbers)?;
        // SAFETY: `whole` outlives both views.
        let [weights, grad] =
            [start, start + LEN].map(|at| unsafe { by_pointer(whole.slice(at..at + LEN)?) });
        let weights = weights?;
        sgd_on(&weights)?.step([&grad?])?;
        (start..start + LEN).for_each(|index| numbers[index] -= numbers[index + LEN]);
        same_bits("the allocation", &whole.read_f32()?, &numbers)?;
        same_bits("the weights", &weights.read_f32()?, &numbers[start..start + LEN])?;
    }
    Ok(())
}

fn overlap_with_a_writer_is_refused_by_address(device: &Device) -> Result<()> {
    let whole = Buffer::filled(device, 200, 1.0f32)?;
    // SAFETY: `whole` outlives each view.
    let view = |start: usize| unsafe { by_pointer(whole.slice(start..start + 100)?) };
    let mut optimizer = sgd_on(&view(0)?)?;
    refused(optimizer.step([&view(99)?]), "the gradient of \"w\" overlaps \"w\"")?;
    refused(optimizer.step([&whole.slice(1..101)?]), "overlaps \"w\"")?;
    refused(optimizer.add([Parameter::adopted("v", &view(50)?)]), "\"v\" overlaps \"w\"")?;
    refused(cubestep::divide(&view(100)?, &view(100)?, &view(1)?), "y overlaps a")?;
    same_bits("the allocation", &whole.read()?, &[1.0; 200])
}

fn a_bad_pointer_is_refused(device: &Device) -> Result<()> {
    let (cpu, mut words) = (CpuDevice::of(device).context("no such device")?, [0.0f32; 2]);
    // SAFETY: no call uses any of these.
    unsafe {
        refused(cpu.wrap_raw(std::ptr::null_mut::<f32>(), 1), "the pointer is 0x0")?;
        refused(cpu.wrap_raw(words.as_mut_ptr().byte_add(2), 1), "not the address of an f32")?;
        refused(cpu.wrap_raw(words.as_mut_ptr(), usize::MAX), "the limit is")?;
        equal("the length", cpu.wrap_raw(std::ptr::null_mut::<f32>(), 0)?.len(), 0)?;
    }
    refused(
        cpu.pointer(&Buffer::zeros(&crate::offline::idle_device(u64::MAX)?, 1)?),
        "on another device",
    )
}

fn a_slice_is_kept_until_its_work_ends_and_is_then_freed(device: &Device) -> Result<()> {
    const LEN: usize = 1 << 24;
    let cuda = CudaDevice::of(device).context("no such device")?;
    let other = cuda.stream().context().new_stream()?;
    let (weights, in_use) = (Buffer::zeros(device, LEN)?, || {
        device.client().memory_report(MemoryScope::Device).usage().bytes_in_use
    });
    let (mut optimizer, before) = (sgd_on(&weights)?, in_use());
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
    let (mut optimizer, grad) = (sgd_on(&weights)?, Buffer::filled(cuda.device(), 5, 1.0f32)?);
    optimizer.step([&grad])?;
    same_bits("the weights", &weights.read()?, &[2.0; 5])
}

fn a_stream_that_is_capturing_is_refused(device: &Device) -> Result<()> {
    let stream = CudaDevice::of(device).context("no such device")?.stream().clone();
    let (weights, grad) = (Buffer::zeros(device, 4)?, Buffer::filled(device, 4, 1.0f32)?);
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
