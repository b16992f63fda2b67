//! The launch of the update, which every rule ends in.

use std::any::TypeId;

use cubestep_kernels::rules::Update;
use cubestep_kernels::step::update::update_many;

use super::paging::{Pass, Share};
use super::pass::TilePass;
use super::slab::SlabOperands;
use crate::plan::limits::Work;
use crate::runtime::launch::{Access, Binding, Launch, call_kernel};
use crate::tensor::state::Role;

/// Updates the weights and the state of each part that has a gradient.
pub(super) fn update<'a, U: Update>(step: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
    for batch in step.own_batches() {
        push::<U>(step, TilePass::updating(step, batch), launches);
    }
}

pub(super) fn push<'a, U: Update>(
    step: &SlabOperands<'a>,
    pass: TilePass<'a>,
    launches: &mut Vec<Launch<'a>>,
) {
    let TilePass { batch, tiles, bindings, formats, route } = pass;
    let constants = (TypeId::of::<U>(), step.coefficients, formats, route);
    let [weights, state, extras, grads, factors, table] = bindings;
    let needs_witness = [&weights, &state, &extras].iter().all(|own| own.has_no_slots());
    let witness = Binding::planned(Access::Write, needs_witness.then_some(None));
    let bindings = [weights, state, extras, witness, grads, factors, table];
    let writes = |role| role != Role::Rule || formats.stores_state;
    let work = if batch.key.lines.is_some() { Work::UpdateFactored } else { Work::UpdateMany };
    // SAFETY: the table was planned from the offsets and lengths of these weights, of their places in this slab and
    // in the scratch and work memory, and of these gradients. No two parts overlap, and no gradient overlaps a part.
    // A window holds all that its share touches.
    let launch = |share: Share, bindings| unsafe {
        Launch::new(
            step.batches.shape(batch, share.count, work),
            bindings,
            constants,
            move |call,
                  [weights, state, extras, witness, grads, factors, table],
                  (_, coefficients, formats, route)| {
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
