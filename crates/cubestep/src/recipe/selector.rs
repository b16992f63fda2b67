//! Which tensors a choice applies to.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};
use serde_json::Value;
use wildmatch::WildMatch;

use super::tensor::ModelTensor;
use crate::error::{Checked, ErrorKind};

/// Picks tensors for a choice of a [`Recipe`](crate::Recipe). A `&str` converts to a [`Path`](Self::Path).
///
/// Each pattern and each closure must take some tensor of the model, so a misspelt name is an error.
///
/// ```
/// use cubestep::Selector;
/// let selector: Selector = serde_json::from_str(r#"{"any": [{"rank_below": 2}, {"path": "embed.*"}]}"#)?;
/// let same = Selector::Any(vec![Selector::RankBelow(2), "embed.*".into()]);
/// assert_eq!(format!("{selector:?}"), format!("{same:?}"));
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Selector {
    /// The tensors whose whole name matches a pattern, such as `layers.*.bias`. A `*` stands for any
    /// characters, dots included, and a `?` for one character.
    Path(String),
    /// The tensors with fewer axes than this. With 2, they are the biases and the gains of norms. A
    /// model may have no such tensor.
    RankBelow(usize),
    /// The tensors that any of these selectors takes.
    Any(Vec<Selector>),
    /// The tensors that all of these selectors take.
    All(Vec<Selector>),
    /// The tensors that this selector does not take.
    Not(Box<Selector>),
    /// The tensors that this selector takes, though it may take none. Use it for tensors that you
    /// add later in the run.
    Optional(Box<Selector>),
    /// The tensors that a closure is true for: see [`Selector::test`].
    #[serde(rename = "param_group")]
    Test(Test),
}

type Closure = Arc<dyn Fn(&ModelTensor) -> bool + Send + Sync>;

/// The closure of a [`Selector::Test`].
#[derive(Clone)]
pub struct Test {
    /// `None` for a selector that was read by serde, until its adapter has made sense of it.
    closure: Option<Closure>,
    /// The framework's own form of the selector, if it has one.
    json: Option<Value>,
}

impl Selector {
    /// The tensors that `closure` is true for. Such a selector cannot be serialised.
    pub fn test(closure: impl Fn(&ModelTensor) -> bool + Send + Sync + 'static) -> Self {
        Self::Test(Test { closure: Some(Arc::new(closure)), json: None })
    }

    /// See `adapter::SelectorExt`.
    pub(crate) fn of_framework(
        own: &impl Serialize,
        closure: impl Fn(&ModelTensor) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self::Test(Test { closure: Some(Arc::new(closure)), json: serde_json::to_value(own).ok() })
    }

    /// Replaces each of the framework's own selectors that serde has read.
    pub(super) fn bind<G: serde::de::DeserializeOwned>(
        &mut self,
        convert: &impl Fn(G) -> Self,
    ) -> serde_json::Result<()> {
        match self {
            Self::Any(parts) | Self::All(parts) => {
                parts.iter_mut().try_for_each(|part| part.bind(convert))
            }
            Self::Not(part) | Self::Optional(part) => part.bind(convert),
            Self::Test(Test { closure: None, json: Some(json) }) => {
                *self = convert(G::deserialize(&*json)?);
                Ok(())
            }
            Self::Path(_) | Self::RankBelow(_) | Self::Test(_) => Ok(()),
        }
    }

    pub(super) fn takes(&self, tensor: &ModelTensor) -> Checked<bool> {
        Ok(match self {
            Self::Path(pattern) => {
                let pattern = WildMatch::new(pattern);
                tensor.names().any(|name| pattern.matches(name))
            }
            Self::RankBelow(rank) => shape_of(tensor)?.len() < *rank,
            Self::Any(parts) => Self::count_takers(parts, tensor)? > 0,
            Self::All(parts) => Self::count_takers(parts, tensor)? == parts.len(),
            Self::Not(part) => !part.takes(tensor)?,
            Self::Optional(part) => part.takes(tensor)?,
            Self::Test(Test { closure: Some(closure), .. }) => closure(tensor),
            Self::Test(_) => {
                return Err(ErrorKind::Misuse {
                    cause: "the selector \"param_group\" is Burn's own".into(),
                    remedy: "select by \"path\" in any other framework".into(),
                });
            }
        })
    }

    fn count_takers(parts: &[Self], tensor: &ModelTensor) -> Checked<usize> {
        parts.iter().map(|part| part.takes(tensor).map(usize::from)).sum()
    }

    pub(super) fn takes_any(&self, tensors: &[ModelTensor]) -> Checked<bool> {
        for tensor in tensors {
            if self.takes(tensor)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether a model may well have no tensor for this selector.
    pub(super) fn may_be_empty(&self) -> bool {
        match self {
            Self::RankBelow(_) | Self::Optional(_) => true,
            Self::Path(_) | Self::Test(_) => false,
            Self::Any(parts) => parts.iter().all(Self::may_be_empty),
            Self::All(parts) => parts.iter().any(Self::may_be_empty),
            Self::Not(part) => part.may_be_empty(),
        }
    }

    /// The first part of this selector that should take some of `tensors`, and takes none.
    pub(super) fn idle_part(&self, tensors: &[ModelTensor]) -> Checked<Option<&Self>> {
        let parts = match self {
            Self::Any(parts) | Self::All(parts) => &parts[..],
            Self::Not(part) => std::slice::from_ref(&**part),
            _ => &[],
        };
        for part in parts {
            if let Some(idle) = part.idle_part(tensors)? {
                return Ok(Some(idle));
            }
        }
        let is_idle = !self.may_be_empty() && !self.takes_any(tensors)?;
        Ok(is_idle.then_some(self))
    }
}

pub(super) fn shape_of<'a>(tensor: &ModelTensor<'a>) -> Checked<&'a [usize]> {
    tensor.shape.ok_or_else(|| ErrorKind::Misuse {
        cause: format!("the recipe chooses by rank, and {:?} has no shape", tensor.name),
        remedy: "give the tensor its `shape`".into(),
    })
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

impl Serialize for Test {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let message = "a closure cannot be serialised; use `group_by` and a pattern";
        self.json.as_ref().ok_or_else(|| ser::Error::custom(message))?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Test {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self { closure: None, json: Some(Value::deserialize(deserializer)?) })
    }
}

impl fmt::Debug for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.json {
            Some(json) => write!(f, "{json}"),
            None => f.write_str("a closure"),
        }
    }
}
