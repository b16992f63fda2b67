//! The settings of RMSprop.

use cubestep_kernels::number::blocks::Code;
use cubestep_kernels::rules::adaptive::rmsprop::{RmsPropUpdate, k};

use crate::check;
use crate::error::ErrorKind;
use crate::rules::rule::{Rule, sign};
use crate::rules::settings::rule_settings;

rule_settings! {
    /// `torch.optim.RMSprop`, with its defaults.
    pub struct RmsProp {
        /// The learning rate. The default is 1e-2.
        lr: f64 = 1e-2,
        /// The decay rate of the averages, from 0 to 1. The default is 0.99.
        alpha: f64 = 0.99,
        /// What is added to the denominator. The default is 1e-8.
        eps: f64 = 1e-8,
        /// The weight decay, which is added to the gradient. The default is 0.
        weight_decay: f64 = 0.0,
        /// The momentum factor. The default is 0, which needs no state array. So a group cannot change its momentum
        /// from 0 to another value, or back.
        momentum: f64 = 0.0,
        /// Whether to divide by the gradient's deviation, and not by its root mean square. Off by default.
        centered: bool = false,
        /// Whether to climb the gradient. Off by default.
        maximize: bool = false,
    }
}

impl Rule for RmsProp {
    const NAME: &'static str = "rmsprop";
    type Update = RmsPropUpdate;

    fn state(&self) -> &'static [&'static str] {
        match (self.centered, self.momentum != 0.0) {
            (false, false) => &["square_avg"],
            (false, true) => &["square_avg", "momentum_buffer"],
            (true, false) => &["square_avg", "grad_avg"],
            (true, true) => &["square_avg", "grad_avg", "momentum_buffer"],
        }
    }

    fn codes(&self) -> Option<&'static [Code]> {
        (!self.centered).then(|| &[Code::Square, Code::Signed][..self.state().len()])
    }

    // A variance is the difference of two averages. Their rounding could make it 0, and the step would then be huge.
    fn takes_bf16_state(&self) -> bool {
        !self.centered
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
        let mut values = vec![0.0; k::COUNT];
        values[k::ALPHA] = check::share("alpha", self.alpha)?;
        values[k::REST] = 1.0 - self.alpha;
        values[k::EPS] = check::non_negative("eps", self.eps)?;
        values[k::MOMENTUM] = check::non_negative("momentum", self.momentum)?;
        values[k::CENTERED] = self.centered.into();
        values[k::HAS_MOMENTUM] = (self.momentum != 0.0).into();
        values[k::DECAY] = check::non_negative("weight_decay", self.weight_decay)?;
        values[k::SIGN] = sign(self.maximize);
        Ok(values)
    }
}
