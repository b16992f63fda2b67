//! The phases that look at whole tensors: survey and conclusion.

use std::any::TypeId;

use cubestep_kernels::rules::Survey;
use cubestep_kernels::step::survey as kernels;
use cubestep_kernels::tile::table::RecordsLaunch;

use super::paging::{Pass, Share};
use super::pass::TilePass;
use super::slab::SlabOperands;
use crate::plan::limits::Work;
use crate::runtime::launch::{Binding, Launch, call_kernel};
use crate::tensor::state::Role;

/// Sums the two terms of each tile.
pub(super) fn survey<'a, U: Survey>(step: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
    for batch in step.own_batches().iter().filter(|batch| !batch.key.is_staged()) {
        push::<U>(step, TilePass::surveying(step, batch), launches);
    }
}

pub(super) fn push<'a, U: Survey>(
    step: &SlabOperands<'a>,
    pass: TilePass<'a>,
    launches: &mut Vec<Launch<'a>>,
) {
    let TilePass { batch, tiles, bindings, formats, route } = pass;
    let constants = (TypeId::of::<U>(), step.coefficients, formats, route);
    let writes = |role| role == Role::Rule && formats.stores_state;
    let work = if batch.key.lines.is_some() { Work::SurveyFactored } else { Work::Survey };
    // SAFETY: the table was planned from the offsets and lengths of these weights, of their places in this slab and
    // in the scratch and work memory, and of these gradients. No two parts overlap, and no gradient overlaps a part.
    // A window holds all that its share touches.
    let launch = |share: Share, bindings| unsafe {
        Launch::new(
            step.batches.shape(batch, share.count, work),
            bindings,
            constants,
            move |call,
                  [weights, state, extras, grads, factors, table],
                  (_, coefficients, formats, route)| {
                call_kernel!(
                    call,
                    kernels::survey_many::launch_unchecked::<U>,
                    call.lanes,
                    weights.words(),
                    state.words(),
                    extras.words(),
                    grads.words(),
                    factors.slice(),
                    table.slice(),
                    share.tiles(&call),
                    share.stretch(),
                    coefficients,
                    formats,
                    route,
                    call.team,
                );
            },
        )
    };
    Pass { batch, tiles, bindings, host: step.host }.push(writes, launches, launch);
}

/// Adds up each tensor's sums, and lets the rule put their norms into the factors.
pub(super) fn conclude<'a, U: Survey>(step: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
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
            step.batches.records_shape(segments.count, 1),
            bindings,
            (TypeId::of::<U>(), step.coefficients),
            move |call, [factors, scratch, table], (_, coefficients)| {
                let records = RecordsLaunch::new(segments.first_record, call.jobs(segments.count));
                call_kernel!(
                    call,
                    kernels::conclude::launch_unchecked::<U>,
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
