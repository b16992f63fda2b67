//! LAMB's two passes over the elements.
//!
//! The survey stores moments that are f32, so the update needs no gradient. Narrow moments are stored by the update,
//! since it must not start from rounded moments.

use cubestep_kernels::rules::surveyed::lamb::{AfterSurvey, LambUpdate};
use cubestep_kernels::tile::state::StateFormat;

use super::pass::TilePass;
use super::slab::SlabOperands;
use super::{survey, update};
use crate::plan::batch::Batch;
use crate::runtime::launch::Launch;

fn survey_stores_state(batch: &Batch) -> bool {
    batch.key.formats.state == StateFormat::F32
}

pub(super) fn survey<'a>(step: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
    for batch in step.own_batches() {
        let mut pass = TilePass::surveying(step, batch);
        pass.formats.stores_state = survey_stores_state(batch);
        survey::push::<LambUpdate>(step, pass, launches);
    }
}

pub(super) fn update<'a>(step: &SlabOperands<'a>, launches: &mut Vec<Launch<'a>>) {
    for batch in step.own_batches() {
        let mut pass = TilePass::updating(step, batch);
        pass.formats.stores_state = !survey_stores_state(batch);
        match survey_stores_state(batch) {
            true => update::push::<AfterSurvey>(step, pass, launches),
            false => update::push::<LambUpdate>(step, pass, launches),
        }
    }
}
