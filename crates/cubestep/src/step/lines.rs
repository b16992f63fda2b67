//! The phases of a rule with state for each row and each column.

use std::any::TypeId;

use cubestep_kernels::rules::Factored;
use cubestep_kernels::step::lines::advance::{advance_lines, mean_of_rows, terms_of_lines};
use cubestep_kernels::step::lines::state::FromLineState;
use cubestep_kernels::step::lines::sums::{sum_panels, sum_pieces};
use cubestep_kernels::tile::lines::{LineKind, PANEL_TILES};
use cubestep_kernels::tile::table::{RecordsLaunch, TilesLaunch, field};

use super::pass::TilePass;
use super::slab::SlabOperands;
use super::{survey, update};
use crate::plan::batch::Batch;
use crate::plan::limits::{LaunchShape, Work};
use crate::runtime::launch::{Access, Binding, Call, Launch, call_kernel};

/// Moves on the state for rows and columns, if the slab's tensors have any.
pub(super) fn advance<'a, U: Factored>(step: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
    for batches in step.own_batches().chunk_by(|a, b| a.key.lines == b.key.lines) {
        let Some(kind) = batches[0].key.lines else { continue };
        for batch in batches {
            if kind.by_units {
                launches.push(pieces::<U>(step, batch, kind));
            } else {
                launches.push(panels(step, batch));
            }
        }
        let segments = SegmentsOfKind::new(batches, kind);
        if kind.keeps_sums() {
            launches.push(segments.advance::<U>(step));
        }
        if kind.keeps_means() {
            launches.push(segments.means(step));
        }
        if kind.keeps_terms() {
            launches.push(segments.terms::<U>(step));
        }
    }
}

fn reads_state(batch: &Batch) -> bool {
    batch.key.lines.is_some_and(|kind| !kind.keeps_terms())
}

pub(super) fn survey<'a, U: Factored>(step: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
    for batch in step.own_batches() {
        let pass = TilePass::surveying(step, batch);
        match reads_state(batch) {
            true => survey::push::<FromLineState<U>>(step, pass, launches),
            false => survey::push::<U>(step, pass, launches),
        }
    }
}

pub(super) fn update<'a, U: Factored>(step: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
    for batch in step.own_batches() {
        let pass = TilePass::updating(step, batch);
        match reads_state(batch) {
            true => update::push::<FromLineState<U>>(step, pass, launches),
            false => update::push::<U>(step, pass, launches),
        }
    }
}

