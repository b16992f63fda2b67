//! A rule with its type erased. cubestep's own rules serialise.

use std::any::Any;
use std::sync::Arc;

use cubestep::{Groups, Rule};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};

#[derive(Clone)]
pub(super) struct AnyRule(Arc<dyn Erased>);

trait Erased: Any + Send + Sync {
    fn name(&self) -> &'static str;
    fn as_default(&self) -> Groups;
    fn join(&self, groups: Groups, name: &str) -> Groups;
}

impl<R: Rule> Erased for R {
    fn name(&self) -> &'static str {
        R::NAME
    }

    fn as_default(&self) -> Groups {
        Groups::new(self.clone())
    }

    fn join(&self, groups: Groups, name: &str) -> Groups {
        groups.group(name, self.clone())
    }
}

impl AnyRule {
    pub fn new(rule: impl Rule) -> Self {
        Self(Arc::new(rule))
    }

    /// Groups whose default group has this rule.
    pub fn as_default(&self) -> Groups {
        self.0.as_default()
    }

    /// `groups`, and one more with this rule.
    pub fn join(&self, groups: Groups, name: &str) -> Groups {
        self.0.join(groups, name)
    }
}

/// Implements serde for these rules, each under its name in lower case.
macro_rules! serialised {
    ($($rule:ident),*) => {
        #[derive(Debug, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        enum Known {
            $($rule(cubestep::$rule),)*
        }

        impl AnyRule {
            fn known(&self) -> Option<Known> {
                let rule: &dyn Any = &*self.0;
                None$(.or(rule.downcast_ref().cloned().map(Known::$rule)))*
            }
        }

        impl<'de> Deserialize<'de> for AnyRule {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Ok(match Known::deserialize(deserializer)? {
                    $(Known::$rule(rule) => Self::new(rule),)*
                })
            }
        }
    };
}

serialised!(
    Adadelta, Adafactor, Adagrad, Adam, AdamW, Adamax, Adan, Lamb, Lion, Muon, NAdam, RAdam,
    RmsProp, Sgd
);

impl Serialize for AnyRule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let unknown = || {
            ser::Error::custom(format!(
                "{self:?} is not one of cubestep's rules, so it could not be read back"
            ))
        };
        self.known().ok_or_else(unknown)?.serialize(serializer)
    }
}

impl std::fmt::Debug for AnyRule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.known() {
            Some(known) => known.fmt(f),
            None => self.0.name().fmt(f),
        }
    }
}
