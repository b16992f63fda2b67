//! Arguments that are refused, before anything is written.

use anyhow::Result;
use cubestep::{AdamW, Backend, Buffer, Device, ErrorKind, Moments, Step};
use cubestep::{adamw_run, divide_backward_run, divide_run, sumsq_run};

use crate::compare::{equal, expect, refused, same_bits};
use crate::offline;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    lengths_must_agree,
    element_types_must_agree,
    settings_must_be_in_their_domains,
    empty_tensors_do_nothing,
    written_buffers_must_not_overlap,
    ranges_must_stay_within_their_buffers,
    one_buffer_past_the_limit_is_refused_with_the_limit,
    a_buffer_of_another_device_is_refused,
    backends_are_found_by_name,
];

/// The arguments of a step on four ones.
struct Arguments {
    weights: Buffer,
    grad: Buffer,
    moments: Moments<Buffer>,
}

impl Arguments {
    fn new(device: &Device) -> Result<Self> {
        let ones = || Buffer::filled(device, 4, 1.0f32);
        Ok(Self { weights: ones()?, grad: ones()?, moments: Moments::new(ones()?, ones()?) })
    }

    /// The step is refused with `message`, and has written nothing.
    fn refuse(&self, settings: AdamW, step: Step, grad: &Buffer, message: &str) -> Result<()> {
        refused(cubestep::adamw(&settings, &step, &self.weights, grad, &self.moments), message)?;
        let written = [&self.weights, &self.moments.exp_avg, &self.moments.exp_avg_sq];
        written.iter().try_for_each(|buffer| same_bits("an argument", &buffer.read()?, &[1.0; 4]))
    }

    fn refuse_grad(&self, grad: &Buffer, message: &str) -> Result<()> {
        self.refuse(AdamW::new(), Step::number(1), grad, message)
    }
}

fn lengths_must_agree(device: &Device) -> Result<()> {
    let args = Arguments::new(device)?;
    let long = Buffer::zeros(device, 8)?;
    let four = &args.weights;
    args.refuse_grad(&long, "adamw: grad has 8 elements, weights have 4")?;
    let step = Step::number(1).lr_from(&long);
    args.refuse(AdamW::new(), step, &args.grad, "lr has 8 elements, a scalar has 1")?;
    refused(cubestep::divide(four, four, &long), "divide: y has 8 elements, a has 4")?;
    refused(cubestep::norm(four, &long), "norm: out has 8 elements")?;
    refused(four.write(&[0.0f32; 3]), "write: the slice has 3 elements, the buffer has 4")?;

    let two = [1.0; 2];
    let step = Step::number(1);
    let result = adamw_run(device, &AdamW::new(), &step, &two, &two, &Moments::zeros(3));
    refused(result, "adamw: exp_avg has 3 elements, weights have 2")?;
    refused(divide_backward_run(device, &two, &two, &[]), "dy has 0 elements, a has 2")?;
    let error = divide_run(device, &two, &[1.0]).expect_err("the lengths differ");
    let typed = matches!(error.kind(), ErrorKind::Length { len: 1, expected: 2, .. });
    expect(typed && error.operation() == "divide", || format!("the error is {error:?}"))
}

fn element_types_must_agree(device: &Device) -> Result<()> {
    let args = Arguments::new(device)?;
    let integers = Buffer::filled(device, 4, 1u32)?;
    args.refuse_grad(&integers, "adamw: grad holds u32, not f32")?;
    refused(cubestep::sumsq(&integers, &args.grad), "sumsq: x holds u32, not f32")?;
    refused(cubestep::divide(&args.grad, &args.grad, &integers), "y holds u32")?;
    refused(integers.read::<f32>(), "read: the buffer holds u32, not f32")?;
    refused(integers.write(&[0.0f32; 4]), "write: the buffer holds u32")?;
    refused(integers.fill(0.0f32), "fill: the buffer holds u32")
}

fn settings_must_be_in_their_domains(device: &Device) -> Result<()> {
    let args = Arguments::new(device)?;
    let settings =
        |settings, message: &str| args.refuse(settings, Step::number(1), &args.grad, message);
    let step = |step, message: &str| args.refuse(AdamW::new(), step, &args.grad, message);
    for bad in [-1e-9, f64::NAN, f64::INFINITY, 1e39] {
        settings(AdamW::new().lr(bad), &format!("adamw: lr is {bad:?}, but must be at least 0"))?;
        settings(AdamW::new().eps(bad), "eps is")?;
        settings(AdamW::new().weight_decay(bad), "weight_decay is")?;
    }
    for bad in [-0.1, 1.0, f64::NAN] {
        settings(AdamW::new().betas((bad, 0.9)), "beta1 is")?;
        settings(AdamW::new().betas((0.9, bad)), "beta2 is")?;
    }
    for bad in [0.0, -0.5, 1.1, f64::NAN] {
        step(Step::corrections(bad, 1.0), "the first correction is")?;
        step(Step::corrections(1.0, bad), "the second correction is")?;
    }
    step(Step::number(0), "step is 0")?;
    step(Step::number(1).grad_scale(f64::NAN), "grad_scale is NaN")?;
    settings(AdamW::new().amsgrad(true), "max_exp_avg_sq is missing")?;

    let norm = args.grad.slice(..1)?;
    let out = args.grad.slice(1..2)?;
    refused(cubestep::clip_factor(&norm, -1.0, &out), "max_norm is -1")?;
    refused(cubestep::clip_factor(&norm, f64::NAN, &out), "max_norm is NaN")?;
    refused(sumsq_run(device, &[1.0], 0), "the number of blocks is 0")?;
    refused(sumsq_run(device, &[1.0], usize::MAX), "the limit is 1048576")
}

