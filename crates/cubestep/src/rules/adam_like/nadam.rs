//! The settings of NAdam.

use cubestep_kernels::number::blocks::Code;
use cubestep_kernels::rules::adam;
use cubestep_kernels::rules::adam_like::nadam::{NAdamUpdate, k};

use crate::check;
use crate::error::ErrorKind;
use crate::rules::adam::{MOMENTS, moment_coefficients};
use crate::rules::rule::{Rule, sign};
use crate::rules::settings::rule_settings;

const MU_PRODUCT: &str = "mu_product";

rule_settings! {
    /// `torch.optim.NAdam`, with its defaults.
    pub struct NAdam {
        /// The learning rate. The default is 2e-3.
        lr: f64 = 2e-3,
        /// The decay rates of the two moments, each in [0, 1). The default is (0.9, 0.999).
        betas: (f64, f64) = (0.9, 0.999),
        /// What is added to the denominator. The default is 1e-8.
        eps: f64 = 1e-8,
        /// The weight decay. The default is 0.
        weight_decay: f64 = 0.0,
        /// Whether the weights decay apart from the gradient, as in AdamW. Off by default.
        decoupled_weight_decay: bool = false,
        /// How fast the momentum rises from half of the first beta to all of it. The default is 4e-3.
        momentum_decay: f64 = 4e-3,
        /// Whether to climb the gradient. Off by default.
        maximize: bool = false,
    }
}

impl Rule for NAdam {
    const NAME: &'static str = "nadam";
    type Update = NAdamUpdate;

    fn state(&self) -> &'static [&'static str] {
        &MOMENTS[..2]
    }

    fn codes(&self) -> Option<&'static [Code]> {
        Some(&[Code::Signed, Code::Square])
    }

    fn tensor_state(&self) -> Option<&'static str> {
        Some(MU_PRODUCT)
    }

    fn initial_state(&self, array: &str) -> f64 {
        (array == MU_PRODUCT).into()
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
        let momentum_decay = check::non_negative("momentum_decay", self.momentum_decay)?;
        values[k::FADE] = -(momentum_decay * 0.96f64.ln()).exp_m1();
        Ok(values)
    }
}
