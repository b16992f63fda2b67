//! Checkpoints. They hold the optimizer's state, and the `VarMap` saves the weights.

use std::collections::BTreeMap;
use std::path::Path;

use cubestep::adapter::LoadOptionsExt;
use cubestep::checkpoint::Loaded;
use cubestep::{Checkpoint, LoadOptions, SaveOptions};

use super::Optimizer;
use super::init::is_running_statistic;
use crate::error::{Error, Result};

impl Optimizer {
    /// Waits for the device, and saves the state, the groups, a dynamic loss scale, any master weights and `metadata`.
    /// Save the weights with `VarMap::save`.
    pub fn save(&self, path: impl AsRef<Path>, metadata: &BTreeMap<String, String>) -> Result {
        self.save_with(path, &metadata.clone().into())
    }

    /// [`save`](Self::save), with options such as the compact form.
    pub fn save_with(&self, path: impl AsRef<Path>, options: &SaveOptions) -> Result {
        self.check_checkpoint()?;
        Ok(self.inner.save_with(path, options)?)
    }

    /// Restores what [`save`](Self::save) wrote, and returns its metadata. Load the weights with `VarMap::load`, before
    /// or after this call. A checkpoint that does not fit changes nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<BTreeMap<String, String>> {
        Ok(self.restore(path, &LoadOptions::new())?.metadata)
    }

    /// [`load`](Self::load), with options.
    pub fn restore(&mut self, path: impl AsRef<Path>, options: &LoadOptions) -> Result<Loaded> {
        self.check_checkpoint()?;
        // Release 0.1.1 kept state for running statistics, though they never had a gradient.
        let options = options.clone().ignore(is_running_statistic);
        let loaded = self.inner.restore(&mut Checkpoint::open(path)?, &options)?;
        *self.scaled_losses.get_mut() = 0;
        Ok(loaded)
    }

    fn check_checkpoint(&self) -> Result {
        if self.has_names { self.check_not_swapped() } else { Err(Error::Unnamed) }
    }
}
