//! The optimizer of `cubestep-mpi`, with saves and loads that leave the Burn model whole.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::Arc;

use cubestep::adapter::LoadOptionsExt;
use cubestep::checkpoint::Loaded;
use cubestep::{Checkpoint, LoadOptions, SaveOptions};
use serde::{Deserialize, Serialize};

use super::untrained::{Contents, Statistic};
use crate::error::{Error, Result};
use crate::optimizer::{NOTES, Scale};
use crate::tensors::Queue;
use crate::walk::TorchLayout;

/// The optimizer of `cubestep-mpi` within a [`ShardedOptimizer`](crate::ShardedOptimizer), to which
/// it dereferences.
///
/// It cannot reach the model. So its saves and loads refuse a model with running statistics, or
/// whose frozen parameters have been replaced. For those, call the sharded optimizer's own
/// [`save`](crate::ShardedOptimizer::save) and [`load`](crate::ShardedOptimizer::load).
pub struct ShardedInner {
    pub(super) optimizer: cubestep_mpi::Optimizer,
    pub(super) queue: Arc<Queue>,
    pub(super) scale: Arc<Scale>,
    pub(super) layout: TorchLayout,
    /// The untrained tensors as `init_sharded` left them.
    pub(super) untrained: Contents,
    /// Whether a step has been given a model with other untrained tensors.
    pub(super) has_changed: bool,
}

/// What a sharded checkpoint says of the model, as JSON. Those of release 0.1.1 say nothing.
#[derive(Default, Serialize, Deserialize)]
struct Notes {
    #[serde(flatten)]
    layout: TorchLayout,
    #[serde(flatten)]
    untrained: Contents,
}

impl ShardedInner {
    /// [`cubestep_mpi::Optimizer::save`].
    pub fn save(
        &mut self,
        folder: impl AsRef<Path>,
        metadata: &BTreeMap<String, String>,
    ) -> Result<(), Error> {
        self.save_with(folder, &metadata.clone().into())
    }

    /// [`cubestep_mpi::Optimizer::save_with`].
    pub fn save_with(
        &mut self,
        folder: impl AsRef<Path>,
        options: &SaveOptions,
    ) -> Result<(), Error> {
        let untrained = if self.has_changed || !self.untrained.statistics.is_empty() {
            Err(Error::ModelOutOfReach)
        } else {
            Ok(self.untrained.clone())
        };
        self.save_model(folder.as_ref(), options, untrained)
    }

    /// [`cubestep_mpi::Optimizer::load`].
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<BTreeMap<String, String>, Error> {
        Ok(self.restore(path, &LoadOptions::new())?.metadata)
    }

    /// [`cubestep_mpi::Optimizer::restore`].
    pub fn restore(
        &mut self,
        path: impl AsRef<Path>,
        options: &LoadOptions,
    ) -> Result<Loaded, Error> {
        let own = self.untrained.clone();
        let has_changed = self.has_changed;
        let (loaded, _) = self.restore_model(path.as_ref(), options, |stored| {
            let needs_model =
                !stored.statistics.is_empty() || (has_changed && !stored.frozen_sums.is_empty());
            if needs_model { Err(Error::ModelOutOfReach) } else { Ok(own) }
        })?;
        Ok(loaded)
    }

