//! The settings of RAdam.

use cubestep_kernels::number::blocks::Code;
use cubestep_kernels::rules::adam;
use cubestep_kernels::rules::adam_like::radam::{RAdamUpdate, k};

use crate::check;
use crate::error::ErrorKind;
use crate::rules::adam::{MOMENTS, moment_coefficients};
use crate::rules::rule::{Rule, sign};
use crate::rules::settings::rule_settings;

rule_settings! {
    /// `torch.optim.RAdam`, with its defaults.
    pub struct RAdam {
        /// The learning rate. The default is 1e-3.
        lr: f64 = 1e-3,
        /// The decay rates of the two moments, each in [0, 1). The default is (0.9, 0.999).
        betas: (f64, f64) = (0.9, 0.999),
        /// What is added to the denominator. The default is 1e-8.
        eps: f64 = 1e-8,
        /// The weight decay. The default is 0.
        weight_decay: f64 = 0.0,
        /// Whether the weights decay apart from the gradient, as in AdamW. Off by default.
        decoupled_weight_decay: bool = false,
        /// Whether to climb the gradient. Off by default.
        maximize: bool = false,
    }
}

impl Rule for RAdam {
    const NAME: &'static str = "radam";
    type Update = RAdamUpdate;

    fn state(&self) -> &'static [&'static str] {
        &MOMENTS[..2]
    }

    fn codes(&self) -> Option<&'static [Code]> {
        Some(&[Code::Signed, Code::Square])
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
        let mut values = moment_coefficients(self.betas, self.eps)?;
        values.resize(k::COUNT, 0.0);
        let decay = if self.decoupled_weight_decay { adam::k::DECAY } else { adam::k::L2 };
        values[decay] = check::non_negative("weight_decay", self.weight_decay)?;
        values[adam::k::SIGN] = sign(self.maximize);
        let limit = 2.0 / (1.0 - self.betas.1) - 1.0;
        if limit > 5.0 {
            values[k::OF_LIMIT] = limit / ((limit - 4.0) * (limit - 2.0));
        }
        Ok(values)
    }
}
