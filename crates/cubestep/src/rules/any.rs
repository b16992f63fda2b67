//! The settings of some rule, with the rule's type erased.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use cubestep_kernels::number::blocks::Code;
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};
use serde_json::Value;

use super::list::all::*;
use super::list::each_rule;
use super::rule::{Rule, checked};
use super::settings::RuleSettings;
use crate::error::{Checked, ErrorKind};
use crate::step::RuleKernels;

/// Any [`Rule`], for a program that chooses its rule at run time. Every rule converts to this type.
///
/// In serde it is the rule's [name](Rule::NAME) with the settings that are set. A rule of your own
/// cannot be serialised, since it could not be read back.
///
/// ```
/// use cubestep::{AnyRule, Device, Lion, Optimizer, Options};
/// let rule: AnyRule = serde_json::from_str(r#"{"lion": {"lr": 0.25}}"#)?;
/// assert_eq!(rule.downcast_ref(), Some(&Lion::new().lr(0.25)));
/// assert_eq!(Optimizer::new(&Device::best()?, rule, Options::new())?.lr("default")?, 0.25);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct AnyRule(Arc<dyn Erased>);

/// What the methods of a [`Rule`] say of one value of its settings.
pub(super) struct Traits {
    pub lr: f64,
    pub coefficients: Vec<f64>,
    pub state: &'static [&'static str],
    pub codes: Option<&'static [Code]>,
    pub takes_bf16: bool,
    pub tensor_state: Option<&'static str>,
    pub kernels: RuleKernels,
    /// The names of the arrays for the rows and for the columns.
    pub lines: Option<(&'static str, Option<&'static str>)>,
    pub needs_whole_tensors: bool,
}

trait Erased: Any + Send + Sync {
    fn name(&self) -> &'static str;
    fn traits(&self) -> Checked<Traits>;
    fn first_value(&self, array: &str) -> f64;
    fn check_new(&self) -> Checked;
    fn rate(&self) -> f64;
    fn with_rate(&self, lr: f64) -> AnyRule;
    fn to_json(&self) -> serde_json::Result<Value>;
    fn with_json(&self, json: &Value) -> serde_json::Result<AnyRule>;
}

impl<R: Rule> Erased for R {
    fn name(&self) -> &'static str {
        R::NAME
    }

    fn traits(&self) -> Checked<Traits> {
        let (lr, coefficients) = checked(self)?;
        let passes = self.passes();
        Ok(Traits {
            lr,
            coefficients,
            state: self.state(),
            codes: self.codes(),
            takes_bf16: self.takes_bf16_state(),
            tensor_state: self.tensor_state(),
            kernels: passes.kernels,
            lines: passes.lines,
            needs_whole_tensors: self.needs_whole_tensors(),
        })
    }

    fn first_value(&self, array: &str) -> f64 {
        self.initial_state(array)
    }

    fn check_new(&self) -> Checked {
        self.check_new_settings()
    }

    fn rate(&self) -> f64 {
        *self.clone().lr_mut()
    }

    fn with_rate(&self, lr: f64) -> AnyRule {
        let mut rule = self.clone();
        *rule.lr_mut() = lr;
        rule.into()
    }

    fn to_json(&self) -> serde_json::Result<Value> {
        serde_json::to_value(self)
    }

    fn with_json(&self, json: &Value) -> serde_json::Result<AnyRule> {
        Ok(R::deserialize(json)?.into())
    }
}

impl<R: Rule> From<R> for AnyRule {
    fn from(rule: R) -> Self {
        Self(Arc::new(rule))
    }
}

/// Implements all that needs the list of cubestep's own rules.
macro_rules! built_in {
    ($($rule:ident in $($module:ident)::+,)*) => {
        $(const _: () = assert!(
            stringify!($rule).eq_ignore_ascii_case($rule::NAME),
            "JSON knows a rule by its type's name in lower case, so that must be its `NAME`",
        );)*

        #[derive(Debug, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        enum BuiltIn {
            $($rule($rule),)*
        }

        impl<'de> Deserialize<'de> for AnyRule {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Ok(match BuiltIn::deserialize(deserializer)? {
                    $(BuiltIn::$rule(rule) => rule.into(),)*
                })
            }
        }

        impl AnyRule {
            fn built_in(&self) -> Option<BuiltIn> {
                None$(.or_else(|| self.downcast_ref().cloned().map(BuiltIn::$rule)))*
            }

            /// The names of the settings that are set, and of those that are not. Of a user's rule,
            /// that is not known.
            pub(crate) fn set_and_unset(&self) -> Option<(Vec<&'static str>, Vec<&'static str>)> {
                Some(match self.built_in()? {
                    $(BuiltIn::$rule(rule) => {
                        $rule::NAMES.iter().partition(|name| rule.is_set(name))
                    })*
                })
            }

            fn inheriting_all(&self, parent: &Self) -> Self {
                match self.built_in() {
                    $(Some(BuiltIn::$rule(rule)) => {
                        rule.inheriting(parent.downcast_ref().unwrap_or(&rule)).into()
                    })*
                    None => self.clone(),
                }
            }

            /// This rule with the setting `name` unset. A user's rule stays as it is.
            pub(crate) fn without(&self, name: &str) -> Self {
                match self.built_in() {
                    $(Some(BuiltIn::$rule(rule)) => rule.without(name).into(),)*
                    None => self.clone(),
                }
            }

            pub(crate) fn with_weight_decay(&self, decay: f64) -> Checked<Self> {
                match self.built_in() {
                    $(Some(BuiltIn::$rule(rule)) => Ok(rule.weight_decay(decay).into()),)*
                    None => self.with_key(WEIGHT_DECAY, decay),
                }
            }
        }
    };
}

