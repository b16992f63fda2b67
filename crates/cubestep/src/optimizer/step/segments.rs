//! What the planner must know of each part that a step works on.

use cubestep_kernels::step::update_tile::Formats;
use cubestep_kernels::tile::lines::LineKind;
use cubestep_kernels::tile::state::StateFormat;
use cubestep_kernels::tile::walk::WIDE_LANES;

use super::checked::Locations;
use crate::optimizer::store::{Parts, bound_arrays};
use crate::plan::segment::{BatchKey, Location, SegmentSpec, SurveyPlace, SurveySpec};
use crate::tensor::Holder;
use crate::tensor::state::{Extent, Role};

/// A segment for each part that has a gradient, and for each other part whose average can move.
pub(super) fn segments(locations: &Locations, parts: &Parts) -> Vec<SegmentSpec> {
    let mut parts_in_slabs = vec![0; parts.slabs.len()];
    parts.list.iter().for_each(|part| parts_in_slabs[part.slab] += 1);
    let mut segments = Vec::new();
    for (index, (part, &grad)) in parts.list.iter().zip(&locations.grads).enumerate() {
        let lent = locations.lent.get(index).copied().flatten();
        let weights = lent.unwrap_or(parts.locations[index]);
        let has_weights = part.holder != Holder::Lent || lent.is_some();
        let idle = || idle_segment(parts, index, weights, parts_in_slabs[part.slab]);
        match grad {
            Some(grad) => segments.push(with_gradient(idle(), grad, locations, parts)),
            None if has_weights && parts.slabs[part.slab].format.average => segments.push(idle()),
            None => {}
        }
    }
    segments
}

/// The segment of part number `index`, for a pass over its weights and their copies alone.
fn idle_segment(
    parts: &Parts,
    index: usize,
    weights: Location,
    parts_in_slab: usize,
) -> SegmentSpec {
    let part = &parts.list[index];
    let slab = &parts.slabs[part.slab];
    let offset = |role| slab.offset_of(role, Extent::Element, &part.offsets);
    SegmentSpec {
        part: index,
        index_in_slab: part.offsets.index,
        parts_in_slab,
        key: BatchKey {
            is_idle: true,
            slab: part.slab,
            formats: Formats { state: StateFormat::F32, ..slab.format.with_grad(weights.dtype) },
            ragged: false,
            shares_slots: true,
            round: None,
            lines: None,
        },
        arrays: bound_arrays(&slab.specs, slab.kernels.id),
        state: None,
        master: offset(Role::Master),
        average: offset(Role::Average),
        carried: None,
        work: None,
        survey: None,
        group_offset: part.group_offset,
        noise_key: part.noise_key,
        elements: part.range.clone(),
        weights,
        grad: weights,
    }
}

fn line_kind(place: &SurveyPlace, segment: &SegmentSpec) -> Option<LineKind> {
    let kind = place.line_kind?;
    let is_one_matrix = place.rows * place.columns == segment.elements.len();
    let are_rows_aligned =
        [place.columns, segment.weights.offset].iter().all(|own| own.is_multiple_of(WIDE_LANES));
    Some(LineKind {
        has_whole_vectors: kind.keeps_terms() && is_one_matrix && are_rows_aligned,
        ..kind
    })
}

/// The segment of the same part as `idle`, for a step on `grad`.
fn with_gradient(
    idle: SegmentSpec,
    grad: Location,
    locations: &Locations,
    parts: &Parts,
) -> SegmentSpec {
    let part = &parts.list[idle.part];
    let slab = &parts.slabs[part.slab];
    // The optimizer pads its own weights, so no two of them share a word.
    let ragged = part.holder != Holder::Owned
        && idle.weights.dtype.is_ragged(idle.weights.offset, part.range.len());
    let offset = |extent| slab.offset_of(Role::Rule, extent, &part.offsets);
    let survey = part.survey.map(|place| {
        let tensor = parts.of_tensors.partition_point(|own| own.end <= idle.part);
        let line_origins = match slab.variances() {
            Some(array) => [part.offsets.arrays[array], 0],
            None => [Extent::Row, Extent::Column].map(|extent| offset(extent).unwrap_or(0)),
        };
        SurveySpec { place, line_origins, parts: parts.of_tensors[tensor].clone() }
    });
    SegmentSpec {
        key: BatchKey {
            is_idle: false,
            slab: part.slab,
            formats: slab.format.with_grad(grad.dtype),
            ragged,
            // Ragged weights are bound as atomics, and a gradient cannot share such a slot.
            shares_slots: grad.allocation < locations.of_weights && !ragged,
            round: part.survey.and_then(|place| Some((place.matrices?, 0))),
            lines: part.survey.and_then(|place| line_kind(&place, &idle)),
        },
        state: offset(Extent::Element),
        carried: offset(Extent::Tensor),
        survey,
        grad,
        ..idle
    }
}
