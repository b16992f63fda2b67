//! A plan whose table is on the device, and the launches that follow from it.

use std::any::TypeId;

use cubecl::prelude::AddressType;

use cubestep_kernels::control::advance;
use cubestep_kernels::format::Format;
use cubestep_kernels::rule::Update;
use cubestep_kernels::sumsq::measure_many;
use cubestep_kernels::table::TilesLaunch;
use cubestep_kernels::update::update_many;

use super::bank::Bank;
use super::parts::Routed;
use super::table::{self, At, Batch, Entry, Kind, Plan, Roll};
use crate::error::Checked;
use crate::launch::Launch;
use crate::limits::Work;
use crate::{Buffer, DType, Device};

/// It names allocations by number alone, so it serves every step whose gradients lie the same way.
pub(super) struct Schedule {
    /// Where each part's weights and gradient lie.
    pub weights: Vec<Option<At>>,
    pub grads: Vec<Option<At>>,
    pub plan: Plan,
    pub table: Buffer,
    /// Each tile's partial sum of squares.
    pub partials: Buffer,
}

impl Schedule {
    pub fn new(
        device: &Device,
        entries: Vec<Entry>,
        weights: Vec<Option<At>>,
        grads: Vec<Option<At>>,
    ) -> Checked<Self> {
        let (plan, words) = table::plan(entries, device.limits());
        let words: Vec<u32> = match plan.address {
            AddressType::U32 => words.iter().map(|&word| word as u32).collect(),
            AddressType::U64 => {
                words.iter().flat_map(|&word| [word as u32, (word as u64 >> 32) as u32]).collect()
            }
        };
        Ok(Self {
            weights,
            grads,
            table: Buffer::upload(device, &words)?,
            partials: Buffer::allocate(device, DType::F32, 4 * plan.tiles)?,
            plan,
        })
    }
}

/// The kernels of one rule.
#[derive(Clone, Copy)]
pub(super) struct Kernels {
    pub id: TypeId,
    advance: for<'a> fn(&'a Schedule, &'a Roll, &'a Bank, Control<'a>) -> Launch<'a>,
    update: for<'a> fn(&'a Routed<'a>, &'a Batch, &'a Bank, &'a [Buffer]) -> Launch<'a>,
}

impl Kernels {
    pub fn of<U: Update>() -> Self {
        Self { id: TypeId::of::<U>(), advance: advance_launch::<U>, update: update_launch::<U> }
    }
}

/// What step counts and plans are made from.
#[derive(Clone, Copy)]
pub(super) struct Control<'a> {
    pub inputs: &'a Buffer,
    pub outcome: &'a Buffer,
    /// Whether `outcome` has a verdict on this step.
    pub judged: bool,
}

impl<'a> Routed<'a> {
    /// The launches that fill the schedule's partial sums.
    pub fn measures(&'a self) -> impl Iterator<Item = Launch<'a>> {
        self.schedule.plan.batches.iter().map(|batch| self.measure_launch(batch))
    }

    /// The launches that count a step and write the plans of the parts that have a gradient.
    pub fn advances(
        &'a self,
        banks: &'a [Bank],
        control: Control<'a>,
    ) -> impl Iterator<Item = Launch<'a>> {
        self.schedule.plan.rolls.iter().map(move |roll| {
            let bank = &banks[roll.bank];
            (bank.kernels.advance)(&self.schedule, roll, bank, control)
        })
    }

