//! The usual split of a model between Muon and another rule.

use cubestep::{Muon, OutputAxis};
use serde::{Deserialize, Serialize};

use super::selector::Selector;
use crate::error::{Error, Result};
use crate::walk::{Parameter, Survey};

/// The name by which a program knows the split's group.
pub(super) const MUON: &str = "muon";
/// One of cubestep's groups has one output axis, so the convolutions have a second group.
pub(super) const FILTERS: &str = "muon filters";
const BY_AXIS: [(&str, OutputAxis); 2] = [(MUON, OutputAxis::Last), (FILTERS, OutputAxis::First)];

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Split {
    pub rule: Muon,
    pub output_layer: Selector,
}

/// The two groups, each with `rule` and its own output axis.
pub(super) fn groups(rule: &Muon) -> [(&'static str, Muon); 2] {
    BY_AXIS.map(|(name, axis)| (name, rule.clone().output_axis(axis)))
}

impl Split {
    /// The group of `parameter`, if it is a hidden matrix.
    pub fn group_of(&self, parameter: &Parameter) -> Option<&'static str> {
        let (name, _) =
            BY_AXIS.into_iter().find(|(_, axis)| parameter.output_axis == Some(*axis))?;
        let adapts_output =
            parameter.adapted_weight().is_some_and(|weight| self.output_layer.includes(&weight));
        (!adapts_output && !self.output_layer.includes(parameter)).then_some(name)
    }

    /// Refuses a misspelt output layer, which would be trained as a hidden one.
    pub fn check(&self, survey: &Survey) -> Result {
        if let Some(selector) = idle_part(&self.output_layer, survey) {
            return Err(Error::OutputLayer(format!("{selector:?}")));
        }
        let hidden = survey.parameters().find_map(|parameter| self.group_of(parameter));
        hidden.ok_or_else(|| Error::EmptyGroup(MUON.into()))?;
        if survey.trained.iter().all(|parameter| self.group_of(parameter).is_none()) {
            eprintln!("cubestep: warning: all of group {MUON:?} is frozen");
        }
        Ok(())
    }
}

/// A part of `selector` that takes no matrix.
fn idle_part<'a>(selector: &'a Selector, survey: &Survey) -> Option<&'a Selector> {
    let takes = |parameter: &Parameter| parameter.rank() >= 2 && selector.includes(parameter);
    match selector {
        Selector::Any(parts) => parts.iter().find_map(|part| idle_part(part, survey)),
        _ => (!survey.parameters().any(takes)).then_some(selector),
    }
}
