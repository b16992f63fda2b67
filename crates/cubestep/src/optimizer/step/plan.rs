//! A step's plan: its batches, with their table on the device. The plan is made again when the locations of the
//! gradients or of lent weights change.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cubecl::prelude::AddressType;
use cubestep_kernels::step::measure::sum_segments;
use cubestep_kernels::tile::table::{RecordsLaunch, index_tiles};

use super::checked::{CheckedGrads, LastChecked, Locations};
use super::gradients::Given;
use super::segments::segments;
use crate::dtype::DType;
use crate::error::Checked;
use crate::optimizer::store::Parts;
use crate::plan::batch::{Batches, largest_table};
use crate::runtime::capture::UploadMark;
use crate::runtime::launch::{self, AddressList, Binding, Call, Launch, call_kernel};
use crate::runtime::{Buffer, Placement};

/// A plan names allocations by number alone, so it serves every step whose buffers have the same `locations`.
pub(in crate::optimizer) struct StepPlan {
    locations: Locations,
    pub batches: Batches,
    pub table: Buffer,
    pub addresses: AddressList,
    /// Each tile's partial sum of squares.
    pub partials: Buffer,
    /// The allocations of the table and of the partial sums, which have room for any plan of the same parts.
    memory: [Buffer; 2],
    uploaded: UploadMark,
    /// Whether a graph of the caller's may read the table, which must then never be overwritten.
    is_captured: AtomicBool,
}

/// A plan, and the buffers of one step that it fits.
pub(in crate::optimizer) struct BoundPlan<'a> {
    pub plan: Arc<StepPlan>,
    /// A view of each allocation that the optimizer does not keep. Only a recording owns its views.
    pub allocations: Vec<Cow<'a, Buffer>>,
}

/// The last two plans. A new plan takes over the memory of the earlier one, since a report may still need the later one.
#[derive(Default)]
pub(in crate::optimizer) struct PlanCache {
    pub last: Option<Arc<StepPlan>>,
    earlier: Option<Arc<StepPlan>>,
    checked: LastChecked,
}

impl PlanCache {
    pub fn plan<'a>(&mut self, given: &'a Given, parts: &Parts) -> Checked<BoundPlan<'a>> {
        let grads = self.checked.check(given, parts)?;
        let capture = parts.device.capture();
        for plan in [&mut self.last, &mut self.earlier] {
            plan.take_if(|plan| plan.uploaded.is_void(capture));
        }
        let fits = |plan: &StepPlan| plan.locations == grads.locations;
        let plan = match self.last.take_if(|plan| fits(plan)) {
            Some(plan) => plan,
            None => match std::mem::replace(&mut self.earlier, self.last.take()) {
                Some(plan) if fits(&plan) => plan,
                other => {
                    let spare = other.and_then(Arc::into_inner).and_then(StepPlan::into_memory);
                    Arc::new(StepPlan::new(grads.locations, parts, Placement::Cached, spare)?)
                }
            },
        };
        plan.is_captured.fetch_or(capture.is_some(), Ordering::Relaxed);
        self.last = Some(plan.clone());
        let allocations = grads.allocations.into_iter().map(Cow::Borrowed).collect();
        Ok(BoundPlan { plan, allocations })
    }

    pub fn memory(&self) -> impl Iterator<Item = &Buffer> {
        self.last.iter().chain(&self.earlier).flat_map(|plan| &plan.memory)
    }
}

impl BoundPlan<'static> {
    /// A step with views of its own, and a plan that is in no cache.
    pub fn held(
        CheckedGrads { locations, allocations }: CheckedGrads,
        parts: &Parts,
    ) -> Checked<Self> {
        let plan = StepPlan::new(locations, parts, Placement::Held, None)?;
        let allocations = allocations.into_iter().cloned().map(Cow::Owned).collect();
        Ok(Self { plan: Arc::new(plan), allocations })
    }
}

