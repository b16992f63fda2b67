//! The groups of a recipe, each with all its settings.

use super::data::{MUON, MUON_FILTERS, RateSource, Recipe, Setting};
use crate::check;
use crate::error::{Checked, ErrorKind};
use crate::rules::{AnyRule, DEFAULT_GROUP, Group, LR, OutputAxis, Variant, WEIGHT_DECAY};

/// Whether a group with `rule` does nothing but give some tensors another weight decay than
/// `default` has. Its tensors belong with the default group's in all else.
pub(crate) fn only_decays(rule: &AnyRule, default: &AnyRule) -> bool {
    rule.changes_only(default, &[WEIGHT_DECAY]) && rule.sets(WEIGHT_DECAY) == Some(true)
}

impl Recipe {
    /// The default group, then any of Muon's split, then the named groups.
    pub(crate) fn plan_groups(&self) -> Checked<Vec<Group>> {
        self.options.check()?;
        self.check_numbers()?;
        let mut groups = vec![self.plan_group(DEFAULT_GROUP, &self.rule)?];
        if let Some(split) = &self.muon {
            let muon = self.plan_group(MUON, &split.rule.clone().into())?;
            if self.rate_source == RateSource::EachStep {
                groups.push(with_axis(&muon, MUON, OutputAxis::Last)?);
                groups.push(with_axis(&muon, MUON_FILTERS, OutputAxis::First)?);
            } else {
                groups.push(muon);
            }
        }
        for group in &self.groups {
            groups.push(self.plan_group(&group.name, &group.rule)?);
        }
        let named = self.precisions.keys().chain(self.lr_factors.keys());
        for name in named.chain(self.averages.keys()) {
            let found = groups.iter().find(|group| group.family() == name);
            check::present(format_args!("group {name:?}"), found)?;
        }
        Ok(groups)
    }

    /// The `lr` of the rule that the recipe has for the group `name`.
    pub(crate) fn lr_of(&self, name: &str) -> Option<f64> {
        match (name, &self.muon) {
            (DEFAULT_GROUP, _) => Some(self.rule.lr()),
            (MUON | MUON_FILTERS, Some(split)) => Some(split.rule.lr),
            _ => Some(self.groups.iter().find(|group| group.name == name)?.rule.lr()),
        }
    }

    /// Whether the group `name` was made only to change the weight decay.
    pub(crate) fn group_only_decays(&self, name: &str) -> bool {
        let group = self.groups.iter().find(|group| group.name == name);
        group.is_some_and(|group| only_decays(&group.rule, &self.rule))
    }

    fn check_numbers(&self) -> Checked {
        for (group, &factor) in &self.lr_factors {
            check::non_negative(format_args!("the lr_factor of group {group:?}"), factor)?;
        }
        for choice in &self.choices {
            match choice.sets {
                Setting::WeightDecay(decay) => drop(check::non_negative(WEIGHT_DECAY, decay)?),
                Setting::LrFactor(factor) => drop(check::non_negative("a rate's factor", factor)?),
                Setting::Average(average) => drop(average.check()?),
                Setting::Precision(_) | Setting::Stack | Setting::Filters | Setting::Blocks(_) => {}
            }
        }
        Ok(())
    }

    fn plan_group(&self, name: &str, rule: &AnyRule) -> Checked<Group> {
        let is_default = name == DEFAULT_GROUP;
        let settings = rule.inheriting(&self.rule);
        let one_rate = self.rule.lr();
        let has_own_rate = is_default || self.has_own_rate(name, rule)?;
        let lr = if has_own_rate { settings.lr() } else { one_rate };
        // The default group holds the one rate, so its tensors take its factor one by one.
        let lr_factor = self.lr_factors.get(name).filter(|_| !is_default).copied().unwrap_or(1.0);
        let precision = self.precisions.get(name).copied();
        let precision = precision.unwrap_or(self.options.get_precision());

        let mut group = Group::new(name, &settings.with_lr(lr * lr_factor), precision)?;
        group.lr_factor = lr_factor;
        group.has_own_rate = has_own_rate && !is_default;
        group.lr_ratio = match one_rate > 0.0 {
            true => Some(lr / one_rate),
            false => (lr == 0.0).then_some(1.0),
        };
        let own_average = self.averages.get(name);
        group.shares_default_average = own_average.is_none() && only_decays(rule, &self.rule);
        let shared = self.averages.get(DEFAULT_GROUP).filter(|_| group.shares_default_average);
        match own_average.or(shared).or(self.average_all.as_ref()) {
            Some(&average) => group.with_average(average),
            None => Ok(group),
        }
    }

    /// Whether the group `name` keeps the rate that `rule` has or inherits, and not the one rate.
    fn has_own_rate(&self, name: &str, rule: &AnyRule) -> Checked<bool> {
        let has_factor = self.lr_factors.contains_key(name);
        let can_make_ratio = self.rule.sets(LR) != Some(false) && self.rule.lr() > 0.0;
        let has_no_meaning = self.rate_source == RateSource::EachStep && !can_make_ratio;
        match rule.sets(LR) {
            _ if self.rate_source == RateSource::EachGroup => Ok(true),
            Some(false) => Ok(false),
            Some(true) if has_factor => Err(ErrorKind::Misuse {
                cause: format!("group {name:?} has both an `lr` and an `lr_factor`"),
                remedy: "give it only one of them".into(),
            }),
            Some(true) if has_no_meaning => Err(ErrorKind::Misuse {
                cause: format!(
                    "group {name:?} has an `lr`, but each step is given one rate, and the default rule has no `lr` to compare with"
                ),
                remedy: format!(
                    "call `lr_factor({name:?}, factor)` in place of the group's `lr`, or give the default rule its peak rate"
                ),
            }),
            Some(true) => Ok(true),
            // A user's rule always has some rate, whether or not the program chose it.
            None => Ok(!has_factor && !has_no_meaning),
        }
    }
}

/// The half of Muon's split that has its outputs on `axis`.
fn with_axis(muon: &Group, name: &str, axis: OutputAxis) -> Checked<Group> {
    let family = (name != MUON).then(|| MUON.into());
    muon.variant_named(name, Variant { family, decay: None, output_axis: Some(axis) })
}
