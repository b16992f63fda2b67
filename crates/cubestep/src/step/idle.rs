//! The launches that move the averages of the parts that have no gradient.

use cubestep_kernels::step::idle as kernels;
use cubestep_kernels::tile::table::TilesLaunch;

use crate::plan::batch::{AdvanceBatch, Batch, Batches};
use crate::plan::limits::Work;
use crate::runtime::Buffer;
use crate::runtime::launch::{Access, Allocations, Binding, Launch, call_kernel};

/// The buffers that a step has for one slab's idle parts.
pub(crate) struct IdleOperands<'a> {
    pub batches: &'a Batches,
    pub segments: &'a AdvanceBatch,
    pub table: &'a Buffer,
    pub allocations: Allocations<'a>,
    pub controls: &'a Buffer,
    /// Any master copy, and then the average.
    pub copies: Vec<&'a Buffer>,
    pub factors: &'a Buffer,
    /// The words that each part has among the factors.
    pub stride: usize,
}

pub(super) fn move_averages<'a>(slab: &IdleOperands<'a>, launches: &mut Vec<Launch<'a>>) {
    launches.push(take_debts(slab));
    for batch in &slab.batches.list[slab.segments.batches.clone()] {
        launches.push(pass(slab, batch));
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

fn pass<'a>(slab: &IdleOperands<'a>, batch: &'a Batch) -> Launch<'a> {
    let stride = slab.stride;
    let bindings = [
        Binding::updates(slab.copies.iter().copied()),
        slab.allocations.bind(Access::Read, &batch.weights),
        Binding::reads([slab.factors]),
        Binding::reads([slab.table]),
    ];
    // SAFETY: the table was planned from the offsets and lengths of these weights, and of their places in this slab.
    unsafe {
        Launch::new(
            slab.batches.shape(batch, batch.tiles.len(), Work::UpdateMany),
            bindings,
            batch.key.formats,
            move |call, [copies, weights, factors, table], formats| {
                let tiles = TilesLaunch::new(batch.tiles.start, call.jobs(batch.tiles.len()));
                call_kernel!(
                    call,
                    kernels::move_averages::launch_unchecked,
                    call.lanes,
                    copies.words(),
                    weights.words(),
                    factors.slice(),
                    table.slice(),
                    tiles,
                    stride,
                    formats,
                    call.team,
                );
            },
        )
    }
}
