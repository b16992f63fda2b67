//! Checkpoints, as a folder with a file for each rank.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use cubestep::adapter::{CheckpointExt, LoadOptionsExt};
use cubestep::checkpoint::Loaded;
use cubestep::{Checkpoint, LoadOptions, SaveOptions, ShareSet};

use super::Optimizer;
use crate::error::Result;

impl Optimizer {
    /// Saves each rank's share of the state and the weights in `folder`, which all ranks must see, with the
    /// `metadata` of rank 0. A save that fails or is killed leaves the folder loading as it did before.
    pub fn save(&self, folder: impl AsRef<Path>, metadata: &BTreeMap<String, String>) -> Result {
        self.save_with(folder, &metadata.clone().into())
    }

    /// [`save`](Self::save), with options such as the compact form.
    pub fn save_with(&self, folder: impl AsRef<Path>, options: &SaveOptions) -> Result {
        self.begin_between_steps("save", || {
            self.check_can_train()?;
            self.model.check_no_sums()
        })?;
        let ranks = &self.ranks;
        let id = ranks.value_of(0, RandomState::new().hash_one(()))?;
        let set = ShareSet::new(folder.as_ref(), id, ranks.count());
        let saved = self.model.local.save_share_with(&set, ranks.own(), options);
        // The save has waited for the device, so an exchange that was given up is known by now.
        ranks.all_succeed(self.exchange.check().and(saved.map_err(Into::into)))?;
        let committed = if ranks.own() == 0 { set.commit() } else { Ok(()) };
        ranks.all_succeed(committed.map_err(Into::into))
    }

    /// Loads the state and the weights from a folder that any number of ranks saved, or from the file of a plain
    /// optimizer that owned its weights. It returns the metadata. A checkpoint that does not fit changes nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<BTreeMap<String, String>> {
        Ok(self.restore(path, &LoadOptions::new())?.metadata)
    }

    /// [`load`](Self::load), with options that must be the same on all ranks. It is an error if the ranks open
    /// different saves, as they can while another process saves to `path`.
    pub fn restore(&mut self, path: impl AsRef<Path>, options: &LoadOptions) -> Result<Loaded> {
        let mut checkpoint = self.begin_between_steps("load", || {
            self.check_not_swapped()?;
            let mut checkpoint = Checkpoint::open(path)?;
            self.model.local.check_restore(&mut checkpoint, options)?;
            Ok(checkpoint)
        })?;
        self.ranks.all_agree(&self.describe_load(&checkpoint, options))?;
        self.is_torn = true;
        let restored = self.model.local.restore(&mut checkpoint, options).map_err(Into::into);
        let restored = restored.and_then(|loaded| self.discard_accumulated().map(|()| loaded));
        let loaded = self.ranks.all_succeed(restored)?;
        self.gather()?;
        // After a failed `add`, the exchange does not know the new tensors.
        self.is_torn = self.exchange.means().len() != self.model.weights.len();
        Ok(loaded)
    }

    /// What the ranks of a load must agree on. Closures cannot be compared, so the lines give what they do to each tensor.
    fn describe_load(&self, checkpoint: &Checkpoint, options: &LoadOptions) -> Vec<String> {
        let mut lines = vec![
            format!("the checkpoint with fingerprint {:08x}", checkpoint.fingerprint()),
            format!("{options:?}"),
        ];
        lines.extend(checkpoint.tensors().iter().map(|stored| {
            let fate = match options.renamed(&stored.name) {
                // `transpose` is promised only names that the optimizer has.
                name if !self.model.indices.contains_key(&name) => "ignored".into(),
                name if options.transposes(&name) => format!("transposed as {name:?}"),
                name => format!("as {name:?}"),
            };
            format!("the stored {:?} {fate}", stored.name)
        }));
        lines
    }
}
