//! Makes an optimizer from candle's variables, and adds variables later.

use std::collections::HashMap;
use std::sync::PoisonError;

use candle_core::{Device, Var};
use candle_nn::VarMap;
use cubestep::adapter::{OptimizerExt, ParameterExt, RecipeExt};
use cubestep::{Assignment, Buffer, ModelTensor, Parameter};

use super::{Optimizer, Releasing, Variable};
use crate::config::OptimizerConfig;
use crate::error::{Error, Result};
use crate::memory::{Memory, dtype_of, storage_id};

/// Whether `name` is that of a batch norm's statistic, which candle keeps in a variable.
pub(super) fn is_running_statistic(name: &str) -> bool {
    matches!(name.rsplit('.').next(), Some("running_mean" | "running_var"))
}

/// A `VarMap`'s names and variables.
pub(super) fn entries(vars: &VarMap) -> HashMap<String, Var> {
    vars.data().lock().unwrap_or_else(PoisonError::into_inner).clone()
}

/// A `VarMap` has another order in each process, and the order decides the last bits of the norm.
fn sorted(vars: impl IntoIterator<Item = (String, Var)>) -> Vec<(String, Var)> {
    let mut vars: Vec<_> = vars.into_iter().take(4 * cubestep::adapter::MAX_TENSORS).collect();
    vars.sort_by(|(a, _), (b, _)| a.cmp(b));
    vars
}

/// A variable to train, with all its names.
struct Candidate {
    name: String,
    aliases: Vec<String>,
    var: Var,
}

impl Candidate {
    /// One for each storage among `vars`. Integers are not trained, as in candle's own optimizers.
    fn all_of(vars: Vec<(String, Var)>) -> Vec<Self> {
        let mut candidates: Vec<Self> = Vec::new();
        let mut indices = HashMap::new();
        for (name, var) in vars {
            if !var.dtype().is_float() || is_running_statistic(&name) {
                continue;
            }
            let index = *indices.entry(storage_id(&var)).or_insert(candidates.len());
            match candidates.get_mut(index) {
                Some(first) => first.aliases.push(name),
                None => candidates.push(Self { name, aliases: Vec::new(), var }),
            }
        }
        candidates
    }

    /// The variable under one of its names, with all its names for patterns to match.
    fn named<'a>(&'a self, name: &'a str, all_names: &'a [String]) -> ModelTensor<'a> {
        let mut tensor = ModelTensor::new(name, self.var.dims());
        tensor.aliases = all_names;
        tensor.native = Some(self.var.as_tensor());
        tensor
    }

    fn tensor(&self) -> ModelTensor<'_> {
        self.named(&self.name, &self.aliases)
    }

    /// Refuses a variable whose names a closure puts in different groups.
    fn check_ties(&self, recipe: &cubestep::Recipe) -> Result {
        let all_names = [std::slice::from_ref(&self.name), &self.aliases].concat();
        for alias in &self.aliases {
            let first = recipe.assign(&self.tensor())?;
            if recipe.assign(&self.named(alias, &all_names))? != first {
                return Err(Error::TiedGroups(self.name.clone(), alias.clone()));
            }
        }
        Ok(())
    }
}

impl OptimizerConfig {
    /// An optimizer for each float variable that `vars` holds now, apart from the running statistics
    /// of batch norms. A variable with several names has the name that is first in the alphabet.
    pub fn init(self, vars: &VarMap) -> Result<Optimizer> {
        self.init_named(entries(vars))
    }

    /// [`init`](Self::init), for these variables alone. Use it to leave some variables frozen, until
    /// you [`add`](Optimizer::add) them.
    pub fn init_named(self, vars: impl IntoIterator<Item = (String, Var)>) -> Result<Optimizer> {
        Optimizer::of(self, sorted(vars), true)
    }
}

impl Optimizer {
    pub(super) fn of(
        OptimizerConfig { recipe, steps_on_host }: OptimizerConfig,
        vars: Vec<(String, Var)>,
        has_names: bool,
    ) -> Result<Self> {
        let candidates = Candidate::all_of(vars);
        if !has_names && recipe.has_selectors() {
            return Err(Error::Unnamed);
        }
        if has_names && candidates.is_empty() {
            return Err(Error::NoVariables);
        }
        candidates.iter().try_for_each(|candidate| candidate.check_ties(&recipe))?;
        let tensors: Vec<_> = candidates.iter().map(Candidate::tensor).collect();
        let assignments = recipe.resolve(&tensors)?;

        let first = candidates.first();
        let device = first.map_or(Device::Cpu, |first| first.var.device().clone());
        let memory =
            Releasing(Memory::of(first.map_or("", |first| &first.name), &device, steps_on_host)?);
        let inner = cubestep::Optimizer::with_recipe(memory.0.device(), &recipe)?;
        let mut optimizer = Self {
            one: Buffer::filled(inner.device(), 1, 1.0f32)?,
            inner,
            recipe,
            variables: Vec::new(),
            storages: Default::default(),
            has_names,
            device,
            refused_rate: None,
            scaled_losses: 0.into(),
            has_stepped: false,
            set_aside: Vec::new(),
            memory,
        };
        optimizer.join(candidates, &assignments)?;
        Ok(optimizer)
    }

    /// Starts to train each variable of `vars` that the optimizer does not have yet, with what the
    /// recipe chooses for it. Use it to unfreeze variables, or after the model has grown.
    pub fn add(&mut self, vars: &VarMap) -> Result {
        self.add_named(entries(vars))
    }

    /// [`add`](Self::add), for these variables alone.
    pub fn add_named(&mut self, vars: impl IntoIterator<Item = (String, Var)>) -> Result {
        self.check_not_swapped()?;
        if !self.has_names {
            return Err(Error::Unnamed);
        }
        let mut candidates = Candidate::all_of(sorted(vars));
        candidates.retain(|candidate| !self.storages.contains(&storage_id(&candidate.var)));
        let mut assignments = Vec::new();
        for candidate in &candidates {
            if self.inner.id(&candidate.name).is_ok() {
                return Err(Error::Replaced(candidate.name.clone()));
            }
            candidate.check_ties(&self.recipe)?;
            assignments.push(self.recipe.assign(&candidate.tensor())?);
        }
        self.join(candidates, &assignments)
    }

    fn join(&mut self, candidates: Vec<Candidate>, assignments: &[Assignment]) -> Result {
        let mut parameters = Vec::new();
        for (Candidate { name, var, .. }, assignment) in candidates.iter().zip(assignments) {
            if !var.device().same_device(&self.device) {
                return Err(Error::Device(name.clone(), var.device().location()));
            }
            let parameter = Parameter::lent(name, var.elem_count()).dtype(dtype_of(name, var)?);
            parameters.push(parameter.shape(var.dims()).assigned(assignment));
        }
        self.inner.add(parameters)?;
        for Candidate { name, var, .. } in candidates {
            let has_average = self.inner.has_average(&name)? && var.elem_count() > 0;
            self.storages.insert(storage_id(&var));
            self.variables.push(Variable { name, var, has_average });
        }
        Ok(())
    }
}