fn empty_tensors_do_nothing(device: &Device) -> Result<()> {
    let empty = Buffer::zeros(device, 0)?;
    let out = Buffer::filled(device, 3, 7.0f32)?;
    let settings = AdamW::new();
    let step = Step::number(1);
    cubestep::adamw(&settings, &step, &empty, &empty, &Moments::new(empty.clone(), empty.clone()))?;
    cubestep::divide(&empty, &empty, &empty)?;
    cubestep::norm(&empty, &out.slice(..1)?)?;
    cubestep::sumsq(&out.slice(2..2)?, &out.slice(1..)?)?;
    same_bits("the norm and the sums", &out.read()?, &[0.0; 3])?;

    let stepped = adamw_run(device, &settings, &step, &[], &[], &Moments::zeros(0))?;
    equal("the step", stepped, (vec![], Moments::zeros(0)))?;
    equal("the quotient", divide_run::<f32>(device, &[], &[])?, vec![])?;
    let sums = sumsq_run::<f32>(device, &[], 2)?;
    same_bits(
        "the helper's sums",
        &[&[sums.total, sums.norm], &sums.blocks[..]].concat(),
        &[0.0; 4],
    )
}

fn written_buffers_must_not_overlap(device: &Device) -> Result<()> {
    let mut args = Arguments::new(device)?;
    args.refuse_grad(&args.weights, "adamw: weights overlaps grad")?;
    let step = Step::number(1).grad_scale_from(&args.moments.exp_avg.slice(3..)?);
    args.refuse(AdamW::new(), step, &args.grad, "exp_avg overlaps grad_scale")?;
    let (handle, _) = args.weights.handle();
    let adopted = Buffer::adopt(device, handle.clone(), args.weights.dtype(), &[4], &[1])?;
    args.refuse_grad(&adopted, "weights overlaps grad")?;
    args.moments.exp_avg_sq = args.moments.exp_avg.clone();
    args.refuse_grad(&args.grad, "exp_avg overlaps exp_avg_sq")?;

    let slab = Buffer::zeros(device, 7)?;
    let low = slab.slice(..4)?;
    let high = slab.slice(3..)?;
    let x = &args.grad;
    refused(cubestep::divide(&low, x, &high), "divide: y overlaps a")?;
    refused(cubestep::divide_backward(x, x, x, &low, &high), "da overlaps db")?;
    refused(cubestep::sumsq(&low, &high), "sumsq: out overlaps x")
}

fn ranges_must_stay_within_their_buffers(device: &Device) -> Result<()> {
    let view = Buffer::zeros(device, 8)?.slice(2..6)?;
    refused(view.slice(1..5), "slice: the range: 1..5 is not within 0..4")?;
    refused(view.slice(5..), "5..4 is not within")?;
    refused(view.slice(..=usize::MAX), "is not within")
}

fn one_buffer_past_the_limit_is_refused_with_the_limit(device: &Device) -> Result<()> {
    let limit = device.max_buffer_bytes();
    for len in [limit as usize / 4 + 1, usize::MAX] {
        refused(Buffer::zeros(device, len), &format!("and the limit is {limit}"))?;
    }
    same_bits("a later buffer", &Buffer::zeros(device, 2)?.read()?, &[0.0; 2])
}

fn a_buffer_of_another_device_is_refused(device: &Device) -> Result<()> {
    let foreign = Buffer::zeros(&offline::idle_device(u64::MAX)?, 4)?;
    Arguments::new(device)?.refuse_grad(&foreign, "adamw: grad is on another device")?;
    let adopted = Buffer::adopt(device, foreign.handle().0.clone(), foreign.dtype(), &[4], &[1]);
    refused(adopted, "the handle is on another device")
}

fn backends_are_found_by_name(_: &Device) -> Result<()> {
    for &backend in Backend::ALL {
        equal("the backend", backend.to_string().parse::<Backend>()?, backend)?;
    }
    refused("tpu".parse::<Backend>(), "\"tpu\" is no backend; the names are cpu, cuda")?;
    // No machine has both.
    let absent = if cfg!(target_os = "macos") { Backend::Cuda } else { Backend::Metal };
    match absent.is_compiled() {
        true => refused(Device::open(absent), &format!("open: no device: {absent}")),
        false => refused(Device::open(absent), &format!("turn on cubestep's `{absent}` feature")),
    }
}
