//! The groups as a load leaves them.

use super::ratios::{following, ratio_at};
use crate::checkpoint::{Checkpoint, GroupRecord};
use crate::error::Checked;
use crate::recipe::{RateSource, Recipe};
use crate::rules::Group;

/// `groups`, with the settings of those `records` that the checkpoint has for them.
///
/// A group that the checkpoint lacks keeps its ratio to the one rate.
pub(in crate::optimizer) fn loaded_groups(
    groups: &[Group],
    records: &[Option<&GroupRecord>],
    checkpoint: &Checkpoint,
    recipe: &Recipe,
) -> Checked<Vec<Group>> {
    if records.iter().all(Option::is_none) {
        return Ok(groups.to_vec());
    }
    let mut loaded = Vec::new();
    let mut rates = Vec::new();
    for (group, &record) in groups.iter().zip(records) {
        let Some(record) = record.filter(|&own| followed_by(group, Some(own)).is_none()) else {
            loaded.push(group.clone());
            rates.push(LoadedRate::Absent);
            continue;
        };
        let new = group.with_json(&record.settings);
        let mut new = new.map_err(|error| checkpoint.bad_settings(&group.name, &error))??;
        if let Some(ratio) = record.lr_ratio.filter(|_| group.lr_factor > 0.0) {
            // The saved ratio takes the place of the program's factor, and does not multiply it.
            new.lr_ratio = Some(ratio / group.lr_factor);
            new.has_own_rate = true;
        }
        loaded.push(new);
        rates.push(LoadedRate::of(group, record, checkpoint, recipe));
    }
    if recipe.rate_source != RateSource::EachStep {
        reconcile_rates(&mut loaded, &rates, recipe.rate_source == RateSource::DefaultRule)?;
    }
    for (index, (group, &record)) in groups.iter().zip(records).enumerate() {
        let base = followed_by(group, record);
        if let Some(base) = base.and_then(|name| loaded.iter().find(|own| *own.name == *name)) {
            let mut variant = group.with_any(group.variant.apply(&base.settings)?)?;
            variant.lr_ratio = base.lr_ratio;
            variant.has_own_rate = base.has_own_rate;
            loaded[index] = variant;
        }
    }
    Ok(loaded)
}

/// The group that gives `group` its settings, if `group` is a variant that was not saved as such.
fn followed_by<'a>(group: &'a Group, record: Option<&GroupRecord>) -> Option<&'a str> {
    let is_saved = record.is_some_and(GroupRecord::relates_its_rate);
    group.variant.decay.as_ref().filter(|_| !is_saved).map(|(base, _)| &**base)
}

/// What a group's rate is worth, once the group has its loaded settings.
#[derive(Clone, Copy, PartialEq)]
enum LoadedRate {
    /// The checkpoint has no rate that counts, so the group's ratio gives the rate.
    Absent,
    /// The rate is the checkpoint's, and the group's ratio is known apart from it.
    WithRatio,
    /// The rate is the checkpoint's, and gives the group its ratio.
    Alone,
}

impl LoadedRate {
    fn of(group: &Group, record: &GroupRecord, checkpoint: &Checkpoint, recipe: &Recipe) -> Self {
        let has_one_rate = recipe.rate_source != RateSource::EachGroup;
        if record.lr_ratio.is_some() || (record.follows && has_one_rate) {
            return Self::WithRatio;
        }
        // Release 0.1.1 gave a group that only changes the decay its rule's default rate.
        let is_accident =
            has_one_rate && checkpoint.origin().is_none() && recipe.group_only_decays(&group.name);
        if is_accident || group.lr_factor != 1.0 { Self::Absent } else { Self::Alone }
    }
}

/// Makes each group's rate and its ratio agree.
fn reconcile_rates(groups: &mut [Group], rates: &[LoadedRate], has_one_rate: bool) -> Checked {
    // The checkpoint may lack the default group, which is the first.
    let mut saved = groups.iter().zip(rates).filter(|(_, rate)| **rate != LoadedRate::Absent);
    let implied = saved.find_map(|(group, _)| {
        let factor = group.lr_ratio? * group.lr_factor;
        (factor > 0.0).then(|| group.lr / factor)
    });
    let one_rate = implied.filter(|_| has_one_rate).unwrap_or(groups[0].lr);
    for (group, &rate) in groups.iter_mut().zip(rates) {
        if rate == LoadedRate::Alone {
            group.lr_ratio = ratio_at(group, one_rate);
            group.has_own_rate |= group.lr_ratio != Some(1.0);
        } else if has_one_rate && group.lr_ratio.is_some() {
            let followed = following(group, one_rate)?;
            // A saved rate stays to the bit, unless the program now has another factor.
            if rate == LoadedRate::Absent || (followed.lr - group.lr).abs() > 1e-12 * group.lr {
                *group = followed;
            }
        }
    }
    Ok(())
}
