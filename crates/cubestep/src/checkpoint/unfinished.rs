//! Remembers what a load that failed or was dropped may have left half written.

use std::collections::BTreeSet;
use std::fmt::Display;

use super::load::LoadPlan;
use crate::error::{Checked, ErrorKind};

/// The state that loads have begun to replace, and that no load has finished replacing.
///
/// An optimizer calls [`begin`](Self::begin) before a load's first write and [`end`](Self::end)
/// after its last, so an early return and a dropped future both leave their mark.
#[derive(Default)]
pub(crate) struct UnfinishedLoads {
    /// By tensor and array. `None` stands for the tensor's step count.
    spoilt: BTreeSet<(usize, Option<usize>)>,
}

/// All that `plan` replaces.
fn replaced_by(plan: &LoadPlan) -> impl Iterator<Item = (usize, Option<usize>)> {
    let arrays = plan.replaced.iter().map(|&(tensor, array)| (tensor, Some(array)));
    let loaded = (0..plan.steps.len()).filter(|&tensor| plan.steps[tensor].is_some());
    arrays.chain(loaded.map(|tensor| (tensor, None)))
}

impl UnfinishedLoads {
    pub fn begin(&mut self, plan: &LoadPlan) {
        self.spoilt.extend(replaced_by(plan));
    }

    /// What an earlier load spoilt, and `plan` left alone, stays spoilt.
    pub fn end(&mut self, plan: &LoadPlan) {
        for replaced in replaced_by(plan) {
            self.spoilt.remove(&replaced);
        }
    }

    /// Refuses a call that would use or save a mix. `name_of` gives the name of a tensor.
    pub fn check<Name: Display>(&self, name_of: impl FnOnce(usize) -> Name) -> Checked {
        match self.spoilt.first() {
            Some(&(tensor, _)) => {
                Err(ErrorKind::UnfinishedLoad { name: format!("tensor \"{}\"", name_of(tensor)) })
            }
            None => Ok(()),
        }
    }
}
