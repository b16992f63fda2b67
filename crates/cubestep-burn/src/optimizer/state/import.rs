//! Takes over the state of a run that used Burn's Adam or AdamW, or PyTorch.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Seek};
use std::path::Path;
use std::sync::Arc;

use burn::module::ParamId;
use burn::tensor::TensorData;
use cubestep::checkpoint::Loaded;
use cubestep::{Adan, Checkpoint, LoadOptions, Muon, NAdam, OutputAxis};
use rustc_hash::{FxHashMap, FxHashSet};

use super::persist::Notes;
use super::record_file::{Joined, carried_ranges};
use crate::error::{Error, Result};
use crate::optimizer::Optimizer;
use crate::walk::{Parameter, Place};

/// Burn's names for the arrays of Adam's state, beside cubestep's. The last is only for `amsgrad`.
pub(crate) const MOMENTS: [(&str, &str); 3] = [
    ("momentum.moment_1", "exp_avg"),
    ("momentum.moment_2", "exp_avg_sq"),
    ("momentum.max_moment_2", "max_exp_avg_sq"),
];
pub(crate) const TIME: &str = "momentum.time";

/// One parameter's state in the record of one of Burn's optimizers.
pub(crate) struct AdamState {
    pub id: ParamId,
    pub path: String,
    /// `None` if the optimizer was neither Adam nor AdamW.
    pub time: Option<u32>,
    pub moments: [Option<TensorData>; 3],
}

/// How a PyTorch model's parameters correspond to Burn's, for [`Optimizer::import_torch`].
///
/// By default a name is the parameter's path, but for these differences: the variant of an enum has no name, a
/// norm's `gamma` and `beta` are `weight` and `bias`, and so is a `PRelu`'s `alpha`. LoRA's
/// adapters have PEFT's names, such as `layer.lora_A.weight`. The state of each `Linear`'s weight
/// and adapters is transposed.
#[derive(Clone)]
pub struct TorchImport {
    rename: Arc<dyn Fn(&str) -> String + Send + Sync>,
    transpose: Arc<dyn Fn(&Parameter) -> bool + Send + Sync>,
    options: LoadOptions,
}

impl Default for TorchImport {
    fn default() -> Self {
        Self::new()
    }
}

impl TorchImport {
    /// The defaults.
    pub fn new() -> Self {
        let options = LoadOptions::new().keep_settings().keep_weights().take_averages();
        Self {
            rename: Arc::new(str::to_owned),
            transpose: Arc::new(Parameter::is_linear_weight),
            options,
        }
    }

    /// Maps each of PyTorch's names before it is looked up. The result may be a path, or a name as above.
    #[must_use]
    pub fn rename(self, rename: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        Self { rename: Arc::new(rename), ..self }
    }

    /// Chooses the matrices that PyTorch held transposed, in place of [`Parameter::is_linear_weight`].
    #[must_use]
    pub fn transpose(self, transpose: impl Fn(&Parameter) -> bool + Send + Sync + 'static) -> Self {
        Self { transpose: Arc::new(transpose), ..self }
    }

    /// Allows the model to train parameters that the file lacks. They start afresh.
    #[must_use]
    pub fn allow_missing(self) -> Self {
        Self { options: self.options.allow_missing(), ..self }
    }

    /// Allows the file to have tensors that the model lacks.
    #[must_use]
    pub fn allow_extra(self) -> Self {
        Self { options: self.options.allow_extra(), ..self }
    }
}

impl std::fmt::Debug for TorchImport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TorchImport").finish_non_exhaustive()
    }
}

impl Optimizer {
    /// Takes the moments, the step counts and a dynamic loss scale from a file that cubestep's converter made of a
    /// PyTorch run. The groups keep their own settings, and must have the rule that PyTorch had.
    pub fn import_torch(
        &mut self,
        path: impl AsRef<Path>,
        import: &TorchImport,
    ) -> Result<Loaded, Error> {
        let mut checkpoint = Checkpoint::open(path)?;
        let places = self.census.places.iter();
        let by_torch_name = places.clone().map(|place| (&*place.torch_name, place));
        let places: FxHashMap<_, _> =
            by_torch_name.chain(places.map(|place| (&*place.parameter.path, place))).collect();
        let mut paths = BTreeMap::new();
        let mut transposed = BTreeSet::new();
        for tensor in checkpoint.tensors() {
            let name = (import.rename)(&tensor.name);
            let place = places.get(&*name);
            if let Some(Place { parameter, first_path, .. }) = place {
                let is_transposed = (import.transpose)(parameter);
                self.check_torch_axis(first_path, parameter, is_transposed)?;
                transposed.extend(is_transposed.then(|| first_path.clone()));
            }
            paths.insert(tensor.name.clone(), place.map_or(name, |place| place.first_path.clone()));
        }
        let rename = move |name: &str| paths.get(name).map_or(name, String::as_str).to_owned();
        let options =
            import.options.clone().transpose(move |path| transposed.contains(path)).rename(rename);
        self.load_state(&mut checkpoint, &options, &Notes::default())
    }

