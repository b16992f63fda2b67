//! Buffers, views, adoption and streams.

use anyhow::Result;
use cubecl::prelude::*;
use cubestep::{AdamW, Backend, Buffer, DType, Device, Moments, Step};

use super::Fenced;
use crate::compare::{close, equal, refused, same_bits};
use crate::data::{for_all, lengths, uniform};
use crate::oracle::Tensor;
use crate::suite::{Case, list, on_new_thread};

pub const CASES: &[Case] = list![
    a_view_is_read_written_and_filled_alone,
    integers_keep_their_bits,
    an_adopted_handle_shares_its_memory,
    adoption_refuses_gaps_and_overruns,
    the_callers_kernels_run_in_order_with_ours,
    buffers_work_in_order_from_other_threads,
    a_handle_of_another_stream_is_refused,
    each_counted_device_opens_and_no_other,
];

fn a_view_is_read_written_and_filled_alone(device: &Device) -> Result<()> {
    for_all(24, (lengths(), 0..40usize), |(len, offset)| {
        let first = uniform(1, len);
        let second = uniform(2, len);
        let buffer = Fenced::new(device, &first, offset)?;
        same_bits("the view", &buffer.view.read()?, &first)?;
        buffer.view.write(&second)?;
        same_bits("the written view", &buffer.read()?, &second)?;
        buffer.view.fill(-2.5f32)?;
        same_bits("the filled view", &buffer.read()?, &vec![-2.5; len])
    })
}

fn integers_keep_their_bits(device: &Device) -> Result<()> {
    let buffer = Buffer::filled(device, 5, u32::MAX)?;
    buffer.slice(1..3)?.write(&[0u32, 0x7f80_0001])?;
    equal("the buffer", buffer.read::<u32>()?, vec![u32::MAX, 0, 0x7f80_0001, u32::MAX, u32::MAX])
}

fn an_adopted_handle_shares_its_memory(device: &Device) -> Result<()> {
    let values = [9.0f32, 2.0, 4.0, 6.0, 8.0, 10.0, 12.0, 9.0];
    let handle = device.client().create_from_slice(bytemuck::cast_slice(&values));
    let inner = handle.clone().offset_start(4).offset_end(4);
    let y = Buffer::adopt(device, inner, DType::F32, &[2, 1, 3], &[3, 77, 1])?;
    let a = Buffer::from_slice(device, &values[1..7])?;
    cubestep::divide(&a, &Buffer::filled(device, 6, 2.0f32)?, &y)?;
    let got = Buffer::adopt(device, handle, DType::F32, &[8], &[1])?.read()?;
    same_bits("the caller's memory", &got, &[9.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 9.0])
}

fn adoption_refuses_gaps_and_overruns(device: &Device) -> Result<()> {
    let handle = device.client().empty(32);
    let adopt = |handle, shape: &[usize], strides: &[usize]| {
        Buffer::adopt(device, handle, DType::F32, shape, strides)
    };
    let whole = || handle.clone();
    refused(adopt(whole(), &[2, 3], &[4, 1]), "adopt: shape [2, 3] with strides [4, 1] has gaps")?;
    refused(adopt(whole(), &[2, 3], &[1, 2]), "not row-major")?;
    refused(adopt(whole(), &[2, 3], &[0, 1]), "not row-major")?;
    refused(adopt(whole(), &[2, 3], &[1]), "one stride for each axis")?;
    refused(adopt(whole(), &[usize::MAX, 2], &[2, 1]), "too large")?;
    refused(adopt(whole(), &[9], &[1]), "needs 9 elements, and its buffer has 8")?;
    refused(adopt(whole().offset_start(8), &[7], &[1]), "needs 7 elements, and its buffer has 6")?;
    refused(adopt(whole().offset_start(2), &[1], &[1]), "a whole number of elements")?;
    refused(adopt(whole().offset_start(20).offset_end(20), &[0], &[1]), "20..12 is not within")?;
    equal("an empty tensor's length", adopt(whole(), &[4, 0], &[9, 9])?.len(), 0)?;
    equal("a scalar's length", adopt(whole(), &[], &[])?.len(), 1)
}

