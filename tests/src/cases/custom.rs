//! Users' own kernels, launched with cubestep's checks.

use anyhow::Result;

use crate::examples::delta_rule::problem::{Problem, largest_error};
use crate::examples::delta_rule::{Inputs, Shape, gated_delta};
use cubecl::ir::features::AtomicUsage;
use cubecl::ir::{ElemType, FloatKind, Type};
use cubecl::prelude::*;
use cubestep::custom::{Input, Launch, Output, Sums, View};
use cubestep::half::f16;
use cubestep::{Buffer, Device, Element};

use super::Fenced;
use super::failures::{do_not_compile, failed_gradients};
use crate::compare::{equal, expect, refused, same_bits};
use crate::offline::{self, ON_PURPOSE};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    a_kernel_takes_a_type_a_constant_a_scalar_and_two_outputs,
    half_precision_views_leave_their_neighbours,
    strided_views_are_read_and_written_in_logical_order,
    accesses_past_the_end_touch_nothing,
    atomic_sums_add_to_their_initial_value_on_a_device_that_has_them,
    bad_calls_are_refused_and_the_device_stays_usable,
    a_kernel_that_does_not_compile_leaves_its_outputs,
    the_gated_delta_rule_matches_its_oracle,
    two_chunks_of_the_gated_delta_rule_equal_one_run,
];

/// One unit for each of `len` elements.
fn launch_of(device: &Device, len: usize) -> cubestep::Result<Launch> {
    Launch::new(device, "custom", [len, 1, 1], [1; 3])
}

#[cube(launch)]
fn affine<T: Float>(
    scaled: &mut Output<T>,
    doubled: &mut Output<f32>,
    x: &Input<f32>,
    offset: f32,
    #[comptime] n: u32,
) {
    let value = x.read(ABSOLUTE_POS);
    scaled.write(ABSOLUTE_POS, T::cast_from(value * n as f32 + offset));
    doubled.write(ABSOLUTE_POS, 2.0 * value);
}

fn run_affine<T: Element + Float>(device: &Device) -> cubestep::Result<(Vec<T>, Vec<f32>)> {
    let x = Buffer::from_slice(device, &[1.0f32, 2.0, 3.0])?;
    let scaled = Buffer::from_slice(device, &[T::from_int(0); 3])?;
    let doubled = Buffer::zeros(device, 3)?;
    let mut launch = launch_of(device, 3)?;
    let a = launch.output("scaled", &scaled, 3)?;
    let b = launch.output("doubled", &doubled, 3)?;
    let x = launch.input("x", &x, 3)?;
    launch
        .run(|client, cubes, units| affine::launch::<T>(client, cubes, units, a, b, x, 0.5, 3))?;
    Ok((scaled.read()?, doubled.read()?))
}

fn a_kernel_takes_a_type_a_constant_a_scalar_and_two_outputs(device: &Device) -> Result<()> {
    let scaled = [3.5f32, 6.5, 9.5];
    let doubled = vec![2.0, 4.0, 6.0];
    equal("the outputs in f32", run_affine(device)?, (scaled.to_vec(), doubled.clone()))?;
    // Chromium's software GPU has no f16, and neither has `metal-on-cpu`.
    if device.client().properties().type_usage(ElemType::Float(FloatKind::F16)).is_empty() {
        return refused(run_affine::<f16>(device), "custom: the device lacks the type f16");
    }
    equal("the outputs in f16", run_affine(device)?, (scaled.map(f16::from_f32).to_vec(), doubled))
}

fn half_precision_views_leave_their_neighbours(device: &Device) -> Result<()> {
    let buffer = Buffer::filled(device, 5001, f16::ONE)?;
    let mut want = vec![f16::ONE; 5001];
    for (range, value) in [(1..4, 2.0), (4..5, 3.0), (7..5000, 4.0), (5000..5001, 5.0)] {
        let view = buffer.slice(range.clone())?;
        let value = f16::from_f32(value);
        view.fill(-value)?;
        equal("the filled view", view.read()?, vec![-value; range.len()])?;
        view.write(&vec![value; range.len()])?;
        want[range].fill(value);
    }
    equal("the buffer", buffer.read()?, want)
}