fn panels<'a>(step: &SlabOperands<'a>, batch: &'a Batch) -> Launch<'a> {
    let bindings = [
        Binding::updates(step.scratch),
        step.allocations.bind(Access::Read, batch.grads()),
        Binding::reads([step.factors]),
        Binding::reads([step.table]),
    ];
    // SAFETY: the table was planned from these gradients, and from each tensor's shape and place in
    // the scratch memory.
    unsafe {
        Launch::new(
            step.batches.panels_shape(batch),
            bindings,
            (step.coefficients, batch.key.formats.grad),
            move |call, [scratch, grads, factors, table], (coefficients, format)| {
                let tiles = TilesLaunch::new(batch.tiles.start, call.jobs(batch.tiles.len()));
                call_kernel!(
                    call,
                    sum_panels::launch_unchecked,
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

fn pieces<'a, U: Factored>(
    step: &SlabOperands<'a>,
    batch: &'a Batch,
    kind: LineKind,
) -> Launch<'a> {
    let bindings = [
        Binding::updates(step.scratch),
        Binding::updates(step.lines.iter().copied()),
        step.allocations.bind(Access::Read, batch.grads()),
        Binding::reads([step.factors]),
        Binding::reads([step.table]),
    ];
    // SAFETY: as in `panels`. Each tensor's shape is of this kind, and its record has its places in
    // the arrays of state.
    unsafe {
        Launch::new(
            step.batches.shape(batch, batch.tiles.len(), Work::Rows),
            bindings,
            (TypeId::of::<U>(), step.coefficients, batch.key.formats.grad, kind),
            move |call,
                  [scratch, state, grads, factors, table],
                  (_, coefficients, format, kind)| {
                let tiles = TilesLaunch::new(batch.tiles.start, call.jobs(batch.tiles.len()));
                call_kernel!(
                    call,
                    sum_pieces::launch_unchecked::<U>,
                    scratch.slice(),
                    state.words(),
                    grads.words(),
                    factors.slice(),
                    table.slice(),
                    tiles,
                    coefficients,
                    format,
                    kind,
                    call.team,
                );
            },
        )
    }
}

fn bindings_of_state<'a>(step: &SlabOperands<'a>) -> [Binding<'a>; 4] {
    [
        Binding::updates(step.scratch),
        Binding::updates(step.lines.iter().copied()),
        Binding::reads([step.factors]),
        Binding::reads([step.table]),
    ]
}

/// The segments of a slab whose lines are of one kind. Their records lie together in the table.
#[derive(Clone, Copy)]
struct SegmentsOfKind {
    kind: LineKind,
    first_record: usize,
    count: usize,
    /// The jobs that share the lines of each segment.
    jobs_each: usize,
}

impl SegmentsOfKind {
    fn new(batches: &[Batch], kind: LineKind) -> Self {
        let first_record = batches[0].records.start;
        let count = (batches[batches.len() - 1].records.end - first_record) / field::COUNT;
        let tiles: usize = batches.iter().map(|batch| batch.tiles.len()).sum();
        // Small and thin matrices have far more lines in a tile than large matrices have.
        let (tiles_in_job, most_jobs) = if kind.by_units { (2, 4096) } else { (PANEL_TILES, 256) };
        let jobs_each = (tiles / count / tiles_in_job).clamp(1, most_jobs);
        Self { kind, first_record, count, jobs_each }
    }

    fn shape(self, step: &SlabOperands) -> LaunchShape {
        step.batches.records_shape(self.count, self.jobs_each)
    }

    fn records(self, call: &Call) -> RecordsLaunch {
        RecordsLaunch::new(self.first_record, call.jobs(self.count))
    }

    /// Turns the sums of pieces into new state.
    fn advance<'a, U: Factored>(self, step: &SlabOperands<'a>) -> Launch<'a> {
        // SAFETY: each record has its tensor's shape, which is of this kind, and its places in the
        // arrays of state and in the scratch memory.
        unsafe {
            Launch::new(
                self.shape(step),
                bindings_of_state(step),
                (TypeId::of::<U>(), step.coefficients, self.kind),
                move |call, [scratch, state, factors, table], (_, coefficients, kind)| {
                    let records = self.records(&call);
                    call_kernel!(
                        call,
                        advance_lines::launch_unchecked::<U>,
                        scratch.slice(),
                        state.words(),
                        factors.slice(),
                        table.slice(),
                        records,
                        self.jobs_each,
                        coefficients,
                        kind,
                        call.team,
                    );
                },
            )
        }
    }

    /// Finds the mean of the rows' state in each matrix.
    fn means<'a>(self, step: &SlabOperands<'a>) -> Launch<'a> {
        let bindings = [
            Binding::updates(step.scratch),
            Binding::reads([step.lines[0]]),
            Binding::reads([step.table]),
        ];
        // SAFETY: as in `advance`.
        unsafe {
            Launch::new(
                self.shape(step),
                bindings,
                self.kind,
                move |call, [scratch, row_state, table], kind| {
                    let records = self.records(&call);
                    call_kernel!(
                        call,
                        mean_of_rows::launch_unchecked,
                        scratch.slice(),
                        row_state.slice(),
                        table.slice(),
                        records,
                        self.jobs_each,
                        kind,
                        call.team,
                    );
                },
            )
        }
    }

    /// Turns the state into terms.
    fn terms<'a, U: Factored>(self, step: &SlabOperands<'a>) -> Launch<'a> {
        // SAFETY: each record has its tensor's shape, which is of this kind, and its places in the
        // arrays of state and in the scratch memory.
        unsafe {
            Launch::new(
                self.shape(step),
                bindings_of_state(step),
                (TypeId::of::<U>(), step.coefficients, self.kind),
                move |call, [scratch, state, factors, table], (_, coefficients, kind)| {
                    let records = self.records(&call);
                    call_kernel!(
                        call,
                        terms_of_lines::launch_unchecked::<U>,
                        scratch.slice(),
                        state.words(),
                        factors.slice(),
                        table.slice(),
                        records,
                        self.jobs_each,
                        coefficients,
                        kind,
                        call.team,
                    );
                },
            )
        }
    }
}
