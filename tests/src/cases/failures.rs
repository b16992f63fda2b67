//! Failures of the device: each is an error, and the weights and the device outlive it.

use anyhow::Result;
use cubecl::prelude::*;
use cubecl::server::Handle;
use cubestep::{AdamW, Buffer, DType, Device, ErrorKind, Moments, Step};

use crate::compare::{expect, refused, same_bits};
use crate::offline;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    a_failed_gradient_leaves_the_weights_readable,
    a_failed_launch_is_never_read_as_data,
    running_out_of_memory_is_an_error,
];

/// What a kernel calls so as not to compile, on any backend.
#[cube]
pub fn do_not_compile() {
    push_validation_error(comptime!(offline::ON_PURPOSE.to_string()));
}

#[cube(launch)]
fn broken_backward(grad: &mut [f32]) {
    do_not_compile();
    grad[0] = 1.0;
}

/// Makes `buffer`'s allocation the output of a kernel that does not compile.
pub fn spoil(buffer: &Buffer) {
    // SAFETY: the allocation holds at least one element.
    let arg = unsafe { BufferArg::from_raw_parts(buffer.handle().0.clone(), 1) };
    broken_backward::launch(
        buffer.device().client(),
        CubeCount::Static(1, 1, 1),
        CubeDim::new_1d(1),
        arg,
    );
}

/// Gradients of `len` elements that hold no data: one that was never given memory, which is what a
/// failed allocation leaves, and one whose kernel did not compile.
pub fn failed_gradients(device: &Device, len: usize) -> Result<[Buffer; 2]> {
    let unwritten = Buffer::zeros(device, len)?;
    spoil(&unwritten);
    let handle = unwritten.handle().0;
    let bare = Handle::new(handle.service, handle.stream, handle.size());
    Ok([Buffer::adopt(device, bare, DType::F32, &[len], &[1])?, unwritten])
}

fn a_failed_gradient_leaves_the_weights_readable(device: &Device) -> Result<()> {
    let ones = || Buffer::filled(device, 4, 1.0f32);
    let weights = ones()?;
    let moments = Moments::new(ones()?, ones()?);
    let step = |grad| cubestep::adamw(&AdamW::new(), &Step::number(1), &weights, grad, &moments);
    let failed = failed_gradients(device, 4)?;
    let sound = ones()?;
    for grad in &failed {
        refused(step(grad), "adamw: the device reported")?;
        same_bits("weights", &weights.read()?, &[1.0; 4])?;
        same_bits("exp_avg", &moments.exp_avg.read()?, &[1.0; 4])?;
    }
    step(&sound)?;
    expect(weights.read::<f32>()?[0] < 1.0, || "the next step did nothing".into())
}

fn a_failed_launch_is_never_read_as_data(device: &Device) -> Result<()> {
    let [unallocated, unwritten] = failed_gradients(device, 4)?;
    refused(unallocated.read::<f32>(), "read: the device reported")?;
    refused(unwritten.read::<f32>(), offline::ON_PURPOSE)?;
    refused(unwritten.sync(), "sync: the device reported")?;
    unwritten.write(&[2.0f32; 4])?;
    same_bits("the rewritten buffer", &unwritten.read()?, &[2.0; 4])
}

/// On a simulated device, since a host that really runs out ends the process. A large case does the
/// same on a GPU.
fn running_out_of_memory_is_an_error(_: &Device) -> Result<()> {
    let device = offline::idle_device(4096)?;
    let result = Buffer::zeros(&device, 2000);
    let kind = result.as_ref().map_err(|error| error.kind());
    let typed = matches!(kind, Err(ErrorKind::OutOfMemory { bytes: 8000, .. }));
    expect(typed, || format!("the result is {result:?}"))?;
    refused(cubestep::divide_run(&device, &[1.0; 2000], &[1.0; 2000]), "out of device memory")?;
    Ok(Buffer::zeros(&device, 1000)?.sync()?)
}
