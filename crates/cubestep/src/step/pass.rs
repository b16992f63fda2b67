//! What a pass over the tiles of a batch reads and writes.

use std::ops::Range;

use cubestep_kernels::number::format::Format;
use cubestep_kernels::step::update::Route;
use cubestep_kernels::step::update_tile::Formats;
use cubestep_kernels::tile::lines::LineKind;
use cubestep_kernels::tile::master::Master;
use cubestep_kernels::tile::state::StateFormat;

use super::slab::SlabOperands;
use crate::plan::batch::Batch;
use crate::plan::slots::Slots;
use crate::runtime::Buffer;
use crate::runtime::launch::{Access, Binding};

/// The arguments of an update or of a survey.
pub(super) struct TilePass<'a> {
    pub batch: &'a Batch,
    pub tiles: Range<usize>,
    /// The weights, the state, any further arrays, the gradients, the factors and the table.
    pub bindings: [Binding<'a>; 6],
    pub formats: Formats,
    pub route: Route,
}

impl<'a> TilePass<'a> {
    /// The pass from the gradients to the weights and the state.
    pub fn updating(step: &SlabOperands<'a>, batch: &'a Batch) -> Self {
        // The scratch memory has the terms of the lines.
        Self::direct(step, batch, step.scratch.filter(|_| batch.key.lines.is_some()))
    }

    /// The pass that reads the same arrays, and writes its sums to the scratch memory.
    pub fn surveying(step: &SlabOperands<'a>, batch: &'a Batch) -> Self {
        let formats = Formats { stores_state: false, ..batch.key.formats };
        Self { formats, ..Self::direct(step, batch, step.scratch) }
    }

    fn direct(step: &SlabOperands<'a>, batch: &'a Batch, scratch: Option<&'a Buffer>) -> Self {
        // How the lines were summed makes no difference here, and must not make another variant.
        let kind = batch.key.lines.map(|kind| LineKind { by_units: false, ..kind });
        let route = kind.map_or(Route::Direct, Route::WithLines);
        let lines = &step.lines[..kind.map_or(0, |kind| kind.state_arrays)];
        let bindings = [
            weights_of(step, batch),
            Binding::updates(step.state.iter().copied()),
            Binding::updates(step.copies.iter().chain(lines).copied().chain(scratch)),
            match batch.grads() {
                Slots::Bound(shared) if batch.key.shares_slots => {
                    Binding::same_as_first(shared.len())
                }
                grads => step.allocations.bind(Access::Read, grads),
            },
            Binding::reads([step.factors]),
            Binding::reads([step.table]),
        ];
        Self { batch, tiles: batch.tiles.clone(), bindings, formats: batch.key.formats, route }
    }

    /// The pass over `tiles` that updates the state, and writes the rule's result to `work`.
    pub fn to_work(
        step: &SlabOperands<'a>,
        batch: &'a Batch,
        tiles: Range<usize>,
        work: &'a Buffer,
    ) -> Self {
        let bindings = [
            Binding::updates([work]),
            Binding::updates(step.state.iter().copied()),
            Binding::updates(None),
            step.allocations.bind(Access::Read, batch.grads()),
            Binding::reads([step.factors]),
            Binding::reads([step.table]),
        ];
        let formats = Formats {
            weights: work_format(batch),
            master: Master::None,
            average: false,
            ..batch.key.formats
        };
        Self { batch, tiles, bindings, formats, route: Route::IntoWork }
    }

    /// The pass over `tiles` that updates the weights, with `work` for their gradients.
    pub fn out_of_work(
        step: &SlabOperands<'a>,
        batch: &'a Batch,
        tiles: Range<usize>,
        work: &'a Buffer,
    ) -> Self {
        let bindings = [
            weights_of(step, batch),
            Binding::updates(None),
            Binding::updates(step.copies.iter().copied()),
            Binding::reads([work]),
            Binding::reads([step.factors]),
            Binding::reads([step.table]),
        ];
        let formats =
            Formats { grad: work_format(batch), state: StateFormat::F32, ..batch.key.formats };
        Self { batch, tiles, bindings, formats, route: Route::FromWork }
    }
}

fn weights_of<'a>(step: &SlabOperands<'a>, batch: &Batch) -> Binding<'a> {
    step.allocations.bind(Access::Update, &batch.weights).atomic(batch.key.ragged)
}

fn work_format(batch: &Batch) -> Format {
    if batch.key.has_halves() { Format::F16 } else { Format::F32 }
}
