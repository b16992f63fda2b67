//! The launches that move the averages of the parts that have no gradient.

use cubestep_kernels::step::idle as kernels;

use super::paging::{HostArrays, Pass, Share};
use crate::plan::batch::{AdvanceBatch, Batch, Batches};
use crate::plan::limits::Work;
use crate::runtime::Buffer;
use crate::runtime::launch::{Access, Allocations, Binding, Launch, call_kernel};
use crate::tensor::state::Role;

/// The buffers that a step has for one slab's idle parts.
pub(crate) struct IdleOperands<'a> {
    pub batches: &'a Batches,
    pub segments: &'a AdvanceBatch,
    pub table: &'a Buffer,
    pub allocations: Allocations<'a>,
    pub controls: &'a Buffer,
    /// Any master copy, and then the average.
    pub copies: Vec<&'a Buffer>,
    pub host: Option<HostArrays<'a>>,
    pub factors: &'a Buffer,
    /// The words that each part has among the factors.
    pub stride: usize,
}

pub(super) fn move_averages<'a>(slab: &IdleOperands<'a>, launches: &mut Vec<Launch<'a>>) {
    launches.push(take_debts(slab));
    for batch in &slab.batches.list[slab.segments.batches.clone()] {
        push_pass(slab, batch, launches);
    }
}

fn take_debts<'a>(slab: &IdleOperands<'a>) -> Launch<'a> {
    let IdleOperands { segments, stride, .. } = *slab;
    let bindings = [
        Binding::updates([slab.factors]),
        Binding::reads([slab.controls]),
        Binding::reads([slab.table]),
    ];
    // SAFETY: the table lists each segment once, with its index in this slab.
    unsafe {
        Launch::new(
            slab.batches.advance_shape(segments),
            bindings,
            (),
            move |call, [factors, controls, table], ()| {
                call_kernel!(
                    call,
                    kernels::take_debts::launch_unchecked,
                    factors.slice(),
                    controls.slice(),
                    table.slice(),
                    segments.first,
                    call.jobs(segments.count),
                    stride,
                    call.team,
                );
            },
        )
    }
}

fn push_pass<'a>(slab: &IdleOperands<'a>, batch: &'a Batch, launches: &mut Vec<Launch<'a>>) {
    let stride = slab.stride;
    let bindings = [
        Binding::updates(slab.copies.iter().copied()),
        slab.allocations.bind(Access::Read, &batch.weights),
        Binding::reads([slab.factors]),
        Binding::reads([slab.table]),
    ];
    // SAFETY: the table was planned from the offsets and lengths of these weights, and of their places in this slab.
    // A window holds all that its share touches.
    let launch = |share: Share, bindings| unsafe {
        Launch::new(
            slab.batches.shape(batch, share.count, Work::UpdateMany),
            bindings,
            batch.key.formats,
            move |call, [copies, weights, factors, table], formats| {
                call_kernel!(
                    call,
                    kernels::move_averages::launch_unchecked,
                    call.lanes,
                    copies.words(),
                    weights.words(),
                    factors.slice(),
                    table.slice(),
                    share.tiles(&call),
                    share.stretch(),
                    stride,
                    formats,
                    call.team,
                );
            },
        )
    };
    let pass = Pass { batch, tiles: batch.tiles.clone(), bindings, host: slab.host };
    pass.push(|role| role == Role::Average, launches, launch);
}