/// `grad = 2 * weights`, the gradient of a parabola.
#[cube(launch)]
fn backward(grad: &mut [f32], weights: &[f32], len: usize) {
    for i in 0..len {
        grad[i] = 2.0 * weights[i];
    }
}

/// Ten steps down a parabola, each with the caller's own backward pass and each run by `on`.
fn descend(
    device: &Device,
    on: impl Fn(&(dyn Fn() -> Result<()> + Sync)) -> Result<()>,
) -> Result<()> {
    let start = uniform(3, 500);
    let len = 500;
    let zeros = || Buffer::zeros(device, len);
    let weights = Buffer::from_slice(device, &start)?;
    let grad = zeros()?;
    let moments = Moments::new(zeros()?, zeros()?);
    let settings = AdamW::new().lr(0.01);
    let mut want = Tensor::new(&start);
    for step in 1..=10 {
        on(&|| {
            // SAFETY: both buffers are whole allocations of `len` elements.
            let arg = |buffer: &Buffer| unsafe {
                BufferArg::from_raw_parts(buffer.handle().0.clone(), len)
            };
            let one = CubeCount::Static(1, 1, 1);
            let client = device.client();
            backward::launch(client, one, CubeDim::new_1d(1), arg(&grad), arg(&weights), len);
            Ok(())
        })?;
        on(&|| Ok(cubestep::adamw(&settings, &Step::number(step), &weights, &grad, &moments)?))?;
        let grad: Vec<_> = want.weights.iter().map(|&w| 2.0 * w as f32).collect();
        want.advance(&settings.into(), &grad, 1.0);
    }
    close("weights", &weights.read()?, &want.weights, 5e-6)?;
    close("exp_avg", &moments.exp_avg.read()?, &want.exp_avg, 5e-6)
}

fn the_callers_kernels_run_in_order_with_ours(device: &Device) -> Result<()> {
    descend(&Device::from_client(device.client().clone())?, |work| work())
}

fn buffers_work_in_order_from_other_threads(device: &Device) -> Result<()> {
    descend(device, |work| on_new_thread(work))
}

fn a_handle_of_another_stream_is_refused(device: &Device) -> Result<()> {
    let ours = Buffer::zeros(device, 4)?;
    let mut stream = ours.handle().0.stream;
    stream.value += 1;
    let mut client = device.client().clone();
    // SAFETY: nothing that is made on this stream is used on another.
    unsafe { client.set_stream(stream) };

    let adopted = Buffer::adopt(device, client.empty(16), DType::F32, &[4], &[1]);
    refused(adopted, "adopt: the handle is on another stream")?;
    let theirs = Buffer::zeros(&Device::from_client(client)?, 4)?;
    refused(cubestep::divide(&ours, &ours, &theirs), "divide: y is on another stream")
}

fn each_counted_device_opens_and_no_other(device: &Device) -> Result<()> {
    for &backend in Backend::ALL {
        for number in [Device::count(backend).max(1), 1 << 16, usize::MAX] {
            let message = if backend.is_compiled() {
                format!("{backend}: there is no device number {number}")
            } else {
                "was not compiled in".into()
            };
            refused(Device::open_nth(backend, number), &message)?;
        }
    }
    // A foreign device has no backend, and a device that only compiles may name an absent one.
    if let Some(backend) = device.backend()
        && let Ok(default) = Device::open(backend)
    {
        let mut identities = Vec::new();
        for number in 0..Device::count(backend) {
            let opened = Device::open_nth(backend, number)?;
            same_bits("a buffer", &Buffer::filled(&opened, 3, 1.5f32)?.read()?, &[1.5; 3])?;
            let identity = opened.client().service_id();
            equal("whether two numbers are one device", identities.contains(&identity), false)?;
            identities.push(identity);
        }
        equal("device number 0", identities.first(), Some(&default.client().service_id()))?;
    }
    Ok(())
}