#[cube(launch)]
fn copy(to: &mut Output<f32>, from: &Input<f32>) {
    to.write(ABSOLUTE_POS, from.read(ABSOLUTE_POS));
}

/// Copies with `units` units, from `len[1]` elements to `len[0]`.
fn run_copy(
    device: &Device,
    units: usize,
    to: impl Into<View>,
    from: impl Into<View>,
    len: [usize; 2],
) -> cubestep::Result<()> {
    let mut launch = launch_of(device, units)?;
    let to = launch.output("to", to, len[0])?;
    let from = launch.input("from", from, len[1])?;
    launch.run(|client, cubes, units| copy::launch(client, cubes, units, to, from))
}

fn strided_views_are_read_and_written_in_logical_order(device: &Device) -> Result<()> {
    let source = Fenced::read_only(device, &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0], 3)?.view;
    let read = |shape: &[usize], strides: &[usize], want: &[f32]| {
        let out = Buffer::zeros(device, want.len())?;
        run_copy(device, want.len(), &out, View::new(&source, shape, strides)?, [want.len(); 2])?;
        same_bits("the view", &out.read()?, want)
    };
    read(&[3, 2], &[1, 3], &[0.0, 3.0, 1.0, 4.0, 2.0, 5.0])?;
    read(&[2, 3], &[4, 1], &[0.0, 1.0, 2.0, 4.0, 5.0, 6.0])?;
    read(&[2, 1, 2, 2], &[0, 99, 4, 2], &[0.0, 2.0, 4.0, 6.0, 0.0, 2.0, 4.0, 6.0])?;

    let padded = Fenced::new(device, &[9.0; 7], 1)?;
    run_copy(device, 6, View::new(&padded.view, &[3, 2], &[1, 4])?, &source.slice(..6)?, [6; 2])?;
    same_bits("the written view", &padded.read()?, &[0.0, 2.0, 4.0, 9.0, 1.0, 3.0, 5.0])?;
    refused(
        View::new(&source, &[2, 3], &[5, 1]),
        "view: shape [2, 3] with strides [5, 1] needs 8 elements, and its buffer has 7",
    )?;
    refused(View::new(&source, &[3], &[usize::MAX]), "needs")
}

fn accesses_past_the_end_touch_nothing(device: &Device) -> Result<()> {
    let to = Fenced::new(device, &[9.0; 4], 2)?;
    let from = Fenced::read_only(device, &[1.0; 2], 5)?;
    run_copy(device, 500, &to.view, &from.view, [4, 2])?;
    same_bits("the output", &to.read()?, &[1.0, 1.0, 0.0, 0.0])
}

#[cube(launch)]
fn add_halves(sum: &mut Sums<f32>) {
    sum.add(0, 0.5);
}

fn atomic_sums_add_to_their_initial_value_on_a_device_that_has_them(device: &Device) -> Result<()> {
    let sum = Buffer::filled(device, 1, 1.0f32)?;
    let units = if device.client().properties().hardware.max_units_per_cube >= 2 { 2 } else { 1 };
    let mut launch = Launch::new(device, "custom", [1000 / units, 1, 1], [units, 1, 1])?;
    let outcome = launch.sums("sum", &sum, 1).and_then(|arg| {
        launch.run(|client, cubes, units| add_halves::launch(client, cubes, units, arg))
    });
    let atomic = Type::atomic(ElemType::Float(FloatKind::F32));
    if device.client().properties().atomic_type_usage(atomic).contains(AtomicUsage::Add) {
        outcome?;
        same_bits("the sum", &sum.read()?, &[501.0])
    } else {
        refused(outcome, "custom: the device lacks atomic addition of f32")?;
        same_bits("the sum", &sum.read()?, &[1.0])
    }
}

