//! The launches that count a step: for each part that has a gradient, and for each average.

use std::any::TypeId;

use cubecl::prelude::AddressType;
use cubestep_kernels::rules::Update;
use cubestep_kernels::step as kernels;

use super::slab::{SlabOperands, Steering};
use crate::plan::limits::Work;
use crate::runtime::Buffer;
use crate::runtime::launch::{Binding, Launch, call_kernel};

/// The clocks of a slab's averages, which lie among the factors of its parts.
#[derive(Clone, Copy)]
pub(crate) struct Clocks<'a> {
    pub factors: &'a Buffer,
    pub parts: usize,
    /// The words that each part has among the factors.
    pub stride: usize,
}

/// Counts the step of each part that has a gradient, and writes the factors of its update.
pub(super) fn advance<'a, U: Update>(step: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
    let (Some(steering), segments) = (step.steering, step.segments) else { return };
    let bindings = [
        Binding::updates([step.steps]),
        Binding::updates([step.factors]),
        Binding::updates(step.carried),
        Binding::reads([steering.controls]),
        Binding::reads([steering.decision]),
        Binding::reads([step.table]),
    ];
    // SAFETY: the table lists each segment once, with its indices in this slab, and with the offset among the
    // controls of a group that has the slab's number of coefficients.
    launches.push(unsafe {
        Launch::new(
            step.batches.advance_shape(segments),
            bindings,
            (TypeId::of::<U>(), step.coefficients, steering.is_decided),
            move |call,
                  [steps, factors, carried, controls, decision, table],
                  (_, coefficients, is_decided)| {
                let count = call.jobs(segments.count);
                call_kernel!(
                    call,
                    kernels::advance::advance::launch_unchecked::<U>,
                    steps.slice(),
                    factors.slice(),
                    carried.words(),
                    controls.slice(),
                    decision.slice(),
                    table.slice(),
                    segments.first,
                    count,
                    coefficients,
                    is_decided,
                    call.team,
                );
            },
        )
    });
}

/// Counts a step for the average of each part, with or without a gradient.
pub(super) fn tick<'a>(clocks: Clocks<'a>, steering: Steering<'a>) -> Launch<'a> {
    let limits = clocks.factors.device().limits();
    let vectors = limits.vectors(false);
    let count = clocks.parts;
    let jobs = count.div_ceil(limits.team(vectors, Work::Measure).units);
    let shape = limits.shape(vectors, Work::Measure, jobs, count, AddressType::U32);
    let bindings = [
        Binding::updates([clocks.factors]),
        Binding::reads([steering.controls]),
        Binding::reads([steering.decision]),
    ];
    // SAFETY: each of the slab's parts has its factors, and among them the offset of its controls.
    unsafe {
        Launch::new(
            shape,
            bindings,
            steering.is_decided,
            move |call, [factors, controls, decision], is_decided| {
                let count = call.jobs(count);
                kernels::average::tick::launch_unchecked(
                    call.client,
                    call.cubes,
                    call.units,
                    factors.slice(),
                    controls.slice(),
                    decision.slice(),
                    count,
                    clocks.stride,
                    is_decided,
                    call.team,
                );
            },
        )
    }
}