impl StepPlan {
    fn new(
        locations: Locations,
        parts: &Parts,
        placement: Placement,
        spare: Option<[Buffer; 2]>,
    ) -> Checked<Self> {
        let device = &parts.device;
        let (batches, words) =
            Batches::plan(segments(&locations, parts), device.limits(), &parts.scratch.work);
        let (width, words): (usize, Vec<u32>) = match batches.address {
            AddressType::U32 => (1, words.iter().map(|&word| word as u32).collect()),
            AddressType::U64 => (
                2,
                words.iter().flat_map(|&word| [word as u32, (word as u64 >> 32) as u32]).collect(),
            ),
        };
        let first_address = width * batches.addressed.first_word;
        let lens = [width * batches.addressed.end_word(), 4 * batches.measured_tiles()];
        let memory =
            match spare.filter(|spare| spare[0].len() >= lens[0] && spare[1].len() >= lens[1]) {
                Some(spare) => spare,
                None => {
                    let lengths = parts.list.iter().map(|part| part.range.len());
                    let (tiles, words) = largest_table(lengths, device.limits());
                    let allocate = |dtype, len: usize, room: usize| {
                        let room = room.min(device.limits().capacity() / 4 * 4);
                        Buffer::allocate(device, dtype, len.max(room), placement)
                    };
                    [
                        allocate(DType::U32, lens[0], width * (tiles + words))?,
                        allocate(DType::F32, lens[1], 4 * tiles)?,
                    ]
                }
            };
        memory[0].view(width * batches.tiles..first_address).copy_from(&words)?;
        let addressed = batches.addressed.allocations.clone();
        let plan = Self {
            locations,
            batches,
            table: memory[0].view(0..lens[0]),
            addresses: AddressList::new(addressed, memory[0].view(first_address..lens[0])),
            partials: memory[1].view(0..lens[1]),
            memory,
            uploaded: UploadMark(device.capture()),
            is_captured: AtomicBool::new(false),
        };
        launch::run(device, &[plan.index_tiles()])?;
        Ok(plan)
    }

    fn into_memory(self) -> Option<[Buffer; 2]> {
        (!self.is_captured.into_inner()).then_some(self.memory)
    }

    fn first_records(&self, count: usize, call: &Call) -> RecordsLaunch {
        RecordsLaunch::new(self.batches.tiles, call.jobs(count))
    }

    fn index_tiles(&self) -> Launch<'_> {
        let shape = self.batches.segments_shape();
        let bindings = [Binding::updates([&self.table])];
        // SAFETY: the table holds the records, and before them a word for each of their tiles.
        unsafe {
            Launch::new(shape, bindings, (), |call, [table], ()| {
                let records = self.first_records(self.batches.records, &call);
                call_kernel!(
                    call,
                    index_tiles::launch_unchecked,
                    table.slice(),
                    records,
                    call.team,
                );
            })
        }
    }

    /// Queues the sum of squares of each segment, in four lanes, as the last step measured it.
    pub fn sums(&self) -> Checked<Buffer> {
        let device = self.table.device();
        let len = 4 * self.batches.parts.len().max(1);
        let sums = Buffer::allocate(device, DType::F32, len, Placement::Temporary)?;
        let shape = self.batches.segments_shape();
        let bindings = [
            Binding::writes([&sums]),
            Binding::reads([&self.partials]),
            Binding::reads([&self.table]),
        ];
        // SAFETY: `sums` begins its allocation and has room for each record, whose tiles have partial sums.
        let launch = unsafe {
            Launch::new(shape, bindings, (), |call, [sums, partials, table], ()| {
                let records = self.first_records(self.batches.parts.len(), &call);
                call_kernel!(
                    call,
                    sum_segments::launch_unchecked,
                    sums.slice(),
                    partials.slice(),
                    table.slice(),
                    records,
                    call.team,
                );
            })
        };
        launch::run(device, &[launch])?;
        Ok(sums)
    }
}
