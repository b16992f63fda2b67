//! The settings of SGD.

use cubestep_kernels::number::blocks::Code;
use cubestep_kernels::rules::momentum::sgd::{SgdUpdate, k};

use crate::check;
use crate::error::ErrorKind;
use crate::rules::rule::{Rule, sign};
use crate::rules::settings::rule_settings;

rule_settings! {
    /// `torch.optim.SGD`, with its defaults.
    pub struct Sgd {
        /// The learning rate. The default is 1e-3.
        lr: f64 = 1e-3,
        /// The momentum factor. The default is 0, which needs no state array. So a group cannot change its momentum
        /// from 0 to another value, or back.
        momentum: f64 = 0.0,
        /// The share of the gradient that the momentum does not take in, from 0 to 1. The default is 0.
        dampening: f64 = 0.0,
        /// The weight decay, which is added to the gradient. The default is 0.
        weight_decay: f64 = 0.0,
        /// Whether to use Nesterov's momentum, which needs momentum and no dampening. Off by default.
        nesterov: bool = false,
        /// Whether to climb the gradient. Off by default.
        maximize: bool = false,
    }
}

impl Rule for Sgd {
    const NAME: &'static str = "sgd";
    type Update = SgdUpdate;

    fn state(&self) -> &'static [&'static str] {
        if self.momentum == 0.0 { &[] } else { &["momentum_buffer"] }
    }

    fn codes(&self) -> Option<&'static [Code]> {
        Some(&[Code::Signed][..self.state().len()])
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
        if self.nesterov {
            check::setting(
                "momentum",
                self.momentum,
                self.momentum > 0.0,
                "above 0 with nesterov",
            )?;
            check::setting("dampening", self.dampening, self.dampening == 0.0, "0 with nesterov")?;
        }
        let mut values = vec![0.0; k::COUNT];
        values[k::MOMENTUM] = check::non_negative("momentum", self.momentum)?;
        values[k::FEED] = 1.0 - check::finite("dampening", self.dampening)?;
        values[k::NESTEROV] = self.nesterov.into();
        values[k::DECAY] = check::non_negative("weight_decay", self.weight_decay)?;
        values[k::SIGN] = sign(self.maximize);
        Ok(values)
    }

    fn check_new_settings(&self) -> Result<(), ErrorKind> {
        check::share("dampening", self.dampening).map(drop)
    }
}