    /// The launches that carry out the plans. `banks` and, unless others were lent, `weights` are those
    /// that were routed to.
    pub fn updates(
        &'a self,
        banks: &'a [Bank],
        weights: &'a [Buffer],
    ) -> impl Iterator<Item = Launch<'a>> {
        self.schedule.plan.batches.iter().map(|batch| {
            let bank = &banks[batch.kind.bank];
            (bank.kernels.update)(self, batch, bank, weights)
        })
    }

    fn grad_slots(&'a self, batch: &'a Batch) -> impl Iterator<Item = Option<&'a Buffer>> {
        batch.grads.iter().map(|slot| slot.map(|allocation| self.grads[allocation]))
    }

    fn measure_launch(&'a self, batch: &'a Batch) -> Launch<'a> {
        let Schedule { plan, table, partials, .. } = &*self.schedule;
        let format = batch.kind.formats.grad;
        let limits = table.device().limits().of_launch(format != Format::F32);
        let team = limits.tile_team(Work::Measure);
        let grid = limits.grid(team, batch.tiles.len(), batch.elements, plan.address);
        let buffers =
            [Some(partials)].into_iter().chain(self.grad_slots(batch)).chain([Some(table)]);
        // SAFETY: the table was planned from the offsets and lengths that routing checked these
        // gradients for, and there is a partial sum for each of its tiles.
        unsafe {
            Launch::new(grid, buffers, format, move |mut call| {
                let tiles = TilesLaunch::new(batch.tiles.start, call.jobs(batch.tiles.len()));
                measure_many::launch_unchecked(
                    call.client,
                    call.cubes,
                    call.units,
                    call.address,
                    limits.lanes,
                    call.args.buffer(),
                    call.args.words(batch.grads.len()),
                    call.args.buffer(),
                    tiles,
                    format,
                    team,
                );
            })
        }
    }
}

fn advance_launch<'a, U: Update>(
    schedule: &'a Schedule,
    roll: &'a Roll,
    bank: &'a Bank,
    control: Control<'a>,
) -> Launch<'a> {
    let limits = schedule.table.device().limits();
    let team = limits.team(Work::Measure);
    let grid =
        limits.grid(team, roll.count.div_ceil(team.units), roll.count, schedule.plan.address);
    let buffers = [&bank.steps, &bank.plans, control.inputs, control.outcome, &schedule.table];
    let variant = (TypeId::of::<U>(), bank.coefficients, control.judged);
    // SAFETY: the roll lists each of its parts once, with an index in this bank, and with the offset
    // in `inputs` of a group that has the bank's number of coefficients.
    unsafe {
        Launch::new(grid, buffers.map(Some), variant, move |mut call| {
            let count = call.jobs(roll.count);
            advance::launch_unchecked::<U>(
                call.client,
                call.cubes,
                call.units,
                call.address,
                call.args.buffer(),
                call.args.buffer(),
                call.args.buffer(),
                call.args.buffer(),
                call.args.buffer(),
                roll.first,
                count,
                bank.coefficients,
                control.judged,
                team,
            );
        })
    }
}

fn update_launch<'a, U: Update>(
    routed: &'a Routed<'a>,
    batch: &'a Batch,
    bank: &'a Bank,
    weights: &'a [Buffer],
) -> Launch<'a> {
    let Schedule { plan, table, .. } = &*routed.schedule;
    let Kind { formats, ragged, .. } = batch.kind;
    let limits = table.device().limits().of_launch(formats.narrow());
    let team = limits.tile_team(Work::Table);
    let grid = limits.grid(team, batch.tiles.len(), batch.elements, plan.address);
    let view = |allocation: usize| {
        routed.lent.as_ref().map_or_else(|| &weights[allocation], |lent| lent[allocation])
    };
    let buffers = (batch.weights.iter().map(|slot| slot.map(view)))
        .chain(bank.arrays.iter().map(Some))
        .chain(routed.grad_slots(batch))
        .chain([Some(&bank.plans), Some(table)]);
    let variant =
        (TypeId::of::<U>(), batch.weights.len(), bank.arrays.len(), bank.coefficients, formats);
    let atomics = if ragged { batch.weights.len() } else { 0 };
    // SAFETY: the table was planned from the offsets and lengths of these weights, of their seats in
    // this bank, and of these gradients. No two parts overlap, and no gradient overlaps a part.
    unsafe {
        Launch::with_atomics(grid, atomics, buffers, variant, move |mut call| {
            let tiles = TilesLaunch::new(batch.tiles.start, call.jobs(batch.tiles.len()));
            update_many::launch_unchecked::<U>(
                call.client,
                call.cubes,
                call.units,
                call.address,
                limits.lanes,
                call.args.words(batch.weights.len()),
                call.args.words(bank.arrays.len()),
                call.args.words(batch.grads.len()),
                call.args.buffer(),
                call.args.buffer(),
                tiles,
                bank.coefficients,
                formats,
                team,
            );
        })
    }
}
