//! Which state belongs to which parameter.
//!
//! State follows a parameter's id, as Burn's own does, and is named by the parameter's path. Loading a model gives
//! it other ids. So until a state's first step, a parameter with an unknown id may claim it by its path.

use burn::module::ParamId;
use cubestep::adapter::{OptimizerExt, ParameterExt};
use cubestep::{Assignment, Buffer};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::{Error, Result};
use crate::walk::Parameter;

/// The state of one parameter. Its index is that of its tensor in cubestep's optimizer.
pub(crate) struct RosterEntry {
    /// The parameter's path. If a newer parameter has taken that path, it is `path#index`.
    pub name: String,
    pub parameter: Parameter,
    pub group: String,
    pub has_average: bool,
    /// Whether the parameter has had a gradient since the state was made or loaded.
    pub is_claimed: bool,
    pub is_loaded: bool,
    /// The id that the parameter had in the run whose state was loaded.
    pub saved_id: Option<ParamId>,
    /// The identity of the tensor that in-place steps update, and its buffer.
    pub fixed: Option<(u64, Buffer)>,
}

#[derive(Default)]
pub(crate) struct Roster {
    pub slots: Vec<RosterEntry>,
    by_id: FxHashMap<ParamId, usize>,
    by_saved_id: FxHashMap<ParamId, usize>,
    by_name: FxHashMap<String, usize>,
    /// Whether some parameter has come with its saved id. One that does not is then a new parameter.
    keeps_ids: bool,
}

/// The path in a slot's name.
pub(crate) fn path_in(name: &str) -> &str {
    name.split('#').next().unwrap_or(name)
}

