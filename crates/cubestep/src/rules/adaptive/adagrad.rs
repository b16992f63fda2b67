//! The settings of Adagrad.

use cubestep_kernels::rules::adaptive::adagrad::{AdagradUpdate, k};

use crate::check;
use crate::error::ErrorKind;
use crate::rules::rule::{Rule, sign};
use crate::rules::settings::rule_settings;

rule_settings! {
    /// `torch.optim.Adagrad`, with its defaults.
    pub struct Adagrad {
        /// The learning rate. The default is 1e-2.
        lr: f64 = 1e-2,
        /// Step `t` divides the learning rate by `1 + (t - 1) * lr_decay`. The default is 0.
        lr_decay: f64 = 0.0,
        /// The weight decay, which is added to the gradient. The default is 0.
        weight_decay: f64 = 0.0,
        /// The sum of squares before the first step. The default is 0.
        initial_accumulator_value: f64 = 0.0,
        /// What is added to the denominator. The default is 1e-10.
        eps: f64 = 1e-10,
        /// Whether to climb the gradient. Off by default.
        maximize: bool = false,
    }
}

impl Rule for Adagrad {
    const NAME: &'static str = "adagrad";
    type Update = AdagradUpdate;

    fn state(&self) -> &'static [&'static str] {
        &["sum"]
    }

    fn initial_state(&self, _array: &str) -> f64 {
        self.initial_accumulator_value
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
        check::non_negative("initial_accumulator_value", self.initial_accumulator_value)?;
        let mut values = vec![0.0; k::COUNT];
        values[k::LR_DECAY] = check::non_negative("lr_decay", self.lr_decay)?;
        values[k::EPS] = check::non_negative("eps", self.eps)?;
        values[k::DECAY] = check::non_negative("weight_decay", self.weight_decay)?;
        values[k::SIGN] = sign(self.maximize);
        Ok(values)
    }
}
