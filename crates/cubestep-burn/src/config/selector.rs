//! Which parameters a group takes.

use std::sync::Arc;

use burn::module::ParamGroup;
use serde::{Deserialize, Serialize, Serializer, ser};
use wildmatch::WildMatch;

use crate::walk::Parameter;

/// Chooses the parameters of a group, for [`OptimizerConfig::group_by`](super::OptimizerConfig::group_by).
/// A `&str` and a `ParamGroup` convert to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Selector {
    /// Those whose whole path matches a pattern, such as `layers.*.bias`. A `*` stands for any characters, dots
    /// included, and a `?` for one.
    Path(String),
    /// Those with fewer axes than this. With 2, they are the biases and the parameters of norms.
    RankBelow(usize),
    /// Those of one of Burn's groups.
    ParamGroup(ParamGroup),
    /// Those that any of these chooses.
    Any(Vec<Selector>),
}

impl Selector {
    pub(super) fn includes(&self, parameter: &Parameter) -> bool {
        match self {
            Self::Path(pattern) => WildMatch::new(pattern).matches(&parameter.path),
            Self::RankBelow(rank) => parameter.rank() < *rank,
            Self::ParamGroup(group) => group.matches(&parameter.id, Some(&parameter.path)),
            Self::Any(selectors) => selectors.iter().any(|selector| selector.includes(parameter)),
        }
    }
}

impl From<&str> for Selector {
    fn from(pattern: &str) -> Self {
        Self::Path(pattern.into())
    }
}

impl From<ParamGroup> for Selector {
    fn from(group: ParamGroup) -> Self {
        Self::ParamGroup(group)
    }
}

#[derive(Clone, Deserialize)]
#[serde(from = "Selector")]
pub(super) enum Takes {
    Selected(Selector),
    Closure(Arc<dyn Fn(&Parameter) -> bool + Send + Sync>),
}

impl Takes {
    pub fn includes(&self, parameter: &Parameter) -> bool {
        match self {
            Self::Selected(selector) => selector.includes(parameter),
            Self::Closure(takes) => takes(parameter),
        }
    }
}

impl From<Selector> for Takes {
    fn from(selector: Selector) -> Self {
        Self::Selected(selector)
    }
}

impl Serialize for Takes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Selected(selector) => selector.serialize(serializer),
            Self::Closure(_) => {
                Err(ser::Error::custom("a group's closure cannot be serialised; use `group_by`"))
            }
        }
    }
}

impl std::fmt::Debug for Takes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Selected(selector) => selector.fmt(f),
            Self::Closure(_) => f.write_str("a closure"),
        }
    }
}