impl Roster {
    pub fn named(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    /// The slot that a parameter has claimed.
    pub fn claimed_by(&self, id: ParamId) -> Option<usize> {
        self.by_id.get(&id).copied().filter(|&slot| self.slots[slot].is_claimed)
    }

    /// Adds state for each parameter, with what the recipe has chosen for it, named by its path. No slot may have that name.
    pub fn add(
        &mut self,
        optimizer: &mut cubestep::Optimizer,
        new: &[(&Parameter, Assignment)],
    ) -> Result {
        if new.is_empty() {
            return Ok(());
        }
        for (parameter, assignment) in new {
            parameter.check_axis(optimizer, &assignment.group)?;
        }
        optimizer.add(new.iter().map(|(Parameter { path, shape, dtype, .. }, assignment)| {
            cubestep::Parameter::lent(path, shape.num_elements())
                .shape(shape)
                .dtype(*dtype)
                .assigned(assignment)
        }))?;
        for &(parameter, ref assignment) in new {
            let name = parameter.path.clone();
            let parameter = parameter.clone();
            self.by_id.insert(parameter.id, self.slots.len());
            self.by_name.insert(name.clone(), self.slots.len());
            self.slots.push(RosterEntry {
                has_average: optimizer.has_average(&name)?,
                name,
                parameter,
                group: assignment.group.clone(),
                is_claimed: false,
                is_loaded: false,
                saved_id: None,
                fixed: None,
            });
        }
        Ok(())
    }

    /// Looks among the ids of the model for one that was saved.
    pub fn notice(&mut self, ids: impl IntoIterator<Item = ParamId>) {
        if !self.keeps_ids && !self.by_saved_id.is_empty() {
            self.keeps_ids = ids.into_iter().any(|id| self.by_saved_id.contains_key(&id));
        }
    }

    /// The slot of each of a step's `parameters`, which is a new one for a new parameter.
    pub fn claim(
        &mut self,
        optimizer: &mut cubestep::Optimizer,
        assign: impl Fn(&Parameter) -> Result<Assignment>,
        parameters: &[Parameter],
    ) -> Result<Vec<usize>> {
        let unclaimed =
            parameters.iter().filter(|parameter| self.claimed_by(parameter.id).is_none());
        let mut unclaimed: Vec<_> = unclaimed.collect();
        self.notice(parameters.iter().map(|parameter| parameter.id));
        // Ids go before paths, so that no parameter takes the state of one that has moved.
        unclaimed.sort_by_key(|Parameter { id, .. }| {
            (!self.by_saved_id.contains_key(id), !self.by_id.contains_key(id))
        });
        let shared = self.shared_paths();

        let mut new = Vec::new();
        for parameter in unclaimed {
            match self.free_slot(parameter, self.keeps_ids, &shared)? {
                Some(slot) => self.assign(slot, parameter),
                None => new.push((parameter, assign(parameter)?)),
            }
        }
        let first = self.slots.len();
        let mut displaced = Vec::new();
        let added = new.iter().try_for_each(|(Parameter { path, .. }, _)| {
            let Some(slot) = self.named(path) else { return Ok(()) };
            self.rename(optimizer, slot, self.spare_name(path, slot))
                .map(|()| displaced.push((slot, path)))
        });
        if let Err(error) = added.and_then(|()| self.add(optimizer, &new)) {
            displaced
                .into_iter()
                .try_for_each(|(slot, path)| self.rename(optimizer, slot, path.clone()))?;
            return Err(error);
        }
        self.slots[first..].iter_mut().for_each(|slot| slot.is_claimed = true);
        Ok(parameters.iter().map(|parameter| self.by_id[&parameter.id]).collect())
    }

    /// The slot that each of a model's `parameters` has, or that it would claim in a step.
    pub fn find(&self, parameters: &[&Parameter]) -> Result<Vec<Option<&RosterEntry>>> {
        let is_saved = |parameter: &&Parameter| self.by_saved_id.contains_key(&parameter.id);
        let keeps_ids = self.keeps_ids || parameters.iter().any(is_saved);
        let shared = self.shared_paths();
        let slots = parameters.iter().map(|parameter| match self.claimed_by(parameter.id) {
            Some(slot) => Ok(Some(slot)),
            None => self.free_slot(parameter, keeps_ids, &shared),
        });
        slots.map(|slot| Ok(slot?.map(|slot| &self.slots[slot]))).collect()
    }

    /// The slot that `parameter` may claim, if any. It is an error if only one of the `shared` paths leads there.
    fn free_slot(
        &self,
        parameter: &Parameter,
        keeps_ids: bool,
        shared: &FxHashSet<String>,
    ) -> Result<Option<usize>> {
        let is_free = |&slot: &usize| {
            let RosterEntry { is_claimed, saved_id, .. } = self.slots[slot];
            !is_claimed && (!keeps_ids || saved_id.is_none_or(|saved| saved == parameter.id))
        };
        // State that was loaded is never given up for its shape or type: the step refuses those instead.
        let fits = |&slot: &usize| {
            let RosterEntry { parameter: old, is_loaded, .. } = &self.slots[slot];
            *is_loaded || (&old.shape, old.dtype) == (&parameter.shape, parameter.dtype)
        };
        let known = [&self.by_saved_id, &self.by_id].map(|slots| slots.get(&parameter.id).copied());
        let mut slots = known.into_iter().chain([self.named(&parameter.path)]).flatten();
        match slots.find(|slot| is_free(slot) && fits(slot)) {
            Some(slot) if self.is_guess(slot, parameter) && shared.contains(&parameter.path) => {
                Err(Error::SharedPath(parameter.path.clone()))
            }
            slot => Ok(slot),
        }
    }

    /// Whether `slot` has loaded state that only its path gives to `parameter`.
    fn is_guess(&self, slot: usize, parameter: &Parameter) -> bool {
        self.slots[slot].saved_id.is_some_and(|saved| saved != parameter.id)
    }

    /// The paths at which several parameters of one shape have loaded state.
    fn shared_paths(&self) -> FxHashSet<String> {
        let displaced =
            self.slots.iter().filter(|slot| slot.saved_id.is_some() && slot.name.contains('#'));
        let has_twin = |slot: &&RosterEntry| {
            self.named(path_in(&slot.name))
                .is_some_and(|twin| self.slots[twin].parameter.shape == slot.parameter.shape)
        };
        displaced.filter(has_twin).map(|slot| path_in(&slot.name).into()).collect()
    }

    fn assign(&mut self, index: usize, parameter: &Parameter) {
        let slot = &mut self.slots[index];
        let old = std::mem::replace(&mut slot.parameter.id, parameter.id);
        slot.parameter.output_axis = parameter.output_axis;
        slot.is_claimed = true;
        if self.by_id.get(&old) == Some(&index) {
            self.by_id.remove(&old);
        }
        self.by_id.insert(parameter.id, index);
    }

    fn spare_name(&self, path: &str, slot: usize) -> String {
        let mut names = (slot..).map(|number| format!("{path}#{number}"));
        names.find(|name| self.named(name).is_none()).unwrap_or_default()
    }

    pub fn rename(
        &mut self,
        optimizer: &mut cubestep::Optimizer,
        slot: usize,
        name: String,
    ) -> Result {
        optimizer.rename(&self.slots[slot].name, &name)?;
        self.by_name.remove(&std::mem::replace(&mut self.slots[slot].name, name.clone()));
        self.by_name.insert(name, slot);
        Ok(())
    }

    /// Opens every slot to a new claim, after a load of all but the `missing` names. `saved_id` has the id that a
    /// name was saved with.
    pub fn release(&mut self, missing: &[String], saved_id: impl Fn(&str) -> Option<ParamId>) {
        let missing: FxHashSet<_> = missing.iter().collect();
        (self.by_saved_id, self.keeps_ids) = Default::default();
        for (index, slot) in self.slots.iter_mut().enumerate() {
            slot.is_loaded = !missing.contains(&slot.name);
            (slot.is_claimed, slot.saved_id) = (false, saved_id(&slot.name));
            self.by_saved_id.extend(slot.saved_id.map(|id| (id, index)));
        }
    }

    /// The name of each slot, and the id to save its state with, if the state is any parameter's yet.
    pub fn ids(&self) -> impl Iterator<Item = (&str, ParamId)> {
        let has_lost_ids = !self.keeps_ids && self.slots.iter().any(|slot| slot.is_claimed);
        self.slots.iter().filter_map(
            move |RosterEntry { name, parameter, is_claimed, saved_id, .. }| {
                let loaded = saved_id.map(|saved| if has_lost_ids { parameter.id } else { saved });
                Some((&**name, if *is_claimed { parameter.id } else { loaded? }))
            },
        )
    }
}