each_rule!(built_in);

pub(crate) const LR: &str = "lr";
pub(crate) const WEIGHT_DECAY: &str = "weight_decay";

/// The settings that PyTorch's rules and the first stored files lack. Checkpoints have them only where
/// they differ from their defaults.
pub(crate) const OPTIONAL_SETTINGS: [&str; 3] =
    ["cautious_weight_decay", "normuon", "normuon_beta2"];

impl AnyRule {
    /// The rule's [name](Rule::NAME).
    pub fn name(&self) -> &'static str {
        self.0.name()
    }

    /// The settings, if the rule is `R`.
    pub fn downcast_ref<R: Rule>(&self) -> Option<&R> {
        let rule: &dyn Any = &*self.0;
        rule.downcast_ref()
    }

    pub(crate) fn is_same_rule(&self, other: &Self) -> bool {
        let own: &dyn Any = &*self.0;
        let other: &dyn Any = &*other.0;
        own.type_id() == other.type_id()
    }

    /// Whether the program has set the setting `name`, if that is known.
    pub(crate) fn sets(&self, name: &str) -> Option<bool> {
        Some(self.set_and_unset()?.0.contains(&name))
    }

    /// Whether this is the rule of `default`, with no setting set but those of `names`.
    pub(crate) fn changes_only(&self, default: &Self, names: &[&str]) -> bool {
        let Some((set, _)) = self.set_and_unset() else { return false };
        self.is_same_rule(default) && set.iter().all(|name| names.contains(name))
    }

    /// This rule with every setting set. A setting that was not set gets its value from `parent`, if
    /// that is the same rule.
    pub(crate) fn inheriting(&self, parent: &Self) -> Self {
        let mut parent = parent.clone();
        if let Some(own) = self.downcast_ref::<Muon>()
            && self.is_same_rule(&parent)
        {
            if own.is_set("ns_steps") || own.is_set("ns_coefficients") {
                // A parent's schedule would take the place of those two settings.
                parent = parent.without("ns_schedule");
            }
            if own.is_set("normuon") && !own.normuon {
                parent = parent.without("normuon_beta2");
            }
        }
        self.inheriting_all(&parent)
    }

    /// This rule with every setting set, as a checkpoint needs it.
    pub(crate) fn spelled_out(&self) -> Self {
        self.inheriting_all(self)
    }

    /// A user's rule, with `value` for the setting that serde knows as `key`.
    fn with_key(&self, key: &str, value: f64) -> Checked<Self> {
        let changed = self.to_json().ok().and_then(|mut json| {
            *json.get_mut(key)? = value.into();
            self.with_json(&json).ok()
        });
        changed.ok_or_else(|| ErrorKind::Missing {
            name: format!("a number {key:?} among the settings of the rule {:?}", self.name()),
        })
    }

    pub(crate) fn weight_decay(&self) -> Option<f64> {
        self.spelled_out().to_json().ok()?.get(WEIGHT_DECAY)?.as_f64()
    }

    pub(super) fn traits(&self) -> Checked<Traits> {
        self.0.traits()
    }

    pub(super) fn first_value(&self, array: &str) -> f64 {
        self.0.first_value(array)
    }

    pub(super) fn check_new(&self) -> Checked {
        self.0.check_new()
    }

    pub(crate) fn lr(&self) -> f64 {
        self.0.rate()
    }

    pub(crate) fn with_lr(&self, lr: f64) -> Self {
        self.0.with_rate(lr)
    }

    pub(super) fn to_json(&self) -> serde_json::Result<Value> {
        self.0.to_json()
    }

    /// The JSON of a rule that is [spelled out](Self::spelled_out), as a checkpoint has it.
    pub(super) fn to_stored_json(&self) -> serde_json::Result<Value> {
        let mut stored = self.clone();
        for name in OPTIONAL_SETTINGS.into_iter().filter(|name| self.sets(name) == Some(true)) {
            let unset = stored.without(name);
            if unset.spelled_out().to_json()? == self.to_json()? {
                stored = unset;
            }
        }
        stored.to_json()
    }

    /// Whether the rule is one of ours, and has cautious decay.
    pub(super) fn decays_cautiously(&self) -> bool {
        self.downcast_ref().is_some_and(|rule: &AdamW| rule.cautious_weight_decay)
            || self.downcast_ref().is_some_and(|rule: &Lion| rule.cautious_weight_decay)
            || self.downcast_ref().is_some_and(|rule: &Muon| rule.cautious_weight_decay)
    }

    /// The settings that `json` has for this rule.
    pub(super) fn with_json(&self, json: &Value) -> serde_json::Result<Self> {
        self.0.with_json(json)
    }
}

impl Serialize for AnyRule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.built_in() {
            Some(rule) => rule.serialize(serializer),
            None => Err(ser::Error::custom(format!(
                "{self:?} is not one of cubestep's rules, so it could not be read back"
            ))),
        }
    }
}

impl fmt::Debug for AnyRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.built_in() {
            Some(rule) => rule.fmt(f),
            None => self.name().fmt(f),
        }
    }
}
