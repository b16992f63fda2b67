//! A recipe in serde.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::data::{Choice, Recipe, RuleChoice, Split, VERSION};
use super::options::Options;
use crate::rules::{AnyRule, Average, LR, Muon, OPTIONAL_SETTINGS, Precision};

/// The version of the first JSON, which has no key for its version.
///
/// That JSON spells out every setting. It has a rate for each group, which had no effect.
const SPELLED_OUT: u32 = 1;

/// The keys of a recipe. Only `rule` is needed.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a recipe")]
struct Keys {
    #[serde(default)]
    version: Option<u32>,
    rule: AnyRule,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    options: Option<Options>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    muon: Option<Split>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    groups: Vec<RuleChoice>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    precisions: Option<BTreeMap<String, Precision>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lr_factors: Option<BTreeMap<String, f64>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    averages: Option<BTreeMap<String, Average>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    average_all: Option<Average>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    choices: Vec<Choice>,
}

impl Keys {
    /// Whether these keys are as version 1 wrote them, and not as a person would.
    fn are_spelled_out(&self) -> bool {
        let has_every_setting = self
            .rule
            .set_and_unset()
            .is_some_and(|(_, unset)| unset.iter().all(|name| OPTIONAL_SETTINGS.contains(name)));
        self.precisions.is_some()
            && self.lr_factors.is_some()
            && self.averages.is_some()
            && has_every_setting
    }
}

/// Unsets the rates that version 1 wrote and did not use.
fn forget_group_rates(recipe: &mut Recipe) {
    for group in &mut recipe.groups {
        group.rule = group.rule.without(LR);
    }
    if let Some(split) = &mut recipe.muon {
        let rule = AnyRule::from(split.rule.clone()).without(LR);
        split.rule = rule.downcast_ref::<Muon>().unwrap_or(&split.rule).clone();
    }
}

impl<'de> Deserialize<'de> for Recipe {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let keys = Keys::deserialize(deserializer)?;
        let is_first_json = keys.version.is_none() && keys.are_spelled_out();
        let version = if is_first_json { SPELLED_OUT } else { keys.version.unwrap_or(VERSION) };
        if !(SPELLED_OUT..=VERSION).contains(&version) {
            return Err(de::Error::custom(format!(
                "the recipe has version {version}, and this release reads 1 to {VERSION}"
            )));
        }
        let mut recipe = Self {
            version,
            options: keys.options.unwrap_or_default(),
            muon: keys.muon,
            groups: keys.groups,
            precisions: keys.precisions.unwrap_or_default(),
            lr_factors: keys.lr_factors.unwrap_or_default(),
            averages: keys.averages.unwrap_or_default(),
            average_all: keys.average_all,
            choices: keys.choices,
            ..Self::new(keys.rule)
        };
        if is_first_json {
            forget_group_rates(&mut recipe);
        }
        Ok(recipe)
    }
}

fn unless_empty<T: Clone>(map: &BTreeMap<String, T>) -> Option<BTreeMap<String, T>> {
    (!map.is_empty()).then(|| map.clone())
}

impl Serialize for Recipe {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let keys = Keys {
            version: Some(self.version),
            rule: self.rule.clone(),
            options: Some(self.options).filter(|options| *options != Options::new()),
            muon: self.muon.clone(),
            groups: self.groups.clone(),
            precisions: unless_empty(&self.precisions),
            lr_factors: unless_empty(&self.lr_factors),
            averages: unless_empty(&self.averages),
            average_all: self.average_all,
            choices: self.choices.clone(),
        };
        keys.serialize(serializer)
    }
}
