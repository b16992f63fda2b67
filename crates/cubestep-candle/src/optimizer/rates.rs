//! Learning rates. candle's trait has one rate, and each variable's rate is a multiple of it.

use cubestep::AnyRule;
use cubestep::adapter::OptimizerExt;

use super::Optimizer;
use crate::error::Result;

impl Optimizer {
    /// Sets the learning rate of one group alone. `set_learning_rate` then keeps the groups' new ratios.
    pub fn set_lr(&mut self, group: &str, lr: f64) -> Result {
        self.inner.set_lr(group, lr)?;
        if group == cubestep::Optimizer::DEFAULT_GROUP {
            self.refused_rate = None;
        }
        Ok(())
    }

    /// Replaces a group's settings: see [`cubestep::Optimizer::set_group`]. The group keeps its rate,
    /// and a `rule` with another `lr` is an error.
    pub fn set_group(&mut self, name: &str, rule: impl Into<AnyRule>) -> Result {
        Ok(self.inner.set_group_but_rate(name, rule)?)
    }

    pub(super) fn rate(&self) -> f64 {
        self.refused_rate.unwrap_or(self.inner.learning_rate())
    }

    /// Sets the one rate. If that fails, each step returns the error until another rate is set.
    pub(super) fn set_rate(&mut self, rate: f64) -> Result {
        self.refused_rate = Some(rate);
        self.inner.set_learning_rate(rate)?;
        self.refused_rate = None;
        Ok(())
    }
}
