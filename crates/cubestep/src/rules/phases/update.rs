//! The two phases that every rule has: advance and update.

use std::any::TypeId;
use std::ops::Range;

use cubecl::prelude::*;
use cubestep_kernels::number::format::Format;
use cubestep_kernels::rules::Update;
use cubestep_kernels::step::advance::advance;
use cubestep_kernels::step::update::{Route, update_many};
use cubestep_kernels::step::update_tile::Formats;
use cubestep_kernels::tile::lines::LineKind;
use cubestep_kernels::tile::state::StateFormat;
use cubestep_kernels::tile::table::TilesLaunch;
use cubestep_kernels::tile::walk::Team;
use cubestep_kernels::tile::words::WordsLaunch;

use super::step::SlabStep;
use crate::plan::batch::Batch;
use crate::plan::limits::Work;
use crate::runtime::Buffer;
use crate::runtime::launch::{Access, Binding, Launch};

pub(super) fn advance_phase<'a, U: Update>(step: &SlabStep<'a>, launches: &mut Vec<Launch<'a>>) {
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
                advance::launch_unchecked::<U>(
                    call.client,
                    call.cubes,
                    call.units,
                    call.address,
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

pub(super) fn update_phase<'a, U: Update>(step: &SlabStep<'a>, launches: &mut Vec<Launch<'a>>) {
    let pass = TilePass::update::<U>();
    launches.extend(step.own_batches().iter().map(|batch| pass.direct(step, batch)));
}

/// The launch function of [`update_many`], or of a kernel with the same arguments.
type TileKernel = unsafe fn(
    &Client,
    CubeCount,
    CubeDim,
    AddressType,
    usize,
    WordsLaunch,
    WordsLaunch,
    WordsLaunch,
    WordsLaunch,
    BufferArg,
    BufferArg,
    TilesLaunch,
    usize,
    Formats,
    Route,
    Team,
);

/// A kernel that goes over the tiles of a batch.
#[derive(Clone, Copy)]
pub(super) struct TilePass {
    pub kernel: TileKernel,
    /// The rule and this flag tell one kernel from another.
    pub rule: TypeId,
    pub is_survey: bool,
}

impl TilePass {
    pub fn update<U: Update>() -> Self {
        Self {
            kernel: update_many::launch_unchecked::<U>,
            rule: TypeId::of::<U>(),
            is_survey: false,
        }
    }

    /// The pass over the weights, the state and the gradients.
    pub fn direct<'a>(self, step: &SlabStep<'a>, batch: &'a Batch) -> Launch<'a> {
        // How the lines were summed makes no difference here, and must not make another variant.
        let kind = batch.key.lines.map(|kind| LineKind { by_units: false, ..kind });
        let route = kind.map_or(Route::Direct, Route::WithLines);
        let lines = &step.lines[..kind.map_or(0, |kind| kind.state_arrays)];
        let scratch = step.scratch.filter(|_| self.is_survey || kind.is_some());
        let arrays = [
            weights_of(step, batch),
            Binding::updates(step.state.iter().copied()),
            Binding::updates(step.copies.iter().chain(lines).copied().chain(scratch)),
            match batch.key.shares_slots {
                true => Binding::same_as_first(batch.weights.len()),
                false => step.allocations.bind(Access::Read, batch.grads()),
            },
        ];
        self.launch(step, batch, batch.tiles.clone(), arrays, batch.key.formats, route)
    }

    /// The pass over `tiles` of the batch that updates the state, and writes the rule's result to `work`.
    pub fn into_work<'a>(
        self,
        step: &SlabStep<'a>,
        batch: &'a Batch,
        tiles: Range<usize>,
        work: &'a Buffer,
    ) -> Launch<'a> {
        let arrays = [
            Binding::updates([work]),
            Binding::updates(step.state.iter().copied()),
            Binding::updates(None),
            step.allocations.bind(Access::Read, batch.grads()),
        ];
        let formats = Formats {
            weights: work_format(batch),
            master: false,
            average: false,
            ..batch.key.formats
        };
        self.launch(step, batch, tiles, arrays, formats, Route::IntoWork)
    }

    /// The pass over `tiles` of the batch that updates the weights, with `work` for their gradients.
    pub fn out_of_work<'a>(
        self,
        step: &SlabStep<'a>,
        batch: &'a Batch,
        tiles: Range<usize>,
        work: &'a Buffer,
    ) -> Launch<'a> {
        let arrays = [
            weights_of(step, batch),
            Binding::updates(None),
            Binding::updates(step.copies.iter().copied()),
            Binding::reads([work]),
        ];
        let formats =
            Formats { grad: work_format(batch), state: StateFormat::F32, ..batch.key.formats };
        self.launch(step, batch, tiles, arrays, formats, Route::FromWork)
    }

    fn launch<'a>(
        self,
        step: &SlabStep<'a>,
        batch: &'a Batch,
        tiles: Range<usize>,
        [weights, state, extras, grads]: [Binding<'a>; 4],
        formats: Formats,
        route: Route,
    ) -> Launch<'a> {
        let bindings = [
            weights,
            state,
            extras,
            grads,
            Binding::reads([step.factors]),
            Binding::reads([step.table]),
        ];
        let work = if self.is_survey { Work::MeasureMany } else { Work::UpdateMany };
        // SAFETY: the table was planned from the offsets and lengths of these weights, of their places in this slab and
        // in the scratch and work memory, and of these gradients. No two parts overlap, and no gradient overlaps a part.
        unsafe {
            Launch::new(
                step.batches.shape(batch, tiles.len(), work),
                bindings,
                (self.rule, self.is_survey, step.coefficients, formats, route),
                move |call,
                      [weights, state, extras, grads, factors, table],
                      (_, _, coefficients, formats, route)| {
                    let tiles = TilesLaunch::new(tiles.start, call.jobs(tiles.len()));
                    (self.kernel)(
                        call.client,
                        call.cubes,
                        call.units,
                        call.address,
                        call.lanes,
                        weights.words(),
                        state.words(),
                        extras.words(),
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
}

fn weights_of<'a>(step: &SlabStep<'a>, batch: &Batch) -> Binding<'a> {
    step.allocations.bind(Access::Update, &batch.weights).atomic(batch.key.ragged)
}

fn work_format(batch: &Batch) -> Format {
    if batch.key.has_halves() { Format::F16 } else { Format::F32 }
}
