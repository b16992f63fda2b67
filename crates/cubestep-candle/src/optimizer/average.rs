//! Puts the averages of the weights in the variables, and the weights back.

use super::Optimizer;
use crate::error::{Error, Result};

impl Optimizer {
    /// Sets the weights aside, and gives each variable that has an [average](crate::OptimizerConfig::average) the
    /// nearest numbers to that average, for evaluation. A variable that has had no step keeps its weights.
    ///
    /// Until [`swap_out_average`](Self::swap_out_average), a step, a save and a load are errors.
    pub fn swap_in_average(&mut self) -> Result {
        self.check_not_swapped()?;
        let averaged =
            || self.variables.iter().enumerate().filter(|(_, variable)| variable.has_average);
        averaged().next().ok_or(Error::NoAverage("in"))?;
        let copies = averaged()
            .map(|(index, variable)| Ok((index, variable.var.detach().force_contiguous()?)));
        self.set_aside = copies.collect::<Result<_>>()?;
        let (weights, inner): (Vec<_>, _) =
            (averaged().map(|(_, variable)| variable.var.as_tensor()).collect(), &self.inner);
        // SAFETY: writing an average keeps no buffer.
        let swapped = unsafe {
            self.memory.0.lend(&weights, &[], |weights, _| {
                let mut pairs = averaged().zip(weights);
                Ok(pairs.try_for_each(|((_, variable), out)| {
                    inner.write_average(&variable.name, out)
                })?)
            })
        };
        swapped.or_else(|error| self.swap_out_average().and(Err(error)))
    }

    /// Puts back the weights that [`swap_in_average`](Self::swap_in_average) set aside, with the same bits.
    pub fn swap_out_average(&mut self) -> Result {
        self.set_aside.first().ok_or(Error::NoAverage("out"))?;
        self.set_aside
            .iter()
            .try_for_each(|(index, weights)| self.variables[*index].var.set(weights))?;
        self.set_aside.clear();
        Ok(())
    }

    /// Changes the decay of a group's average, from the next step on.
    pub fn set_average(&mut self, group: &str, decay: f64) -> Result {
        Ok(self.inner.set_average(group, decay)?)
    }
}
