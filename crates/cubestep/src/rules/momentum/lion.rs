//! The settings of Lion.

use cubestep_kernels::number::blocks::Code;
use cubestep_kernels::rules::momentum::lion::{LionUpdate, k};

use crate::check;
use crate::error::ErrorKind;
use crate::rules::rule::{Rule, sign};
use crate::rules::settings::rule_settings;

rule_settings! {
    /// Lion, with Burn's formula and defaults. Each weight moves by the whole learning rate at each step.
    pub struct Lion {
        /// The learning rate. The default is 1e-4.
        lr: f64 = 1e-4,
        /// The share of the momentum in the update, and its decay rate, each in [0, 1). The default is (0.9, 0.99).
        betas: (f64, f64) = (0.9, 0.99),
        /// The weight decay, which is apart from the gradient. The default is 0.
        weight_decay: f64 = 0.0,
        /// Whether to climb the gradient. Off by default.
        maximize: bool = false,
        /// Whether a weight decays only in steps that do not move it away from zero (arXiv 2510.12402).
        /// A group cannot change this. Off by default.
        cautious_weight_decay: bool = false,
    }
}

impl Rule for Lion {
    const NAME: &'static str = "lion";
    type Update = LionUpdate;

    fn state(&self) -> &'static [&'static str] {
        &["exp_avg"]
    }

    fn codes(&self) -> Option<&'static [Code]> {
        Some(&[Code::Signed])
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
        let mut values = vec![0.0; k::COUNT];
        values[k::BETA1] = check::beta("beta1", self.betas.0)?;
        values[k::TAKE1] = sign(self.maximize) * (1.0 - self.betas.0);
        values[k::BETA2] = check::beta("beta2", self.betas.1)?;
        values[k::TAKE2] = sign(self.maximize) * (1.0 - self.betas.1);
        values[k::DECAY] = check::non_negative("weight_decay", self.weight_decay)?;
        values.extend(self.cautious_weight_decay.then_some(1.0));
        Ok(values)
    }
}
