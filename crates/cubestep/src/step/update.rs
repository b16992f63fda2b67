//! The launch of the update, which every rule ends in.

use std::any::TypeId;

use cubestep_kernels::rules::Update;
use cubestep_kernels::step::update::update_many;
use cubestep_kernels::tile::table::TilesLaunch;

use super::pass::TilePass;
use super::slab::SlabOperands;
use crate::plan::limits::Work;
use crate::runtime::launch::{Access, Binding, Launch, call_kernel};

/// Updates the weights and the state of each part that has a gradient.
pub(super) fn update<'a, U: Update>(step: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
    for batch in step.own_batches() {
        launches.push(launch::<U>(step, TilePass::updating(step, batch)));
    }
}

pub(super) fn launch<'a, U: Update>(step: &SlabOperands<'a>, pass: TilePass<'a>) -> Launch<'a> {
    let TilePass { batch, tiles, bindings, formats, route } = pass;
    let shape = step.batches.shape(batch, tiles.len(), Work::UpdateMany);
    let constants = (TypeId::of::<U>(), step.coefficients, formats, route);
    let [weights, state, extras, grads, factors, table] = bindings;
    let needs_witness = [&weights, &state, &extras].iter().all(|own| own.has_no_slots());
    let witness = Binding::planned(Access::Write, needs_witness.then_some(None));
    // SAFETY: the table was planned from the offsets and lengths of these weights, of their places in this slab and
    // in the scratch and work memory, and of these gradients. No two parts overlap, and no gradient overlaps a part.
    unsafe {
        Launch::new(
            shape,
            [weights, state, extras, witness, grads, factors, table],
            constants,
            move |call,
                  [weights, state, extras, witness, grads, factors, table],
                  (_, coefficients, formats, route)| {
                let tiles = TilesLaunch::new(tiles.start, call.jobs(tiles.len()));
                call_kernel!(
                    call,
                    update_many::launch_unchecked::<U>,
                    call.lanes,
                    weights.words(),
                    state.words(),
                    extras.words(),
                    witness.words(),
                    grads.words(),
                    factors.slice(),
                    table.slice(),
                    tiles,
                    coefficients,
                    formats,
                    route,
                    call.team,
                );
            },
        )
    }
}
