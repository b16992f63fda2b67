//! The settings of Adafactor.

use cubestep_kernels::number::blocks::Code;
use cubestep_kernels::rules::surveyed::adafactor::{AdafactorUpdate, k};

use crate::check;
use crate::error::ErrorKind;
use crate::rules::passes::Passes;
use crate::rules::rule::{Rule, sign};
use crate::rules::settings::rule_settings;

rule_settings! {
    /// `torch.optim.Adafactor`, with its defaults. Every tensor needs a [shape](crate::Parameter::shape). A tensor with
    /// two or more axes keeps only a number for each row and for each column.
    pub struct Adafactor {
        /// The largest step, relative to the weights' root mean square. The default is 1e-2.
        lr: f64 = 1e-2,
        /// Step `t` gives its gradient the share `t^beta2_decay` of the second moment. It is at most 0, and the default
        /// is -0.8.
        beta2_decay: f64 = -0.8,
        /// The least root of the second moment, and the least root mean square that the weights count as having. The
        /// default is (`None`, 1e-3), where `None` is the epsilon of f32, whatever the weights' type.
        eps: (Option<f64>, f64) = (None, 1e-3),
        /// The limit on the update's root mean square, at least 1. The default is 1.
        d: f64 = 1.0,
        /// The weight decay, which is apart from the gradient. The default is 0.
        weight_decay: f64 = 0.0,
        /// Whether to climb the gradient. Off by default.
        maximize: bool = false,
    }
}

impl Rule for Adafactor {
    const NAME: &'static str = "adafactor";
    type Update = AdafactorUpdate;

    fn state(&self) -> &'static [&'static str] {
        &["variance"]
    }

    fn codes(&self) -> Option<&'static [Code]> {
        Some(&[Code::Square])
    }

    fn passes(&self) -> Passes<AdafactorUpdate> {
        Passes::with_lines("row_var", Some("col_var"))
    }

    fn lr_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }

    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
        let fade = -self.beta2_decay;
        let least = self.eps.0.unwrap_or(f32::EPSILON.into());
        check::setting("beta2_decay", self.beta2_decay, fade >= 0.0, "at most 0")?;
        let mut values = vec![0.0; k::COUNT];
        // From this exponent on, the share is 0 in f32 at every step but the first.
        values[k::FADE] = fade.min(200.0);
        values[k::EPS1] = check::non_negative("eps1", least)?;
        values[k::EPS2] = check::non_negative("eps2", self.eps.1)?;
        values[k::D] =
            check::setting("d", check::finite("d", self.d)?, self.d >= 1.0, "at least 1")?;
        values[k::DECAY] = check::non_negative("weight_decay", self.weight_decay)?;
        values[k::SIGN] = sign(self.maximize);
        Ok(values)
    }
}
