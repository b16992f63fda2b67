//! The settings of Adadelta.

use cubestep_kernels::rules::adaptive::adadelta::{AdadeltaUpdate, k};

use crate::check;
use crate::error::ErrorKind;
use crate::rules::rule::{Rule, sign};
use crate::rules::settings::rule_settings;

rule_settings! {
    /// `torch.optim.Adadelta`, with its defaults.
    pub struct Adadelta {
        /// The learning rate. The default is 1.
        lr: f64 = 1.0,
        /// The decay rate of the two averages, from 0 to 1. The default is 0.9.
        rho: f64 = 0.9,
        /// What is added under each root. The default is 1e-6.
        eps: f64 = 1e-6,
        /// The weight decay, which is added to the gradient. The default is 0.
        weight_decay: f64 = 0.0,
        /// Whether to climb the gradient. Off by default.
        maximize: bool = false,
    }
}

impl Rule for Adadelta {
    const NAME: &'static str = "adadelta";
    type Update = AdadeltaUpdate;

    fn state(&self) -> &'static [&'static str] {
        &["square_avg", "acc_delta"]
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
        let mut values = vec![0.0; k::COUNT];
        values[k::RHO] = check::share("rho", self.rho)?;
        values[k::REST] = 1.0 - self.rho;
        values[k::EPS] = check::non_negative("eps", self.eps)?;
        values[k::DECAY] = check::non_negative("weight_decay", self.weight_decay)?;
        values[k::SIGN] = sign(self.maximize);
        Ok(values)
    }
}
