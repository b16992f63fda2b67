//! The settings of Adamax.

use cubestep_kernels::rules::adam::k;
use cubestep_kernels::rules::adam_like::adamax::AdamaxUpdate;

use crate::check;
use crate::error::ErrorKind;
use crate::rules::adam::moment_coefficients;
use crate::rules::rule::{Rule, sign};
use crate::rules::settings::rule_settings;

rule_settings! {
    /// `torch.optim.Adamax`, with its defaults.
    pub struct Adamax {
        /// The learning rate. The default is 2e-3.
        lr: f64 = 2e-3,
        /// The decay rates of the two moments, each in [0, 1). The default is (0.9, 0.999).
        betas: (f64, f64) = (0.9, 0.999),
        /// What is added to the gradient's magnitude. The default is 1e-8.
        eps: f64 = 1e-8,
        /// The weight decay, which is added to the gradient. The default is 0.
        weight_decay: f64 = 0.0,
        /// Whether to climb the gradient. Off by default.
        maximize: bool = false,
    }
}

impl Rule for Adamax {
    const NAME: &'static str = "adamax";
    type Update = AdamaxUpdate;

    fn state(&self) -> &'static [&'static str] {
        &["exp_avg", "exp_inf"]
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
        let mut values = moment_coefficients(self.betas, self.eps)?;
        values[k::L2] = check::non_negative("weight_decay", self.weight_decay)?;
        values[k::SIGN] = sign(self.maximize);
        Ok(values)
    }
}
