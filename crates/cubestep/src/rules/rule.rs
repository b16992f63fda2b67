//! The host's half of an update rule.

use cubestep_kernels::number::blocks::Code;
use cubestep_kernels::rules::Update;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::passes::Passes;
use crate::check;
use crate::error::{Checked, ErrorKind};

/// The settings of an update rule, which a parameter group holds.
///
/// Checkpoints store the settings through serde, as JSON.
pub trait Rule: Clone + Send + Sync + Serialize + DeserializeOwned + 'static {
    /// The rule's name in checkpoints. A checkpoint of one rule is refused by any other rule.
    const NAME: &'static str;

    /// The rule's mathematics.
    type Update: Update;

    /// The names of the arrays that the rule keeps beside each tensor.
    fn state(&self) -> &'static [&'static str];

    /// How each state array is held in [8 bits](crate::MomentType::Block8). With `None`, which is the default, the
    /// rule cannot have 8-bit state.
    fn codes(&self) -> Option<&'static [Code]> {
        None
    }

    /// Whether the state arrays can be [bf16](crate::MomentType::Bf16). The default is true.
    fn takes_bf16_state(&self) -> bool {
        true
    }

    /// The name of a further state array, with one f32 for the whole tensor. By default there is none.
    ///
    /// [`Update::prepare`] finds that number in place of the last coefficient, and leaves its new value there.
    fn tensor_state(&self) -> Option<&'static str> {
        None
    }

    /// What a step does with each tensor. The default is one pass, which updates each element.
    fn passes(&self) -> Passes<Self::Update> {
        Passes::element_wise()
    }

    /// The value that each element of the state array `array` has before the first step. The default is 0.
    ///
    /// The value is read when a tensor is added, and when a load replaces the settings.
    fn initial_state(&self, _array: &str) -> f64 {
        0.0
    }

    /// Whether a tensor must stay in one piece. If so, [`Optimizer::add`](crate::Optimizer::add) refuses a
    /// shard, and a tensor that one buffer cannot hold. The default is false.
    fn needs_whole_tensors(&self) -> bool {
        false
    }

    /// The learning rate, which schedules set.
    fn lr_mut(&mut self) -> &mut f64;

    /// The numbers that [`Update::apply`] gets as `k`, after rounding to f32.
    ///
    /// Return [`ErrorKind::Setting`] for a setting outside its domain.
    fn coefficients(&self) -> Result<Vec<f64>, ErrorKind>;

    /// Further checks of the settings that a program gives. Settings from a checkpoint skip them, so a check
    /// that is added here later leaves older checkpoints usable. By default there are none.
    fn check_new_settings(&self) -> Result<(), ErrorKind> {
        Ok(())
    }
}

/// The learning rate and the coefficients of `rule`, if all are fit for a kernel.
pub(crate) fn checked(rule: &impl Rule) -> Checked<(f64, Vec<f64>)> {
    let lr = check::non_negative("lr", *rule.clone().lr_mut())?;
    let coefficients = rule.coefficients()?;
    for (index, &value) in coefficients.iter().enumerate() {
        check::finite(format_args!("coefficient {index}"), value)?;
    }
    Ok((lr, coefficients))
}

/// What the gradient is multiplied by.
pub(super) fn sign(maximize: bool) -> f64 {
    if maximize { -1.0 } else { 1.0 }
}