    /// Refuses a group of Muon that would count other outputs of a matrix than PyTorch did, which are its rows.
    fn check_torch_axis(&self, name: &str, parameter: &Parameter, is_transposed: bool) -> Result {
        let slot = self.roster.named(name).map(|slot| &self.roster.slots[slot]);
        let group = match slot {
            Some(slot) => slot.group.clone(),
            None => self.config.assign(parameter, None)?.group,
        };
        let axis = if is_transposed { OutputAxis::Last } else { OutputAxis::First };
        match self.inner().group::<Muon>(&group) {
            Ok(rule) if rule.output_axis != axis => Err(Error::Import(format!(
                "`transpose` puts the outputs of {name:?} on the axis {axis:?}, unlike its group {group:?}"
            ))),
            _ => Ok(()),
        }
    }

    /// Takes the moments and the step counts from the record of Burn's own Adam or AdamW, as its `save` or a
    /// `Learner` wrote it. A record has no settings, so give this optimizer those of the run.
    ///
    /// Parameters are matched by id if the model was loaded from Burn's record before `init`, and else by path.
    /// As in Burn, a parameter that the record lacks starts afresh. The result lists those as `missing`.
    ///
    /// It also takes the record that a `Learner` wrote of a cubestep optimizer, whatever its size.
    pub fn import_burn(&mut self, path: impl AsRef<Path>) -> Result<Loaded, Error> {
        let path = path.as_ref();
        let unreadable = |error| Error::Import(format!("{path:?}: {error}"));
        match carried_ranges(path).map_err(unreadable)? {
            Some((file, ranges)) => self.import_carried(Joined::of_file(&file, ranges)),
            None => self.import_states(read_record(path).map_err(unreadable)?),
        }
    }

    /// Burn's own records have no settings, so a run that resumes from a record has those of its program.
    pub(crate) fn import_carried(&mut self, state: impl Read + Seek + Send) -> Result<Loaded> {
        self.restore_from(&mut Checkpoint::from_reader(state)?, &LoadOptions::new().keep_settings())
    }

    pub(crate) fn import_states(&mut self, states: Vec<AdamState>) -> Result<Loaded> {
        let mut loaded = Loaded::default();
        let matches = self.match_states(states, &mut loaded.extra)?;
        if matches.is_empty() {
            return Err(Error::Import("the record has no state of the model's parameters".into()));
        }
        let check = |optim: &Self| {
            let mut with_slots =
                matches.iter().filter(|(name, _)| optim.roster.named(name).is_some());
            with_slots.try_for_each(|(name, state)| optim.check_state(name, state))
        };
        check(self)?;
        // A frozen parameter keeps its state for when it thaws.
        let frozen = self.census.frozen.iter().filter(|Parameter { path, .. }| {
            matches.contains_key(path) && self.roster.named(path).is_none()
        });
        let frozen = frozen.map(|parameter| Ok((parameter, self.config.assign(parameter, None)?)));
        let frozen = frozen.collect::<Result<Vec<_>>>()?;
        self.roster.add(self.engine.get_mut(), &frozen)?;
        check(self)?;

        // All that can fail on the host comes before the first write.
        let mut states = Vec::new();
        for (name, AdamState { id, time, moments, .. }) in matches {
            let mut arrays = Vec::new();
            for (&(_, array), data) in MOMENTS.iter().zip(moments) {
                let values = data.map(TensorData::try_into_vec_as::<f32>).transpose();
                let values = values.map_err(|error| Error::Import(error.to_string()))?;
                arrays.extend(values.map(|values| (array, values)));
            }
            states.push((name, id, time.unwrap_or(0), arrays));
        }
        let ids: FxHashMap<_, _> =
            states.iter().map(|(name, id, ..)| (name.clone(), *id)).collect();
        self.discard_accumulated()?;
        let inner = self.engine.get_mut();
        for name in self.roster.slots.iter().map(|slot| &slot.name) {
            inner.reset_state(name)?;
            loaded.missing.extend((!ids.contains_key(name)).then(|| name.clone()));
        }
        for (name, _, steps, arrays) in &states {
            let arrays: Vec<_> =
                arrays.iter().map(|(array, values)| (*array, &values[..])).collect();
            inner.write_state(name, &arrays)?;
            inner.set_step_count(name, *steps)?;
        }
        self.roster.release(&loaded.missing, |name| ids.get(name).copied());
        self.was_loaded = true;
        Ok(loaded)
    }

