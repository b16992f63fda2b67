//! The settings of Adam and AdamW.

use cubestep_kernels::number::blocks::Code;
use cubestep_kernels::rules::adam::{AdamUpdate, k};

use super::rule::{Rule, sign};
use super::settings::rule_settings;
use crate::check;
use crate::error::ErrorKind;

/// The state arrays, of which the last is only for `amsgrad`.
pub(crate) const MOMENTS: &[&str] = &["exp_avg", "exp_avg_sq", "max_exp_avg_sq"];

/// Defines Adam or AdamW. The two differ only in their name and their decay.
macro_rules! adam {
    ($(#[$doc:meta])* $type:ident, $name:literal, $decay:literal, $coefficient:path $(, $cautious:ident)?) => {
        rule_settings! {
            $(#[$doc])*
            pub struct $type {
                /// The learning rate. The default is 1e-3.
                lr: f64 = 1e-3,
                /// The decay rates of the two moments, each in [0, 1). The default is (0.9, 0.999).
                betas: (f64, f64) = (0.9, 0.999),
                /// What is added to the denominator. The default is 1e-8.
                eps: f64 = 1e-8,
                #[doc = concat!("The weight decay. The default is ", $decay, ".")]
                weight_decay: f64 = $decay,
                /// Whether to divide by the running maximum of the second moment. Off by default.
                amsgrad: bool = false,
                /// Whether to climb the gradient. Off by default.
                maximize: bool = false,
                $(
                    /// Whether a weight decays only in steps that do not move it away from zero (arXiv 2510.12402).
                    /// A group cannot change this. Off by default.
                    $cautious: bool = false,
                )?
            }
        }

        impl Rule for $type {
            const NAME: &'static str = $name;
            type Update = AdamUpdate;

            fn state(&self) -> &'static [&'static str] {
                &MOMENTS[..2 + usize::from(self.amsgrad)]
            }

            // `amsgrad` has no 8-bit codes, since its running maximum would keep the largest upward rounding error.
            fn codes(&self) -> Option<&'static [Code]> {
                (!self.amsgrad).then_some(&[Code::Signed, Code::Square])
            }

            fn lr_mut(&mut self) -> &mut f64 {
                &mut self.lr
            }

            fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
                let mut values = moment_coefficients(self.betas, self.eps)?;
                values[$coefficient] = check::non_negative("weight_decay", self.weight_decay)?;
                values[k::SIGN] = sign(self.maximize);
                $(values.extend(self.$cautious.then_some(1.0));)?
                Ok(values)
            }
        }
    };
}

adam! {
    /// `torch.optim.AdamW`, with its defaults: the weights decay apart from the gradient.
    AdamW, "adamw", 0.01, k::DECAY, cautious_weight_decay
}

adam! {
    /// `torch.optim.Adam`, with its defaults: the decay is added to the gradient.
    Adam, "adam", 0.0, k::L2
}

/// Adam's coefficients, with no decay and no bias correction.
pub(crate) fn moment_coefficients(betas: (f64, f64), eps: f64) -> Result<Vec<f64>, ErrorKind> {
    let mut values = vec![0.0; k::COUNT];
    values[k::BETA1] = check::beta("beta1", betas.0)?;
    values[k::BETA2] = check::beta("beta2", betas.1)?;
    values[k::REST1] = 1.0 - betas.0;
    values[k::REST2] = 1.0 - betas.1;
    values[k::BOOST1] = 1.0;
    values[k::BOOST2] = 1.0;
    values[k::EPS] = check::non_negative("eps", eps)?;
    values[k::SIGN] = 1.0;
    Ok(values)
}
