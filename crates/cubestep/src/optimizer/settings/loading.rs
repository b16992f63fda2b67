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
    // Whether each group's rate is the checkpoint's.
    let mut has_saved_rate = Vec::new();
    for (group, &record) in groups.iter().zip(records) {
        let Some(record) = record.filter(|&own| followed_by(group, Some(own)).is_none()) else {
            loaded.push(group.clone());
            has_saved_rate.push(false);
            continue;
        };
        let new = group.with_json(&record.settings);
        let mut new = new.map_err(|error| checkpoint.bad_settings(&group.name, &error))??;
        new.lr_ratio = record.lr_ratio.or(new.lr_ratio);
        loaded.push(new);
        // Release 0.1.1 saved no ratios, and gave such a group its rule's default rate.
        let is_accident = record.lr_ratio.is_none()
            && checkpoint.origin().is_none()
            && recipe.rate_source != RateSource::EachGroup
            && recipe.group_only_decays(&group.name);
        has_saved_rate.push(!is_accident);
    }
    if recipe.rate_source != RateSource::EachStep {
        let has_one_rate = recipe.rate_source == RateSource::DefaultRule;
        reconcile_rates(&mut loaded, records, &has_saved_rate, has_one_rate)?;
    }
    for (index, (group, &record)) in groups.iter().zip(records).enumerate() {
        let base = followed_by(group, record);
        if let Some(base) = base.and_then(|name| loaded.iter().find(|own| *own.name == *name)) {
            let mut variant = group.with_any(group.variant.apply(&base.settings)?)?;
            variant.lr_ratio = base.lr_ratio;
            loaded[index] = variant;
        }
    }
    Ok(loaded)
}

/// The group that gives `group` its settings, if `group` is a variant that was not saved as such.
fn followed_by<'a>(group: &'a Group, record: Option<&GroupRecord>) -> Option<&'a str> {
    let has_ratio = record.is_some_and(|record| record.lr_ratio.is_some());
    group.variant.decay.as_ref().filter(|_| !has_ratio).map(|(base, _)| &**base)
}

/// Gives a group with a saved rate and no saved ratio its ratio, and any other group its rate.
fn reconcile_rates(
    groups: &mut [Group],
    records: &[Option<&GroupRecord>],
    has_saved_rate: &[bool],
    has_one_rate: bool,
) -> Checked {
    // The checkpoint may lack the default group, which is the first.
    let mut saved = groups.iter().zip(has_saved_rate).filter(|(_, is_saved)| **is_saved);
    let implied = saved.find_map(|(group, _)| {
        let factor = group.lr_ratio? * group.lr_factor;
        (factor > 0.0).then(|| group.lr / factor)
    });
    let one_rate = implied.filter(|_| has_one_rate).unwrap_or(groups[0].lr);
    for ((group, record), &is_saved) in groups.iter_mut().zip(records).zip(has_saved_rate) {
        if is_saved && record.is_none_or(|record| record.lr_ratio.is_none()) {
            group.lr_ratio = ratio_at(group, one_rate);
        } else if has_one_rate && group.lr_ratio.is_some() {
            let followed = following(group, one_rate)?;
            // A saved rate stays to the bit, unless the program now has another factor.
            if !is_saved || (followed.lr - group.lr).abs() > 1e-12 * group.lr {
                *group = followed;
            }
        }
    }
    Ok(())
}
