//! The phases of a step that a rule supplies, as launches of its kernels.

use std::any::TypeId;

use cubestep_kernels::rules::Update;
use cubestep_kernels::rules::accumulate::Accumulate;
use cubestep_kernels::step::advance::advance;
use cubestep_kernels::step::update::update_many;
use cubestep_kernels::tile::table::TilesLaunch;

use crate::plan::batch::{AdvanceBatch, Batches};
use crate::plan::limits::Work;
use crate::plan::slots::SlotList;
use crate::runtime::Buffer;
use crate::runtime::launch::{Access, Binding, Launch};

/// Appends the launches of one phase, for the segments of one slab.
pub(crate) type RulePhase = for<'a> fn(&SlabStep<'a>, &mut Vec<Launch<'a>>);

/// The kernels of one rule.
#[derive(Clone, Copy)]
pub(crate) struct RuleKernels {
    /// Tensors can share a launch only if their rules have the same id.
    pub id: TypeId,
    /// The phases that follow the decision, in order.
    pub phases: &'static [RulePhase],
}

impl RuleKernels {
    pub fn element_wise<U: Update>() -> Self {
        Self { id: TypeId::of::<U>(), phases: &[advance_phase::<U>, update_phase::<U>] }
    }

    /// Adds gradients to the weights. Its factors never change, so it has nothing to advance.
    pub fn accumulate() -> Self {
        Self { id: TypeId::of::<Accumulate>(), phases: &[update_phase::<Accumulate>] }
    }
}

/// A view of each allocation that a step's weights and gradients lie in, as its plan numbers them.
#[derive(Clone, Copy)]
pub(crate) struct Allocations<'a> {
    /// The allocations of the weights that the optimizer keeps between steps. They come first.
    pub kept: &'a [Buffer],
    pub given: &'a [Buffer],
}

impl<'a> Allocations<'a> {
    pub fn bind(self, access: Access, slots: &SlotList) -> Binding<'a> {
        let view = |number: usize| {
            self.kept.get(number).unwrap_or_else(|| &self.given[number - self.kept.len()])
        };
        Binding::planned(access, slots.iter().map(|slot| slot.map(view)))
    }
}

/// The host's settings and the device's decision.
#[derive(Clone, Copy)]
pub(crate) struct Steering<'a> {
    pub controls: &'a Buffer,
    pub decision: &'a Buffer,
    /// Whether `decision` is of this step.
    pub is_decided: bool,
}

/// All that a rule's phases can reach.
pub(crate) struct SlabStep<'a> {
    pub batches: &'a Batches,
    pub segments: &'a AdvanceBatch,
    pub table: &'a Buffer,
    pub allocations: Allocations<'a>,
    pub steering: Option<Steering<'a>>,
    pub state: Vec<&'a Buffer>,
    pub master: Option<&'a Buffer>,
    pub steps: &'a Buffer,
    pub factors: &'a Buffer,
    pub coefficients: usize,
}

fn advance_phase<'a, U: Update>(step: &SlabStep<'a>, launches: &mut Vec<Launch<'a>>) {
    let (Some(steering), segments) = (step.steering, step.segments) else { return };
    let bindings = [
        Binding::updates([step.steps]),
        Binding::updates([step.factors]),
        Binding::reads([steering.controls]),
        Binding::reads([steering.decision]),
        Binding::reads([step.table]),
    ];
    // SAFETY: the table lists each segment once, with an index in this slab, and with the offset among the
    // controls of a group that has the slab's number of coefficients.
    launches.push(unsafe {
        Launch::new(
            step.batches.advance_shape(segments),
            bindings,
            (TypeId::of::<U>(), step.coefficients, steering.is_decided),
            move |call,
                  [steps, factors, controls, decision, table],
                  (_, coefficients, is_decided)| {
                let count = call.jobs(segments.count);
                advance::launch_unchecked::<U>(
                    call.client,
                    call.cubes,
                    call.units,
                    call.address,
                    steps.slice(),
                    factors.slice(),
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

fn update_phase<'a, U: Update>(step: &SlabStep<'a>, launches: &mut Vec<Launch<'a>>) {
    for batch in &step.batches.list[step.segments.batches.clone()] {
        let bindings = [
            step.allocations.bind(Access::Update, &batch.weights).atomic(batch.key.ragged),
            Binding::updates(step.state.iter().copied()),
            Binding::updates(step.master),
            match batch.key.shares_slots {
                true => Binding::same_as_first(batch.weights.len()),
                false => step.allocations.bind(Access::Read, batch.grads()),
            },
            Binding::reads([step.factors]),
            Binding::reads([step.table]),
        ];
        // SAFETY: the table was planned from the offsets and lengths of these weights, of their places in
        // this slab, and of these gradients. No two parts overlap, and no gradient overlaps a part.
        launches.push(unsafe {
            Launch::new(
                step.batches.shape(batch, Work::UpdateMany),
                bindings,
                (TypeId::of::<U>(), step.coefficients, batch.key.formats),
                move |call,
                      [weights, state, master, grads, factors, table],
                      (_, coefficients, formats)| {
                    let tiles = TilesLaunch::new(batch.tiles.start, call.jobs(batch.tiles.len()));
                    update_many::launch_unchecked::<U>(
                        call.client,
                        call.cubes,
                        call.units,
                        call.address,
                        call.lanes,
                        weights.words(),
                        state.words(),
                        master.words(),
                        grads.words(),
                        factors.slice(),
                        table.slice(),
                        tiles,
                        coefficients,
                        formats,
                        call.team,
                    );
                },
            )
        });
    }
}
