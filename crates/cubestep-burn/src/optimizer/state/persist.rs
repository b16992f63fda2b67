//! Saving and loading the state.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use burn::module::ParamId;
use cubestep::adapter::LoadOptionsExt;
use cubestep::checkpoint::{Loaded, TensorInfo};
use cubestep::{Assignment, Checkpoint, DType, LoadOptions, OutputAxis, SaveOptions};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::optimizer::Optimizer;
use crate::optimizer::roster::path_in;
use crate::walk::{Parameter, TorchLayout};

/// The key of the [`Notes`] in a checkpoint's metadata.
pub(crate) const NOTES: &str = "cubestep-burn";

/// The name of a tensor's average among its arrays.
const AVERAGE: &str = "average_weights";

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
    #[serde(flatten)]
    layout: TorchLayout,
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
            self.census.frozen.iter().filter(|parameter| roster.named(&parameter.path).is_none());
        let notes = Notes {
            ids: roster.ids().map(|(name, id)| (name.into(), id.val())).collect(),
            frozen: frozen.map(|parameter| parameter.path.clone()).collect(),
            later: later
                .map(|slot| (slot.name.clone(), slot.parameter.dtype.to_string()))
                .collect(),
            layout: self
                .census
                .torch_layout(roster.slots.iter().map(|slot| (&*slot.name, &slot.parameter))),
        };
        options.metadata(NOTES, serde_json::json!(notes).to_string())
    }

    /// Whether `init` made a slot, and the slot still has its name. Every checkpoint of the model has such a slot.
    fn is_from_init(&self, slot: usize) -> bool {
        self.census
            .trained
            .get(slot)
            .is_some_and(|parameter| parameter.path == self.roster.slots[slot].name)
    }

    /// Restores what [`save`](Self::save) wrote, and gives the groups the file's settings. The model must have the
    /// same parameters, but others may be frozen. An average that this optimizer has no place for
    /// is an error.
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
            && self.census.parameters().any(Parameter::is_linear_weight)
        {
            return Err(Error::TorchLayout);
        }
        let notes =
            checkpoint.metadata().get(NOTES).map(|json| serde_json::from_str::<Notes>(json));
        let notes = notes
            .transpose()
            .map_err(|error| Error::Import(error.to_string()))?
            .unwrap_or_default()
            .renamed(options);

        let renamed = self.step_aside(checkpoint)?;
        let outcome = self.load_state(checkpoint, options, &notes);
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

    /// Loads `checkpoint`, which may have state for frozen parameters and for later ones, and may
    /// lack it. The `notes` name each tensor as `options` rename it.
    pub(super) fn load_state(
        &mut self,
        checkpoint: &mut Checkpoint,
        options: &LoadOptions,
        notes: &Notes,
    ) -> Result<Loaded> {
        let inner = self.inner();
        let lenient = options.clone().allow_missing().allow_extra();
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
            self.census.frozen.iter().map(|parameter| (&*parameter.path, parameter)).collect();
        let mut new = Vec::new();
        let mut unknown = None;
        let is_extra = BTreeSet::from_iter(&extra);
        for tensor in checkpoint.tensors().iter().filter(|tensor| is_extra.contains(&tensor.name)) {
            let name = options.renamed(&tensor.name);
            let parameter = match (frozen.get(&*name), notes.later_parameter(&name, tensor)) {
                (Some(&frozen), _) => Some((frozen.clone(), self.config.assign(frozen, None)?)),
                (None, Some(later)) => Some((later.clone(), self.assign_later(&later, tensor)?)),
                (None, None) => None,
            };
            match parameter {
                Some(parameter) if self.roster.named(&name).is_none() => new.push(parameter),
                _ => _ = unknown.get_or_insert(tensor.name.clone()),
            }
        }
        if let Some(name) = unknown {
            let allowed = inner.check_restore(checkpoint, &options.clone().allow_missing());
            allowed.map_err(|error| mismatch(error, &extra, &name, "is not expected"))?;
        }

        if !options.allows_extra() {
            self.check_averages(checkpoint, options, &new)?;
        }

        let inner = self.engine.get_mut();
        let new: Vec<_> =
            new.iter().map(|(parameter, chosen)| (parameter, chosen.clone())).collect();
        self.roster.add(inner, &new)?;
        let mut loaded = inner.restore(checkpoint, &lenient)?;
        loaded.missing.iter().try_for_each(|name| inner.reset_state(name))?;
        self.roster.release(&loaded.missing, |name| notes.ids.get(name).map(|&id| id.into()));
        loaded.metadata.remove(NOTES);
        self.scale.note_load();
        self.summed.clear();
        self.was_loaded = true;
        Ok(loaded)
    }

    /// What a parameter gets that the model does not have yet. A selector may need the real parameter's
    /// id or layer, so the group and the layout of its `saved` state count.
    fn assign_later(&self, parameter: &Parameter, saved: &TensorInfo) -> Result<Assignment> {
        // The name of a group's variant with another decay begins with the group's name.
        let is_saved_group = |group: &&str| {
            saved
                .group
                .strip_prefix(*group)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with(", "))
        };
        let group = self.inner().groups().filter(is_saved_group).max_by_key(|group| group.len());
        let mut chosen = self.config.assign(parameter, None)?;
        if let Some(group) = group.filter(|&group| group != chosen.group) {
            chosen = self.config.assign(parameter, Some(group))?;
        }
        let saved = saved.layout.clone().unwrap_or_default();
        // A tensor that was not saved as a stack was one matrix.
        chosen.layout.axes = chosen.layout.axes.or(saved.axes).or(Some(cubestep::Axes::Filters));
        chosen.layout.blocks = chosen.layout.blocks.or(saved.blocks);
        Ok(chosen)
    }

    /// Refuses an average that the load would drop. `new` has the parameters that the load adds.
    fn check_averages(
        &self,
        checkpoint: &Checkpoint,
        options: &LoadOptions,
        new: &[(Parameter, Assignment)],
    ) -> Result {
        let inner = self.inner();
        let mut has_average = FxHashMap::default();
        for slot in &self.roster.slots {
            has_average.insert(&slot.name, inner.has_average(&slot.name)?);
        }
        for (parameter, chosen) in new {
            let of_group = inner.average_decay(&chosen.group)?;
            has_average.insert(&parameter.path, chosen.average.is_some() || of_group.is_some());
        }
        for tensor in checkpoint.tensors() {
            let name = options.renamed(&tensor.name);
            let is_saved = tensor.arrays.iter().any(|array| array == AVERAGE);
            if is_saved && has_average.get(&name) == Some(&false) {
                return Err(Error::UnplacedAverage(name));
            }
        }
        Ok(())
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
    /// These notes, with the names that `options` give the tensors.
    fn renamed(mut self, options: &LoadOptions) -> Self {
        let rename = |name: String| options.renamed(&name);
        self.ids = self.ids.into_iter().map(|(name, id)| (rename(name), id)).collect();
        self.frozen = self.frozen.into_iter().map(rename).collect();
        self.later = self.later.into_iter().map(|(name, dtype)| (rename(name), dtype)).collect();
        self.layout.transposed = self.layout.transposed.into_iter().map(rename).collect();
        self
    }

    /// A parameter for one of the later tensors, until the real one claims its state.
    fn later_parameter(&self, name: &str, tensor: &TensorInfo) -> Option<Parameter> {
        let dtype = self.later.get(name)?;
        Some(Parameter {
            id: ParamId::new(),
            path: name.into(),
            shape: tensor.shape.clone()?.into(),
            dtype: [DType::F32, DType::F16, DType::Bf16]
                .into_iter()
                .find(|own| own.to_string() == *dtype)?,
            output_axis: self.layout.transposed.contains(name).then_some(OutputAxis::Last),
            is_transposed_filter: false,
            adapted_id: None,
        })
    }
}
