//! Saving and loading the state.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use burn::module::ParamId;
use cubestep::checkpoint::Loaded;
use cubestep::{Checkpoint, DType, LoadOptions, SaveOptions};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Optimizer;
use crate::error::{Error, Result};
use crate::walk::Parameter;

/// The key of the [`Notes`] in a checkpoint's metadata.
const NOTES: &str = "cubestep-burn";

/// What a checkpoint says of the model, as JSON. Checkpoints of the first release have none.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Notes {
    /// The id of each tensor's parameter.
    ids: BTreeMap<String, u64>,
    /// The paths of the parameters that were frozen, and had no state yet.
    frozen: BTreeSet<String>,
    /// The type of each tensor whose parameter `init` did not see, or was replaced.
    later: BTreeMap<String, String>,
}

impl Optimizer {
    /// Saves the state, for a file beside Burn's record of the model, which has the weights.
    ///
    /// If an earlier [`step`](Self::step) failed, the file is still written, and then that error is returned.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.save_with(path, SaveOptions::new())
    }

    /// [`save`](Self::save), with options such as the compact form or metadata of your own.
    pub fn save_with(&mut self, path: impl AsRef<Path>, options: SaveOptions) -> Result<(), Error> {
        self.inner().save_with(path, &self.with_notes(options))?;
        self.engine.settle()
    }

    pub(crate) fn with_notes(&self, options: SaveOptions) -> SaveOptions {
        let (roster, known) = (&self.roster, self.surveyed());
        let later = roster.slots.iter().filter(|slot| !known.contains_key(&*slot.name));
        let frozen =
            self.survey.frozen.iter().filter(|parameter| roster.named(&parameter.path).is_none());
        let notes = Notes {
            ids: roster.ids().map(|(name, id)| (name.into(), id.val())).collect(),
            frozen: frozen.map(|parameter| parameter.path.clone()).collect(),
            later: later
                .map(|slot| (slot.name.clone(), slot.parameter.dtype.to_string()))
                .collect(),
        };
        options.metadata(NOTES, serde_json::json!(notes).to_string())
    }

    /// The parameters that `init` saw, by path.
    pub(super) fn surveyed(&self) -> FxHashMap<&str, &Parameter> {
        self.survey.parameters().map(|parameter| (&*parameter.path, parameter)).collect()
    }

    /// Restores what [`save`](Self::save) wrote, and gives the groups the file's settings. The model must have the
    /// same parameters, but others may be frozen.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.load_with(path, &LoadOptions::new()).map(drop)
    }

    /// [`load`](Self::load), with options such as `keep_settings`. A parameter that the file lacks starts afresh.
    pub fn load_with(
        &mut self,
        path: impl AsRef<Path>,
        options: &LoadOptions,
    ) -> Result<Loaded, Error> {
        self.restore(&mut Checkpoint::open(path)?, options)
    }

    pub(crate) fn restore(
        &mut self,
        checkpoint: &mut Checkpoint,
        options: &LoadOptions,
    ) -> Result<Loaded> {
        if checkpoint.origin() == Some("torch")
            && self.survey.parameters().any(Parameter::is_linear_weight)
        {
            return Err(Error::TorchLayout);
        }
        let notes =
            checkpoint.metadata().get(NOTES).map(|json| serde_json::from_str::<Notes>(json));
        let notes = notes
            .transpose()
            .map_err(|error| Error::Import(error.to_string()))?
            .unwrap_or_default();

        let later = checkpoint.tensors().iter().filter_map(|tensor| {
            let dtype = notes
                .later
                .get(&tensor.name)
                .filter(|_| self.roster.named(&tensor.name).is_none())?;
            let parameter = Parameter {
                id: ParamId::new(),
                path: tensor.name.clone(),
                shape: tensor.shape.clone()?.into(),
                dtype: [DType::F32, DType::F16, DType::Bf16]
                    .into_iter()
                    .find(|own| own.to_string() == *dtype)?,
                is_linear_weight: false,
            };
            Some((parameter, &*tensor.group))
        });
        let later: Vec<_> = later.collect();
        self.roster.add(
            self.engine.get_mut(),
            &later.iter().map(|(own, group)| (own, *group)).collect::<Vec<_>>(),
        )?;
        self.make_room(checkpoint.tensors().iter().map(|tensor| &*tensor.name))?;

        let mut loaded = self.load_state(checkpoint, options, &notes.frozen)?;
        self.roster.release(|name| notes.ids.get(name).map(|&id| id.into()));
        loaded.metadata.remove(NOTES);
        Ok(loaded)
    }

    /// Gives state to each frozen parameter at one of `paths`, so that the parameter can go on where it stopped.
    pub(super) fn make_room<'a>(&mut self, paths: impl Iterator<Item = &'a str>) -> Result {
        let paths: BTreeSet<_> = paths.filter(|path| self.roster.named(path).is_none()).collect();
        let frozen = self.survey.frozen.iter().filter(|parameter| paths.contains(&*parameter.path));
        let new: Vec<_> =
            frozen.map(|parameter| (parameter, self.config.group_of(parameter))).collect();
        self.roster.add(self.engine.get_mut(), &new)
    }

    /// Loads `checkpoint`. It may lack the parameters that were `frozen` when it was saved, and those that were not
    /// trained at `init`.
    pub(super) fn load_state(
        &mut self,
        checkpoint: &mut Checkpoint,
        options: &LoadOptions,
        frozen: &BTreeSet<String>,
    ) -> Result<Loaded> {
        let (inner, lenient) = (self.engine.get_mut(), options.clone().allow_missing());
        let may_lack = |name: &String| {
            let is_trained = |slot| slot < self.survey.trained.len() && !name.contains('#');
            frozen.contains(name) || !self.roster.named(name).is_some_and(is_trained)
        };
        let is_complete = inner
            .check_restore(checkpoint, &lenient)
            .is_ok_and(|found| found.missing.iter().all(may_lack));
        let loaded = inner.restore(checkpoint, if is_complete { &lenient } else { options })?;
        loaded.missing.iter().try_for_each(|name| inner.reset_state(name))?;
        self.was_loaded = true;
        Ok(loaded)
    }
}
