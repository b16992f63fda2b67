//! The phases that look at whole tensors: survey and conclusion.

use std::any::TypeId;

use cubestep_kernels::rules::Survey;
use cubestep_kernels::step::survey::{conclude, survey_many};
use cubestep_kernels::tile::table::RecordsLaunch;

use super::step::SlabStep;
use super::update::TilePass;
use crate::runtime::launch::{Binding, Launch};

pub(super) fn survey_pass<U: Survey>() -> TilePass {
    TilePass {
        kernel: survey_many::launch_unchecked::<U>,
        rule: TypeId::of::<U>(),
        is_survey: true,
    }
}

pub(super) fn survey_phase<'a, U: Survey>(step: &SlabStep<'a>, launches: &mut Vec<Launch<'a>>) {
    let pass = survey_pass::<U>();
    let surveyed = step.own_batches().iter().filter(|batch| !batch.key.is_staged());
    launches.extend(surveyed.map(|batch| pass.direct(step, batch)));
}

pub(super) fn conclude_phase<'a, U: Survey>(step: &SlabStep<'a>, launches: &mut Vec<Launch<'a>>) {
    let segments = step.segments;
    let bindings = [
        Binding::updates([step.factors]),
        Binding::reads(step.scratch),
        Binding::reads([step.table]),
    ];
    // SAFETY: each of these records names a part of this slab, and each record of its tensor has sums in the scratch
    // memory.
    launches.push(unsafe {
        Launch::new(
            step.batches.records_shape(segments.count, 1),
            bindings,
            (TypeId::of::<U>(), step.coefficients),
            move |call, [factors, scratch, table], (_, coefficients)| {
                let records = RecordsLaunch::new(segments.first_record, call.jobs(segments.count));
                conclude::launch_unchecked::<U>(
                    call.client,
                    call.cubes,
                    call.units,
                    call.address,
                    factors.slice(),
                    scratch.slice(),
                    table.slice(),
                    records,
                    coefficients,
                    call.team,
                );
            },
        )
    });
}
