//! The phases that look at whole tensors: lines, survey and conclusion.

use std::any::TypeId;

use cubestep_kernels::rules::{Factored, Survey};
use cubestep_kernels::step::lines::{advance_lines, mean_of_rows, sum_panels, terms_of_rows};
use cubestep_kernels::step::survey::{conclude, survey_many};
use cubestep_kernels::tile::table::{RecordsLaunch, TilesLaunch};

use super::step::SlabStep;
use super::update::TilePass;
use crate::plan::batch::{AdvanceBatch, Batch};
use crate::runtime::launch::{Access, Binding, Call, Launch};

fn records(segments: &AdvanceBatch, call: &Call) -> RecordsLaunch {
    RecordsLaunch::new(segments.first_record, call.jobs(segments.count))
}

pub(super) fn survey_phase<'a, U: Survey>(step: &SlabStep<'a>, launches: &mut Vec<Launch<'a>>) {
    let pass = TilePass {
        kernel: survey_many::launch_unchecked::<U>,
        rule: TypeId::of::<U>(),
        is_survey: true,
    };
    launches.extend(step.own_batches().iter().map(|batch| pass.direct(step, batch)));
}

pub(super) fn conclude_phase<'a, U: Survey>(step: &SlabStep<'a>, launches: &mut Vec<Launch<'a>>) {
    let segments = step.segments;
    let bindings = [
        Binding::updates([step.factors]),
        Binding::reads(step.scratch),
        Binding::reads([step.table]),
    ];
    // SAFETY: each of these records names a part of this slab, and each record of its tensor has sums in the scratch
    // memory.
    launches.push(unsafe {
        Launch::new(
            step.batches.slab_shape(segments, 1),
            bindings,
            (TypeId::of::<U>(), step.coefficients),
            move |call, [factors, scratch, table], (_, coefficients)| {
                let records = records(segments, &call);
                conclude::launch_unchecked::<U>(
                    call.client,
                    call.cubes,
                    call.units,
                    call.address,
                    factors.slice(),
                    scratch.slice(),
                    table.slice(),
                    records,
                    coefficients,
                    call.team,
                );
            },
        )
    });
}

/// Moves on the state for rows and columns, if the slab's tensors have any.
pub(super) fn lines_phase<'a, U: Factored>(step: &SlabStep<'a>, launches: &mut Vec<Launch<'a>>) {
    if step.lines.is_empty() {
        return;
    }
    launches.extend(step.own_batches().iter().map(|batch| panels(step, batch)));
    let (segments, each) = (step.segments, step.batches.jobs_for_lines(step.segments));
    let shape = step.batches.slab_shape(segments, each);
    let bindings = [
        Binding::updates(step.scratch),
        Binding::updates(step.lines.iter().copied()),
        Binding::reads([step.factors]),
        Binding::reads([step.table]),
    ];
    // SAFETY: each record has its tensor's shape, and its places in these arrays and in the scratch memory.
    launches.push(unsafe {
        Launch::new(
            shape,
            bindings,
            (TypeId::of::<U>(), step.coefficients),
            move |call, [scratch, state, factors, table], (_, coefficients)| {
                let records = records(segments, &call);
                advance_lines::launch_unchecked::<U>(
                    call.client,
                    call.cubes,
                    call.units,
                    call.address,
                    scratch.slice(),
                    state.words(),
                    factors.slice(),
                    table.slice(),
                    records,
                    each,
                    coefficients,
                    call.team,
                );
            },
        )
    });
    let bindings = [Binding::updates(step.scratch), Binding::reads([step.table])];
    // SAFETY: as above.
    launches.push(unsafe {
        Launch::new(shape, bindings, (), move |call, [scratch, table], ()| {
            let records = records(segments, &call);
            mean_of_rows::launch_unchecked(
                call.client,
                call.cubes,
                call.units,
                call.address,
                scratch.slice(),
                table.slice(),
                records,
                each,
                call.team,
            );
        })
    });
    let bindings = [
        Binding::updates(step.scratch),
        Binding::reads([step.factors]),
        Binding::reads([step.table]),
    ];
    // SAFETY: as above.
    launches.push(unsafe {
        Launch::new(
            shape,
            bindings,
            (TypeId::of::<U>(), step.coefficients),
            move |call, [scratch, factors, table], (_, coefficients)| {
                let records = records(segments, &call);
                terms_of_rows::launch_unchecked::<U>(
                    call.client,
                    call.cubes,
                    call.units,
                    call.address,
                    scratch.slice(),
                    factors.slice(),
                    table.slice(),
                    records,
                    each,
                    coefficients,
                    call.team,
                );
            },
        )
    });
}

fn panels<'a>(step: &SlabStep<'a>, batch: &'a Batch) -> Launch<'a> {
    let bindings = [
        Binding::updates(step.scratch),
        step.allocations.bind(Access::Read, batch.grads()),
        Binding::reads([step.factors]),
        Binding::reads([step.table]),
    ];
    // SAFETY: the table was planned from these gradients, and from each tensor's shape and place in the scratch memory.
    unsafe {
        Launch::new(
            step.batches.panels_shape(batch),
            bindings,
            (step.coefficients, batch.key.formats.grad),
            move |call, [scratch, grads, factors, table], (coefficients, format)| {
                let tiles = TilesLaunch::new(batch.tiles.start, call.jobs(batch.tiles.len()));
                sum_panels::launch_unchecked(
                    call.client,
                    call.cubes,
                    call.units,
                    call.address,
                    scratch.slice(),
                    grads.words(),
                    factors.slice(),
                    table.slice(),
                    tiles,
                    coefficients,
                    format,
                    call.team,
                );
            },
        )
    }
}
