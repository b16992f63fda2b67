//! The averages of the weights: as copies, or in the variables themselves.

use std::collections::HashMap;

use candle_core::{DType, Tensor};
use candle_nn::VarMap;
use cubestep::Average;
use cubestep::adapter::OptimizerExt;

use super::init::entries;
use super::{Optimizer, Variable};
use crate::error::{Error, Result};
use crate::memory::storage_id;

fn copy_of(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.detach().force_contiguous()?)
}

/// Whether two tensors hold the same numbers, where one NaN is as good as another.
fn are_same(a: &Tensor, b: &Tensor) -> Result<bool> {
    let is_any_number = a.eq(a)?.maximum(&b.eq(b)?)?;
    let differs = a.ne(b)?.minimum(&is_any_number)?;
    Ok(differs.max_all()?.to_dtype(DType::U32)?.to_scalar::<u32>()? == 0)
}

impl Optimizer {
    /// Replaces `weights`, which hold the trained weights of `variable`, by their average.
    fn write_average(&self, variable: &Variable, weights: &Tensor) -> Result {
        // SAFETY: writing an average keeps no buffer.
        unsafe {
            self.memory.0.lend(&[weights], &[], |out, _| {
                Ok(self.inner.write_average(&variable.name, &out[0])?)
            })
        }
    }

    fn averaged_variables(&self) -> Result<Vec<(usize, &Variable)>> {
        let all = self.variables.iter().enumerate();
        let averaged: Vec<_> = all.filter(|(_, variable)| variable.has_average).collect();
        if averaged.is_empty() { Err(Error::NoAverage("in")) } else { Ok(averaged) }
    }

    /// A copy of each variable of `vars`, by name, with its average in place of its weights if it has
    /// one. Give the copies to `VarBuilder::from_tensors`, or to another model's `VarMap::set`.
    pub fn averaged(&self, vars: &VarMap) -> Result<HashMap<String, Tensor>> {
        self.check_not_swapped()?;
        let ours = self.averaged_variables()?.into_iter();
        let ours: HashMap<_, _> = ours.map(|(_, own)| (storage_id(&own.var), own)).collect();
        let mut copies = HashMap::new();
        let mut has_any_average = false;
        for (name, var) in entries(vars) {
            let copy = copy_of(&var)?;
            if let Some(variable) = ours.get(&storage_id(&var)) {
                self.write_average(variable, &copy)?;
                has_any_average = true;
            }
            copies.insert(name, copy);
        }
        if has_any_average { Ok(copies) } else { Err(Error::NoAverage("in")) }
    }

    /// Sets the weights aside, and gives each variable that has an average the nearest numbers to that
    /// average, for evaluation. A variable whose average has not started keeps its weights.
    ///
    /// Until [`swap_out_average`](Self::swap_out_average), a step, a save and a load are errors.
    /// Dropping the optimizer swaps the averages out too.
    pub fn swap_in_average(&mut self) -> Result {
        self.check_not_swapped()?;
        let averaged = self.averaged_variables()?;
        let copies = averaged.iter().map(|(index, own)| Ok((*index, copy_of(&own.var)?)));
        let copies = copies.collect::<Result<Vec<_>>>()?;
        if let Err(error) =
            averaged.iter().try_for_each(|(_, own)| self.write_average(own, &own.var))
        {
            copies
                .iter()
                .try_for_each(|(index, weights)| self.variables[*index].var.set(weights))?;
            return Err(error);
        }
        self.set_aside = copies;
        Ok(())
    }

    /// Puts back the weights that [`swap_in_average`](Self::swap_in_average) set aside, with the same
    /// bits. A variable that you have set or loaded meanwhile keeps its new weights.
    pub fn swap_out_average(&mut self) -> Result {
        self.set_aside.first().ok_or(Error::NoAverage("out"))?;
        for (index, weights) in &self.set_aside {
            let variable = &self.variables[*index];
            let average = copy_of(weights)?;
            self.write_average(variable, &average)?;
            if are_same(&variable.var.detach(), &average)? {
                variable.var.set(weights)?;
            }
        }
        self.set_aside.clear();
        Ok(())
    }

    /// Makes the averages the weights for good, whether or not they are swapped in.
    pub fn keep_average(&mut self) -> Result {
        if self.set_aside.is_empty() {
            let averaged = self.averaged_variables()?;
            averaged.iter().try_for_each(|(_, own)| self.write_average(own, &own.var))?;
        }
        self.set_aside.clear();
        self.inner.note_averages_are_weights()?;
        self.move_idle_averages(&[])
    }

    /// Changes how a group's averages move, from the next step on.
    pub fn set_average(&mut self, group: &str, average: impl Into<Average>) -> Result {
        Ok(self.inner.set_average(group, average)?)
    }

    /// Changes how all averages move, from the next step on.
    pub fn set_average_all(&mut self, average: impl Into<Average>) -> Result {
        Ok(self.inner.set_average_all(average)?)
    }
}

impl Drop for Optimizer {
    fn drop(&mut self) {
        if !self.set_aside.is_empty()
            && let Err(error) = self.swap_out_average()
        {
            eprintln!("cubestep: the weights could not be put back for their averages: {error}");
        }
    }
}
