//! The settings of Adan.

use cubestep_kernels::rules::adam_like::adan::{AdanUpdate, k};

use crate::check;
use crate::error::ErrorKind;
use crate::rules::rule::{Rule, sign};
use crate::rules::settings::rule_settings;

rule_settings! {
    /// Adan, with Burn's formula and defaults.
    pub struct Adan {
        /// The learning rate. The default is 1e-3.
        lr: f64 = 1e-3,
        /// The decay rates of the gradient's average, of the average of its changes, and of the second moment, each in
        /// [0, 1). The default is (0.98, 0.92, 0.99).
        betas: (f64, f64, f64) = (0.98, 0.92, 0.99),
        /// What is added to the denominator. The default is 1e-8.
        eps: f64 = 1e-8,
        /// The weight decay, which is apart from the gradient. The default is 0.
        weight_decay: f64 = 0.0,
        /// Whether the weights decay as in AdamW, and are not divided by `1 + lr * weight_decay`. Off by default.
        no_prox: bool = false,
        /// Whether to climb the gradient. Off by default.
        maximize: bool = false,
    }
}

impl Rule for Adan {
    const NAME: &'static str = "adan";
    type Update = AdanUpdate;

    fn state(&self) -> &'static [&'static str] {
        &["exp_avg", "exp_avg_diff", "exp_avg_sq", "neg_pre_grad"]
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
        let mut values = vec![0.0; k::COUNT];
        values[k::BETA1] = check::beta("beta1", self.betas.0)?;
        values[k::REST1] = 1.0 - self.betas.0;
        values[k::BETA2] = check::beta("beta2", self.betas.1)?;
        values[k::REST2] = 1.0 - self.betas.1;
        values[k::BETA3] = check::beta("beta3", self.betas.2)?;
        values[k::REST3] = 1.0 - self.betas.2;
        values[k::EPS] = check::non_negative("eps", self.eps)?;
        values[k::DECAY] = check::non_negative("weight_decay", self.weight_decay)?;
        values[k::SIGN] = sign(self.maximize);
        values[k::PROXIMAL_DECAY] = if self.no_prox { 0.0 } else { self.weight_decay };
        Ok(values)
    }
}
