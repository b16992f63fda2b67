//! Learning rates. candle's trait has one rate, which is the default group's. The other groups keep their ratio to it.

use cubestep::Rule;

use super::Optimizer;
use crate::error::{Error, Result};

const DEFAULT: &str = cubestep::Optimizer::DEFAULT_GROUP;

impl Optimizer {
    /// Sets the learning rate of one group alone. `set_learning_rate` then keeps the groups' new ratios.
    pub fn set_lr(&mut self, group: &str, lr: f64) -> Result {
        self.inner.set_lr(group, lr)?;
        if group == DEFAULT {
            self.refused_rate = None;
        } else {
            self.ratios.iter_mut().filter(|own| own.0 == group).for_each(|own| own.1 = None);
        }
        self.note_ratios()
    }

    /// Replaces a group's settings, apart from its learning rate: see [`cubestep::Optimizer::set_group`].
    pub fn set_group(&mut self, name: &str, mut rule: impl Rule) -> Result {
        *rule.lr_mut() = self.inner.lr(name)?;
        Ok(self.inner.set_group(name, rule)?)
    }

    /// While the default group's rate is 0, a group whose rate is 0 too keeps its ratio, and any other has none.
    pub(super) fn note_ratios(&mut self) -> Result {
        let rate = self.inner.lr(DEFAULT)?;
        for (group, ratio) in &mut self.ratios {
            let own = self.inner.lr(group)?;
            *ratio = if rate > 0.0 { Some(own / rate) } else { ratio.filter(|_| own == 0.0) };
        }
        Ok(())
    }

    pub(super) fn rate(&self) -> f64 {
        self.refused_rate.or(self.inner.lr(DEFAULT).ok()).unwrap_or(f64::NAN)
    }

    /// Sets each group's rate. If that fails, each step returns the error until another rate is set.
    pub(super) fn set_rate(&mut self, rate: f64) -> Result {
        self.refused_rate = Some(rate);
        if let Some((group, _)) = self.ratios.iter().find(|(_, ratio)| ratio.is_none()) {
            return Err(Error::NoRatio(group.clone()));
        }
        for (group, ratio) in &self.ratios {
            ratio.iter().try_for_each(|ratio| self.inner.set_lr(group, rate * ratio))?;
        }
        self.refused_rate = None;
        Ok(())
    }
}
