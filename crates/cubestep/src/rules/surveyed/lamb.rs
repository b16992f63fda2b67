//! The settings of LAMB.

use cubestep_kernels::number::blocks::Code;
use cubestep_kernels::rules::adam;
use cubestep_kernels::rules::surveyed::lamb::{LambUpdate, k};

use crate::check;
use crate::error::ErrorKind;
use crate::rules::adam::{MOMENTS, moment_coefficients};
use crate::rules::passes::Passes;
use crate::rules::rule::{Rule, sign};
use crate::rules::settings::rule_settings;
use crate::step::RuleKernels;

rule_settings! {
    /// LAMB, with Burn's formula and defaults: Adam's update, scaled to the norm of each tensor's weights.
    pub struct Lamb {
        /// The learning rate. The default is 1e-3.
        lr: f64 = 1e-3,
        /// The decay rates of the two moments, each in [0, 1). The default is (0.9, 0.999).
        betas: (f64, f64) = (0.9, 0.999),
        /// What is added to the denominator. The default is 1e-6.
        eps: f64 = 1e-6,
        /// The weight decay, which is added to the update before its norm is taken. The default is 0.
        weight_decay: f64 = 0.0,
        /// Whether to scale the update. On by default.
        use_trust_ratio: bool = true,
        /// Whether to climb the gradient. Off by default.
        maximize: bool = false,
    }
}

impl Rule for Lamb {
    const NAME: &'static str = "lamb";
    type Update = LambUpdate;

    fn state(&self) -> &'static [&'static str] {
        &MOMENTS[..2]
    }

    fn codes(&self) -> Option<&'static [Code]> {
        Some(&[Code::Signed, Code::Square])
    }

    fn passes(&self) -> Passes<LambUpdate> {
        Passes::of(RuleKernels::lamb())
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
        let mut values = moment_coefficients(self.betas, self.eps)?;
        values.resize(k::COUNT, 0.0);
        values[adam::k::DECAY] = check::non_negative("weight_decay", self.weight_decay)?;
        values[adam::k::SIGN] = sign(self.maximize);
        values[k::USES_TRUST] = self.use_trust_ratio.into();
        Ok(values)
    }
}
