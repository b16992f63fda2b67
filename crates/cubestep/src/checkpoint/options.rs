//! The options of a save and of a load, and what a load reports.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::Arc;

/// How a checkpoint is written. The [module](super) has an example.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SaveOptions {
    pub(super) compact: bool,
    pub(super) metadata: BTreeMap<String, String>,
}

impl SaveOptions {
    /// The defaults: format version 1, in which every array is f32, and no metadata.
    pub fn new() -> Self {
        Self::default()
    }

    /// Stores each array as the device holds it, so the file is as small as the state. This is format
    /// version 2.
    #[must_use]
    pub fn compact(mut self) -> Self {
        self.compact = true;
        self
    }

    /// Stores an item of your own, such as the epoch.
    #[must_use]
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }
}

/// The defaults, with this metadata.
impl From<BTreeMap<String, String>> for SaveOptions {
    fn from(metadata: BTreeMap<String, String>) -> Self {
        Self { compact: false, metadata }
    }
}

type OfName<T> = Arc<dyn Fn(&str) -> T + Send + Sync>;

/// How far a checkpoint may differ from the optimizer that loads it. The [module](super) has an example.
#[derive(Clone, Default)]
pub struct LoadOptions {
    pub(crate) keep_settings: bool,
    pub(crate) allow_missing: bool,
    pub(super) allow_extra: bool,
    pub(super) allow_extra_averages: bool,
    pub(crate) keep_weights: bool,
    /// The optimizer's groups that follow another group, and so need not be in the checkpoint.
    pub(crate) variants: HashSet<Arc<str>>,
    pub(super) takes_averages: bool,
    ignore: Option<OfName<bool>>,
    rename: Option<OfName<String>>,
    transpose: Option<OfName<bool>>,
}

impl LoadOptions {
    /// The defaults: the same tensors in the same groups, and the groups take the checkpoint's settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps the program's groups and their settings. Tensors may then be grouped in another way than in the
    /// checkpoint, though each must have the same rule.
    #[must_use]
    pub fn keep_settings(mut self) -> Self {
        self.keep_settings = true;
        self
    }

    /// Allows the optimizer to have tensors and groups that the checkpoint lacks. The load leaves them as they are.
    #[must_use]
    pub fn allow_missing(mut self) -> Self {
        self.allow_missing = true;
        self
    }

    /// Allows the checkpoint to have tensors, groups and averages of the weights that the optimizer
    /// lacks. The load ignores them, and lists the tensors and the averages in [`Loaded`].
    #[must_use]
    pub fn allow_extra(mut self) -> Self {
        self.allow_extra_averages = true;
        self.allow_extra_tensors()
    }

    /// See `adapter::LoadOptionsExt`.
    pub(crate) fn allow_extra_tensors(mut self) -> Self {
        self.allow_extra = true;
        self
    }

    /// Leaves the weights and their master copies alone, whether or not the checkpoint has any.
    /// An average of the weights starts afresh, since the checkpoint's is that of other weights.
    #[must_use]
    pub fn keep_weights(mut self) -> Self {
        self.keep_weights = true;
        self
    }

    /// Maps the name that a tensor has in the checkpoint to the name that it has in the optimizer.
    #[must_use]
    pub fn rename(mut self, rename: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        self.rename = Some(Arc::new(rename));
        self
    }

    /// Transposes the arrays of each matrix for whose name in the optimizer `transpose` is true. The matrix must
    /// have a [shape](crate::Parameter::shape), and be whole both in the optimizer and in one file.
    #[must_use]
    pub fn transpose(mut self, transpose: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.transpose = Some(Arc::new(transpose));
        self
    }

    /// Loads the averages also with [`keep_weights`](Self::keep_weights). Use it if the kept weights are
    /// the checkpoint's own, which you have loaded in another way.
    #[must_use]
    pub fn take_averages(mut self) -> Self {
        self.takes_averages = true;
        self
    }

    /// Whether the checkpoint's averages belong to other weights than the optimizer will have.
    pub(super) fn drops_averages(&self) -> bool {
        self.keep_weights && !self.takes_averages
    }

    /// See `adapter::LoadOptionsExt`.
    pub(crate) fn ignore(mut self, ignore: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.ignore = Some(Arc::new(ignore));
        self
    }

    pub(super) fn ignores(&self, name: &str) -> bool {
        self.ignore.as_ref().is_some_and(|ignore| ignore(name))
    }

    /// See `adapter::LoadOptionsExt`.
    pub(crate) fn allows_extra(&self) -> bool {
        self.allow_extra
    }

    /// See `adapter::LoadOptionsExt`.
    pub(crate) fn keeps_weights(&self) -> bool {
        self.keep_weights
    }

    /// See `adapter::LoadOptionsExt`.
    pub(crate) fn transposes(&self, name: &str) -> bool {
        self.transpose.as_ref().is_some_and(|transpose| transpose(name))
    }

    /// See `adapter::LoadOptionsExt`.
    pub(crate) fn renamed(&self, name: &str) -> String {
        self.rename.as_ref().map_or_else(|| name.into(), |rename| rename(name))
    }
}

impl fmt::Debug for LoadOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadOptions")
            .field("keep_settings", &self.keep_settings)
            .field("allow_missing", &self.allow_missing)
            .field("allow_extra", &self.allow_extra)
            .field("allow_extra_averages", &self.allow_extra_averages)
            .field("keep_weights", &self.keep_weights)
            .field("take_averages", &self.takes_averages)
            .field("renames", &self.rename.is_some())
            .field("transposes", &self.transpose.is_some())
            .finish_non_exhaustive()
    }
}

/// What a load found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loaded {
    /// The metadata that you saved.
    pub metadata: BTreeMap<String, String>,
    /// The optimizer's tensors that the checkpoint lacks, in the order in which they were added.
    pub missing: Vec<String>,
    /// The checkpoint's tensors that the optimizer lacks, by the checkpoint's names and in its order.
    pub extra: Vec<String>,
    /// The optimizer's tensors whose average of the weights is in the checkpoint and was not loaded,
    /// because the tensor keeps no average or because the load kept the weights.
    pub dropped_averages: Vec<String>,
}
