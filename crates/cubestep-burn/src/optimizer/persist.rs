//! Saving and loading the state.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use burn::module::ParamId;
use cubestep::checkpoint::{Loaded, TensorInfo};
use cubestep::{Checkpoint, DType, LoadOptions, SaveOptions};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Optimizer;
use super::roster::path_in;
use crate::error::{Error, Result};
use crate::walk::Parameter;

/// The key of the [`Notes`] in a checkpoint's metadata.
const NOTES: &str = "cubestep-burn";

/// What a checkpoint says of the model, as JSON. Checkpoints of the first release have none.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Notes {
    /// The id of each tensor's parameter.
    ids: BTreeMap<String, u64>,
    /// The paths of the parameters that were frozen, and had no state yet.
    frozen: BTreeSet<String>,
    /// The type of each tensor that `init` did not make, or that has been renamed since.
    later: BTreeMap<String, String>,
}

impl Optimizer {
    /// Saves the state, for a file beside Burn's record of the model, which has the weights.
    ///
    /// If an earlier [`step`](Self::step) failed, the file is still written, and then that error is returned.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.save_with(path, &SaveOptions::new())
    }

    /// [`save`](Self::save), with options such as the compact form or metadata of your own.
    pub fn save_with(
        &mut self,
        path: impl AsRef<Path>,
        options: &SaveOptions,
    ) -> Result<(), Error> {
        self.inner().save_with(path, &self.with_notes(options.clone()))?;
        self.engine.settle()
    }

    pub(crate) fn with_notes(&self, options: SaveOptions) -> SaveOptions {
        let roster = &self.roster;
        let later = (0..roster.slots.len())
            .filter(|&slot| !self.is_from_init(slot))
            .map(|slot| &roster.slots[slot]);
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

    /// Whether `init` made a slot, and the slot still has its name. Every checkpoint of the model has such a slot.
    fn is_from_init(&self, slot: usize) -> bool {
        self.survey
            .trained
            .get(slot)
            .is_some_and(|parameter| parameter.path == self.roster.slots[slot].name)
    }

    /// Restores what [`save`](Self::save) wrote, and gives the groups the file's settings. The model must have the
    /// same parameters, but others may be frozen.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.restore(path, &LoadOptions::new()).map(drop)
    }

    /// [`load`](Self::load), with options such as `keep_settings`. A parameter that the file lacks starts afresh.
    pub fn restore(
        &mut self,
        path: impl AsRef<Path>,
        options: &LoadOptions,
    ) -> Result<Loaded, Error> {
        self.restore_from(&mut Checkpoint::open(path)?, options)
    }

    pub(crate) fn restore_from(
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

        let renamed = self.step_aside(checkpoint)?;
        let outcome = self.load_state(checkpoint, options, &notes, &str::to_owned);
        if outcome.is_err() {
            renamed.into_iter().try_for_each(|(slot, name)| {
                self.roster.rename(self.engine.get_mut(), slot, name)
            })?;
        }
        outcome
    }

    /// Where two models had one path in two shapes, gives the slot of that path the name that its shape has in
    /// `checkpoint`. It returns the slots with their old names.
    fn step_aside(&mut self, checkpoint: &Checkpoint) -> Result<Vec<(usize, String)>> {
        let shapes: FxHashMap<_, _> = checkpoint
            .tensors()
            .iter()
            .map(|tensor| (&*tensor.name, tensor.shape.as_deref()))
            .collect();
        let mut renamed = Vec::new();
        for TensorInfo { name, shape, .. } in checkpoint.tensors() {
            let path = path_in(name);
            let Some(slot) = self.roster.named(path).filter(|_| self.roster.named(name).is_none())
            else {
                continue;
            };
            let own = Some(&self.roster.slots[slot].parameter.shape[..]);
            if shape.as_deref() == own && shapes.get(path).is_some_and(|&other| other != own) {
                self.roster.rename(self.engine.get_mut(), slot, name.clone())?;
                renamed.push((slot, path.into()));
            }
        }
        Ok(renamed)
    }

    /// Loads `checkpoint`, with `options` that rename its tensors as `rename` does. The checkpoint may have state for
    /// frozen parameters and for later ones, and may lack it.
    pub(super) fn load_state(
        &mut self,
        checkpoint: &mut Checkpoint,
        options: &LoadOptions,
        notes: &Notes,
        rename: &dyn Fn(&str) -> String,
    ) -> Result<Loaded> {
        let (inner, lenient) = (self.inner(), options.clone().allow_missing().allow_extra());
        let Loaded { missing, extra, .. } = inner.check_restore(checkpoint, &lenient)?;
        let is_needed = |name: &&String| {
            !notes.frozen.contains(*name)
                && self.roster.named(name).is_some_and(|slot| self.is_from_init(slot))
        };
        if let Some(name) = missing.iter().find(is_needed) {
            let allowed = inner.check_restore(checkpoint, &options.clone().allow_extra());
            allowed.map_err(|error| mismatch(error, &missing, name, "is missing"))?;
        }

        let frozen: FxHashMap<_, _> =
            self.survey.frozen.iter().map(|parameter| (&*parameter.path, parameter)).collect();
        let (mut new, mut unknown, is_extra) = (Vec::new(), None, BTreeSet::from_iter(&extra));
        for tensor in checkpoint.tensors().iter().filter(|tensor| is_extra.contains(&tensor.name)) {
            let name = rename(&tensor.name);
            let as_frozen = frozen
                .get(&*name)
                .map(|&parameter| (parameter.clone(), self.config.group_of(parameter).to_owned()));
            match as_frozen.or_else(|| Some((notes.later_parameter(tensor)?, tensor.group.clone())))
            {
                Some(parameter) if self.roster.named(&name).is_none() => new.push(parameter),
                _ => _ = unknown.get_or_insert(tensor.name.clone()),
            }
        }
        if let Some(name) = unknown {
            let allowed = inner.check_restore(checkpoint, &options.clone().allow_missing());
            allowed.map_err(|error| mismatch(error, &extra, &name, "is not expected"))?;
        }

        let inner = self.engine.get_mut();
        self.roster.add(
            inner,
            &new.iter().map(|(parameter, group)| (parameter, &**group)).collect::<Vec<_>>(),
        )?;
        let mut loaded = inner.restore(checkpoint, &lenient)?;
        loaded.missing.iter().try_for_each(|name| inner.reset_state(name))?;
        self.roster.release(&loaded.missing, |name| notes.ids.get(name).map(|&id| id.into()));
        loaded.metadata.remove(NOTES);
        self.was_loaded = true;
        Ok(loaded)
    }
}

/// The error for `name`, one of the `names` that a load does not match. cubestep's own `error` is about the first.
fn mismatch(error: cubestep::Error, names: &[String], name: &str, fault: &str) -> Error {
    match names[0] == name {
        true => error.into(),
        false => Error::Import(format!("the file's tensor {name:?} {fault}")),
    }
}

impl Notes {
    /// A parameter for one of the later tensors, until the real one claims its state.
    fn later_parameter(&self, tensor: &TensorInfo) -> Option<Parameter> {
        let dtype = self.later.get(&tensor.name)?;
        Some(Parameter {
            id: ParamId::new(),
            path: tensor.name.clone(),
            shape: tensor.shape.clone()?.into(),
            dtype: [DType::F32, DType::F16, DType::Bf16]
                .into_iter()
                .find(|own| own.to_string() == *dtype)?,
            output_axis: None,
        })
    }
}
