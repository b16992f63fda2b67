//! Which parameters a choice applies to.

use burn::module::ParamGroup;
use cubestep::adapter::SelectorExt;
use serde::{Deserialize, Serialize};

use crate::walk::Parameter;

/// [`cubestep::Selector`], with Burn's own groups. A `&str` and a `ParamGroup` convert to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Selector {
    /// The parameters whose whole path matches a pattern, such as `layers.*.bias`. A `*` stands for any
    /// characters, dots included, and a `?` for one character.
    Path(String),
    /// The parameters with fewer axes than this. With 2, they are the biases and the gains of norms.
    RankBelow(usize),
    /// The parameters of one of Burn's groups.
    ParamGroup(ParamGroup),
    /// The parameters that any of these selectors takes.
    Any(Vec<Selector>),
    /// The parameters that all of these selectors take.
    All(Vec<Selector>),
    /// The parameters that this selector does not take.
    Not(Box<Selector>),
    /// The parameters that this selector takes, though it may take none.
    Optional(Box<Selector>),
}

/// A test of a recipe's tensor that asks `takes` of the parameter behind it.
pub(super) fn of_parameter(
    takes: impl Fn(&Parameter) -> bool + Send + Sync + 'static,
) -> impl Fn(&cubestep::ModelTensor) -> bool + Send + Sync + 'static {
    move |tensor| tensor.native.and_then(|native| native.downcast_ref()).is_some_and(&takes)
}

pub(super) fn of_param_group(group: ParamGroup) -> cubestep::Selector {
    let own = group.clone();
    let takes = of_parameter(move |parameter| own.matches(&parameter.id, Some(&parameter.path)));
    cubestep::Selector::of_framework(&group, takes)
}

impl From<Selector> for cubestep::Selector {
    fn from(selector: Selector) -> Self {
        let all = |parts: Vec<Selector>| parts.into_iter().map(Into::into).collect();
        match selector {
            Selector::Path(pattern) => Self::Path(pattern),
            Selector::RankBelow(rank) => Self::RankBelow(rank),
            Selector::ParamGroup(group) => of_param_group(group),
            Selector::Any(parts) => Self::Any(all(parts)),
            Selector::All(parts) => Self::All(all(parts)),
            Selector::Not(part) => Self::Not(Box::new((*part).into())),
            Selector::Optional(part) => Self::Optional(Box::new((*part).into())),
        }
    }
}

impl From<&str> for Selector {
    fn from(pattern: &str) -> Self {
        Self::Path(pattern.into())
    }
}

impl From<String> for Selector {
    fn from(pattern: String) -> Self {
        Self::Path(pattern)
    }
}

impl From<ParamGroup> for Selector {
    fn from(group: ParamGroup) -> Self {
        Self::ParamGroup(group)
    }
}
