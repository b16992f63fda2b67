//! A step's plan: its batches, with their table on the device. The plan is made again when the locations of the
//! gradients or of lent weights change.

use std::sync::Arc;

use cubecl::prelude::AddressType;

use super::checked::{CheckedGrads, Locations};
use crate::checkpoint::Holder;
use crate::dtype::DType;
use crate::error::Checked;
use crate::optimizer::store::Parts;
use crate::plan::batch::{BatchKey, Batches, SegmentSpec};
use crate::plan::state::Role;
use crate::runtime::capture::UploadMark;
use crate::runtime::{Buffer, Placement};

/// A plan names allocations by number alone, so it serves every step whose buffers have the same `locations`.
pub(in crate::optimizer) struct StepPlan {
    locations: Locations,
    pub batches: Batches,
    pub table: Buffer,
    /// Each tile's partial sum of squares.
    pub partials: Buffer,
    uploaded: UploadMark,
}

/// A plan, and the buffers of one step that it fits.
pub(in crate::optimizer) struct PlannedStep {
    pub plan: Arc<StepPlan>,
    /// A view of each allocation that the optimizer does not keep.
    pub allocations: Vec<Buffer>,
}

/// The last plan.
#[derive(Default)]
pub(in crate::optimizer) struct PlanCache(pub Option<Arc<StepPlan>>);

impl PlanCache {
    pub fn plan(&mut self, grads: CheckedGrads, parts: &Parts) -> Checked<PlannedStep> {
        let client = parts.device.client();
        let fits = |plan: &Arc<StepPlan>| {
            plan.locations == grads.locations && !plan.uploaded.is_void(client)
        };
        let planned = match self.0.take().filter(fits) {
            Some(plan) => PlannedStep { plan, allocations: grads.allocations },
            None => PlannedStep::new(grads, parts, Placement::Cached)?,
        };
        self.0 = Some(planned.plan.clone());
        Ok(planned)
    }
}

impl PlannedStep {
    pub fn new(
        CheckedGrads { locations, allocations }: CheckedGrads,
        parts: &Parts,
        placement: Placement,
    ) -> Checked<Self> {
        let (batches, table) = Batches::plan(segments(&locations, parts), parts.device.limits());
        let words: Vec<u32> = match batches.address {
            AddressType::U32 => table.iter().map(|&word| word as u32).collect(),
            AddressType::U64 => {
                table.iter().flat_map(|&word| [word as u32, (word as u64 >> 32) as u32]).collect()
            }
        };
        let plan = StepPlan {
            locations,
            table: Buffer::upload(&parts.device, &words, placement)?,
            partials: Buffer::allocate(&parts.device, DType::F32, 4 * batches.tiles, placement)?,
            batches,
            uploaded: UploadMark::now(parts.device.client()),
        };
        Ok(Self { plan: Arc::new(plan), allocations })
    }
}

/// What the planner must know of each part that has a gradient.
fn segments(locations: &Locations, parts: &Parts) -> Vec<SegmentSpec> {
    let segments =
        parts.list.iter().zip(&locations.grads).enumerate().filter_map(|(index, (part, &grad))| {
            let (slab, grad) = (&parts.slabs[part.slab], grad?);
            let weights =
                locations.lent.get(index).copied().flatten().unwrap_or(parts.locations[index]);
            // The optimizer pads its own weights, so no two of them share a word.
            let ragged = part.holder != Holder::Owned
                && weights.dtype.is_ragged(weights.offset, part.range.len());
            // Ragged weights are bound as atomics, and a gradient cannot share such a slot.
            let shares_slots = grad.allocation < locations.of_weights && !ragged;
            Some(SegmentSpec {
                part: index,
                index_in_slab: part.offsets.index,
                key: BatchKey {
                    slab: part.slab,
                    formats: slab.format.with_grad(grad.dtype),
                    ragged,
                    shares_slots,
                },
                arrays: slab.arrays_with(Role::Rule).chain(slab.arrays_with(Role::Master)).count(),
                state: slab.offset_of(Role::Rule, &part.offsets),
                master: slab.offset_of(Role::Master, &part.offsets),
                group_offset: part.group_offset,
                noise_key: part.noise_key,
                elements: part.range.clone(),
                weights,
                grad,
            })
        });
    segments.collect()
}