    /// Each state, by the name that it has here. The states of parameters that the run replaced go to `extra`.
    fn match_states(
        &self,
        states: Vec<AdamState>,
        extra: &mut Vec<String>,
    ) -> Result<BTreeMap<String, AdamState>> {
        let frozen = self.census.frozen.iter().map(|parameter| (parameter.id, &parameter.path));
        let names: FxHashMap<_, _> = frozen
            .chain(self.roster.slots.iter().map(|slot| (slot.parameter.id, &slot.name)))
            .collect();
        let (known, mut matches): (FxHashSet<_>, _) = (names.values().collect(), BTreeMap::new());
        let keeps_ids = states.iter().any(|state| names.contains_key(&state.id));
        for state in states {
            let name = match names.get(&state.id) {
                Some(&name) => name.clone(),
                None if keeps_ids => {
                    extra.push(state.path);
                    continue;
                }
                None if known.contains(&&state.path) => state.path.clone(),
                None => {
                    return Err(Error::Import(format!(
                        "the model has no parameter {:?}",
                        state.path
                    )));
                }
            };
            if let Some(twin) = matches.insert(name, state) {
                return Err(Error::SharedPath(twin.path));
            }
        }
        Ok(matches)
    }

    fn check_state(&self, name: &str, state: &AdamState) -> Result {
        let refuse =
            |reason: String| Err(Error::Import(format!("the record's state of {name:?} {reason}")));
        if state.time.is_none() || state.moments[0].is_none() {
            return refuse("is not that of Adam or AdamW".into());
        }
        // These rules have Adam's arrays, and others that would not fit the step count.
        let group = self.roster.named(name).map_or("", |slot| &self.roster.slots[slot].group);
        if self.inner().group::<NAdam>(group).is_ok() || self.inner().group::<Adan>(group).is_ok() {
            return refuse("is only a part of what its rule here has".into());
        }
        let shape = self.inner().shape(name)?.unwrap_or_default();
        for ((_, array), data) in MOMENTS.iter().zip(&state.moments) {
            match (data, self.inner().read(name, array, 0..0).is_ok()) {
                (Some(_), false) => {
                    return refuse(format!("has {array}, and its rule here does not"));
                }
                (None, true) => return refuse(format!("lacks {array}, which its rule here has")),
                (Some(data), true) if data.shape()[..] != *shape || !data.dtype().is_float() => {
                    return refuse(format!(
                        "is {:?} of shape {:?}, not {shape:?}",
                        data.dtype(),
                        &data.shape()[..]
                    ));
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// The states in a burnpack file, whose metadata maps each parameter's id to its path.
fn read_record(path: &Path) -> Result<Vec<AdamState>, Box<dyn std::error::Error>> {
    let reader = burn_pack::Reader::from_file(path)?;
    let paths = reader.metadata().clone();
    let scalars = reader.scalars().clone();
    let mut tensors = FxHashMap::default();
    for tensor in reader.into_tensors()? {
        let (name, dtype, shape, _, bytes) = tensor.into_parts()?;
        tensors.insert(name, TensorData::try_from_bytes(bytes, shape, dtype)?);
    }
    let states = paths.into_iter().filter_map(|(id, path)| {
        Some(AdamState {
            id: id.parse::<u64>().ok()?.into(),
            path,
            time: scalars.get(&format!("{id}.{TIME}")).and_then(|&time| time.try_into().ok()),
            moments: MOMENTS.map(|(array, _)| tensors.remove(&format!("{id}.{array}"))),
        })
    });
    Ok(states.collect())
}
