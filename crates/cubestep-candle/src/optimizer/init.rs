//! Makes an optimizer from candle's variables.

use std::collections::{HashMap, HashSet};
use std::sync::PoisonError;

use candle_core::{Device, Var};
use candle_nn::VarMap;
use cubestep::{Buffer, Parameter};

use super::{Optimizer, Releasing, Variable};
use crate::config::OptimizerConfig;
use crate::error::{Error, Result};
use crate::memory::{Memory, dtype_of, storage_id};

impl OptimizerConfig {
    /// An optimizer for each float variable that `vars` holds now. A variable with several names has the name that is
    /// first in the alphabet.
    pub fn init(self, vars: &VarMap) -> Result<Optimizer> {
        let vars = vars.data().lock().unwrap_or_else(PoisonError::into_inner).clone();
        self.init_named(vars)
    }

    /// [`init`](Self::init), for these variables alone. Use it to leave some variables frozen.
    pub fn init_named(self, vars: impl IntoIterator<Item = (String, Var)>) -> Result<Optimizer> {
        let mut vars: Vec<_> = vars.into_iter().take(2 * cubestep::MAX_TENSORS).collect();
        // A `VarMap` has another order in each process, and the order decides the last bits of the norm.
        vars.sort_by(|(a, _), (b, _)| a.cmp(b));
        let optimizer = Optimizer::of(&self, vars, true)?;
        if optimizer.variables.is_empty() { Err(Error::NoVariables) } else { Ok(optimizer) }
    }
}

/// Refuses a variable whose names are in different groups.
fn check_ties(config: &OptimizerConfig, vars: &[(String, Var)]) -> Result {
    let mut firsts = HashMap::new();
    for (name, var) in vars {
        let group = config.group_of(name, var);
        let (first, of_first) = *firsts.entry(storage_id(var)).or_insert((name, group));
        if of_first != group {
            return Err(Error::TiedGroups(first.clone(), name.clone()));
        }
    }
    Ok(())
}

impl Optimizer {
    pub(super) fn of(
        config: &OptimizerConfig,
        mut vars: Vec<(String, Var)>,
        has_names: bool,
    ) -> Result<Self> {
        if !has_names && config.added().next().is_some() {
            return Err(Error::Unnamed);
        }
        // As in candle's own optimizers, integers are not trained.
        vars.retain(|(_, var)| var.dtype().is_float());
        check_ties(config, &vars)?;
        let mut storages = HashSet::new();
        vars.retain(|(_, var)| storages.insert(storage_id(var)));
        let (name, device) =
            vars.first().map_or(("", &Device::Cpu), |(name, var)| (name, var.device()));
        let (memory, device) = (Releasing(Memory::of(name, device)?), device.clone());
        let mut inner =
            cubestep::Optimizer::with_groups(memory.0.device(), &config.groups, config.options)?;

        let groups: Vec<_> = vars.iter().map(|(name, var)| config.group_of(name, var)).collect();
        if let Some(group) = config.added().find(|group| !groups.contains(group)) {
            return Err(Error::EmptyGroup(group.into()));
        }
        let (mut parameters, mut variables) = (Vec::new(), Vec::new());
        for ((name, var), group) in vars.into_iter().zip(groups) {
            if !var.device().same_device(&device) {
                return Err(Error::Device(name, var.device().location()));
            }
            let parameter = Parameter::lent(&name, var.elem_count()).dtype(dtype_of(&name, &var)?);
            parameters.push(parameter.shape(var.dims()).group(group));
            let has_average = inner.average_decay(group)?.is_some() && var.elem_count() > 0;
            variables.push(Variable { name, var, has_average });
        }
        inner.add(parameters)?;

        // Groups that start with one rate keep one rate, even if a warm-up starts from 0.
        let ratios = inner.groups().map(|group| (group.into(), Some(1.0)));
        let mut optimizer = Self {
            ratios: ratios.collect(),
            one: Buffer::filled(inner.device(), 1, 1.0f32)?,
            inner,
            variables,
            storages,
            has_names,
            device,
            refused_rate: None,
            is_scaled: false.into(),
            set_aside: Vec::new(),
            memory,
        };
        optimizer.note_ratios().map(|()| optimizer)
    }
}