fn bad_calls_are_refused_and_the_device_stays_usable(device: &Device) -> Result<()> {
    let ones = Buffer::filled(device, 4, 1.0f32)?;
    let out = Buffer::zeros(device, 4)?;
    let with_input = |from: &Buffer| run_copy(device, 4, &out, from, [4; 2]);
    let (idle, [unallocated, unwritten]) =
        (offline::idle_device(u64::MAX)?, failed_gradients(device, 4)?);
    refused(
        with_input(&ones.slice(1..)?),
        "custom: from has 3 elements, the kernel's argument has 4",
    )?;
    refused(with_input(&Buffer::filled(device, 4, 1u32)?), "custom: from holds u32, not f32")?;
    refused(with_input(&Buffer::zeros(&idle, 4)?), "from is on another device")?;
    refused(with_input(&out), "from overlaps to")?;
    refused(with_input(&unallocated), "the device reported")?;
    refused(with_input(&unwritten), "the device reported")?;
    refused(
        run_copy(device, 4, View::new(&out, &[2, 2], &[1, 1])?, &ones, [4; 2]),
        "to overlaps itself",
    )?;
    // Most backends have f16, so it is a simulated device that lacks it.
    refused(run_affine::<f16>(&idle), "custom: the device lacks the type f16")?;

    let most = device.client().properties().hardware.max_units_per_cube as usize;
    let shape = |cubes, units| Launch::new(device, "custom", cubes, units);
    refused(shape([4, 0, 1], [1; 3]), "custom: the number of cubes along y is 0")?;
    refused(shape([1; 3], [0, 1, 1]), "the number of units along x is 0")?;
    refused(shape([1; 3], [most + 1, 1, 1]), &format!("is {}, and the limit is {most}", most + 1))?;
    refused(shape([1; 3], [most, 2, 1]), "the number of units")?;
    refused(shape([usize::MAX, 1, 1], [1; 3]), "the number of cubes along x")?;
    same_bits("the output", &out.read()?, &[0.0; 4])?;
    with_input(&ones)?;
    same_bits("the next output", &out.read()?, &[1.0; 4])
}

#[cube(launch)]
fn broken(weights: &mut Output<f32>) {
    do_not_compile();
    let old = weights.read(0);
    weights.write(0, old + 1.0);
}

fn a_kernel_that_does_not_compile_leaves_its_outputs(device: &Device) -> Result<()> {
    let weights = Buffer::filled(device, 4, 2.0f32)?;
    let mut launch = launch_of(device, 1)?;
    let arg = launch.output("weights", &weights, 4)?;
    refused(
        launch.run(|client, cubes, units| broken::launch(client, cubes, units, arg)),
        ON_PURPOSE,
    )?;
    same_bits("the weights", &weights.read()?, &[2.0; 4])
}

const SHAPE: Shape =
    Shape { batch: 1, steps: 5, key_heads: 2, value_heads: 4, key_dim: 64, value_dim: 16 };

fn the_gated_delta_rule_matches_its_oracle(device: &Device) -> Result<()> {
    let odd = Shape { batch: 3, steps: 7, key_heads: 1, value_heads: 3, key_dim: 37, value_dim: 5 };
    for shape in [SHAPE, odd, Shape { steps: 0, ..odd }] {
        let problem = Problem::random(shape, 2);
        let error = largest_error(&problem.solve(device)?, &problem.oracle());
        expect(error <= 1e-5, || format!("the error is {error:e} for {shape:?}"))?;
    }
    Ok(())
}

fn two_chunks_of_the_gated_delta_rule_equal_one_run(device: &Device) -> Result<()> {
    let problem = Problem::random(SHAPE, 3);
    let (all, state, y) = problem.upload(device)?;
    for steps in [0..2, 2..5] {
        let of = |buffer: &Buffer| {
            buffer.slice(steps.start * buffer.len() / 5..steps.end * buffer.len() / 5)
        };
        let inputs = Inputs {
            q: of(&all.q)?,
            k: of(&all.k)?,
            v: of(&all.v)?,
            g: of(&all.g)?,
            beta: of(&all.beta)?,
        };
        gated_delta(Shape { steps: steps.len(), ..SHAPE }, &inputs, &state, &of(&y)?)?;
    }
    same_bits(
        "y and the state",
        &[y.read()?, state.read()?].concat(),
        &problem.solve(device)?.concat(),
    )
}
