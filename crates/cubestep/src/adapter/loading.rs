//! For an adapter that loads weights itself, or that loads on several ranks.

use crate::checkpoint::{Checkpoint, LoadOptions};

/// What an adapter can do with [`LoadOptions`].
pub trait LoadOptionsExt {
    /// [`allow_extra`](LoadOptions::allow_extra) for tensors and groups alone, for an adapter that judges
    /// the extra tensors itself.
    #[must_use]
    fn allow_extra_tensors(self) -> Self;

    /// Passes over the checkpoint's tensors of these names, if the optimizer lacks them.
    #[must_use]
    fn ignore(self, ignore: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self;

    /// Whether the checkpoint may have tensors that the optimizer lacks.
    fn allows_extra(&self) -> bool;

    /// Whether the load leaves the weights as they are.
    fn keeps_weights(&self) -> bool;

    /// Whether the load transposes the tensor that the optimizer calls `name`.
    fn transposes(&self, name: &str) -> bool;

    /// The optimizer's name for the tensor that the checkpoint calls `name`.
    fn renamed(&self, name: &str) -> String;
}

impl LoadOptionsExt for LoadOptions {
    fn allow_extra_tensors(self) -> Self {
        Self::allow_extra_tensors(self)
    }

    fn ignore(self, ignore: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self::ignore(self, ignore)
    }

    fn allows_extra(&self) -> bool {
        Self::allows_extra(self)
    }

    fn keeps_weights(&self) -> bool {
        Self::keeps_weights(self)
    }

    fn transposes(&self, name: &str) -> bool {
        Self::transposes(self, name)
    }

    fn renamed(&self, name: &str) -> String {
        Self::renamed(self, name)
    }
}

/// What an adapter can do with a [`Checkpoint`].
pub trait CheckpointExt {
    /// A number that tells one save from another, so that processes can check that they opened the same save. In a
    /// file with no checksums, the number covers only the metadata. It may differ between releases.
    fn fingerprint(&self) -> u32;
}

impl CheckpointExt for Checkpoint<'_> {
    fn fingerprint(&self) -> u32 {
        Self::fingerprint(self)
    }
}