    /// If `outcome` is an error, makes the other ranks' next collective call fail too.
    pub(super) fn on_all_ranks<T>(&mut self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| drop(self.optimizer.refuse_step(error.to_string())))
    }

    pub(super) fn save_model(
        &mut self,
        folder: &Path,
        options: &SaveOptions,
        untrained: Result<Contents>,
    ) -> Result {
        let notes = Notes { layout: self.layout.clone(), untrained: self.on_all_ranks(untrained)? };
        let options = options.clone().metadata(NOTES, serde_json::json!(notes).to_string());
        Ok(self.optimizer.save_with(folder, &options)?)
    }

    /// Loads the state and the trained weights, and returns the statistics that the model must get.
    /// `of_model` is given the checkpoint's untrained tensors, and returns the model's.
    pub(super) fn restore_model(
        &mut self,
        path: &Path,
        options: &LoadOptions,
        of_model: impl FnOnce(&Contents) -> Result<Contents>,
    ) -> Result<(Loaded, BTreeMap<String, Statistic>)> {
        let checked = self.check_restore(path, options, of_model);
        let checked = self.on_all_ranks(checked)?;
        let mut loaded = self.optimizer.restore(path, options)?;
        self.scale.note_load();
        if loaded.metadata.remove(NOTES) != checked.notes {
            return Err(Error::Import(format!("{path:?} was saved anew meanwhile; load it again")));
        }
        if let Some(first) = checked.missing.first() {
            eprintln!(
                "cubestep: warning: the checkpoint lacks running statistics such as {first:?}, so \
                 they stay as they are; load them from Burn's record before `init_sharded`"
            );
        }
        loaded.missing.extend(checked.missing);
        Ok((loaded, checked.statistics))
    }

    fn check_restore(
        &self,
        path: &Path,
        options: &LoadOptions,
        of_model: impl FnOnce(&Contents) -> Result<Contents>,
    ) -> Result<Checked> {
        let checkpoint = Checkpoint::open(path)?;
        if checkpoint.origin() == Some("torch")
            && let Some(name) = self.layout.transposed.iter().find(|name| !options.transposes(name))
        {
            return Err(Error::Import(format!(
                "PyTorch holds {name:?} transposed; take the state with `import_torch` on one \
                 device, `save` it, and restore that file with `keep_weights().take_averages()`"
            )));
        }
        let json = checkpoint.metadata().get(NOTES);
        let mut checked = Checked { notes: json.cloned(), ..Checked::default() };
        if options.keeps_weights() {
            return Ok(checked);
        }
        let notes = json.map(|json| serde_json::from_str::<Notes>(json)).transpose();
        let notes = notes.map_err(|error| Error::Import(error.to_string()))?;
        let stored = notes.unwrap_or_default().untrained;
        let mut own = of_model(&stored)?;

        for (name, sum) in &stored.frozen_sums {
            let name = options.renamed(name);
            if own.frozen_sums.get(&name).is_some_and(|own| own != sum) {
                return Err(Error::FrozenDiffers(name));
            }
        }
        for (name, statistic) in stored.statistics {
            let name = options.renamed(&name);
            match own.statistics.remove(&name) {
                Some(own)
                    if own.shape == statistic.shape && own.bits.len() == statistic.bits.len() =>
                {
                    checked.statistics.insert(name, statistic);
                }
                None if options.allows_extra() => {}
                _ => {
                    return Err(Error::Import(format!(
                        "the model has no running statistics {name:?} of shape {:?}",
                        statistic.shape
                    )));
                }
            }
        }
        checked.missing = own.statistics.into_keys().collect();
        Ok(checked)
    }
}

/// A load that fits the model's untrained tensors.
#[derive(Default)]
struct Checked {
    /// The checkpoint's notes, as it had them for the check.
    notes: Option<String>,
    statistics: BTreeMap<String, Statistic>,
    /// The paths of the model's running statistics that the checkpoint lacks.
    missing: Vec<String>,
}

/// The optimizer's own drop puts back any weights that are set aside, which must follow Burn's work.
impl Drop for ShardedInner {
    fn drop(&mut self) {
        // A failure of earlier work belongs to the tensors that it was to compute.
        drop(self.queue.barrier());
    }
}

impl Deref for ShardedInner {
    type Target = cubestep_mpi::Optimizer;

    fn deref(&self) -> &Self::Target {
        &self.optimizer
    }
}

impl DerefMut for ShardedInner {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.optimizer
    }
}

impl std::fmt::Debug for ShardedInner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.optimizer.fmt(f)
    }
}
