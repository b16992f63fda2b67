//! What applies to all of an optimizer's groups.

use super::Precision;
use crate::check;
use crate::error::Checked;

/// Clipping, skipping and the loss scale, which are off by default, and the precision.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Options {
    pub(super) max_grad_norm: Option<f64>,
    pub(super) loss_scale: Option<LossScale>,
    skip_nonfinite: bool,
    pub(super) precision: Precision,
    pub(super) seed: u64,
}

/// What the loss is multiplied by before the backward pass, so that small gradients survive f16.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum LossScale {
    /// This positive number.
    Fixed(f64),
    /// It starts at 65,536, halves on a skipped step, doubles after 2,000 clean steps in a row, and
    /// stays within 2^-24 and 2^24.
    Dynamic,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Clips the norm over all gradients to this, as `clip_grad_norm_` does, and turns skipping on.
    /// With infinity, the norm is measured for the [report](crate::Optimizer::report) alone.
    #[must_use]
    pub fn max_grad_norm(mut self, max_norm: f64) -> Self {
        self.max_grad_norm = Some(max_norm);
        self
    }

    /// Divides the gradients by a loss scale, and turns skipping on.
    #[must_use]
    pub fn loss_scale(mut self, scale: LossScale) -> Self {
        self.loss_scale = Some(scale);
        self
    }

    /// Skips a step if any gradient is infinite or NaN: every weight, moment and count stays as it was.
    #[must_use]
    pub fn skip_nonfinite(mut self) -> Self {
        self.skip_nonfinite = true;
        self
    }

    /// Sets how each group holds its tensors, unless it is [given its own](crate::Optimizer::set_precision).
    #[must_use]
    pub fn precision(mut self, precision: Precision) -> Self {
        self.precision = precision;
        self
    }

    /// Seeds stochastic rounding. The default is 0.
    ///
    /// The random bits depend only on this, the tensor's name, the element's index and the tensor's step count.
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// The key of a tensor's noise: the FNV-1a hash of the seed and the name.
    pub(super) fn key(&self, name: &str) -> u64 {
        let bytes = self.seed.to_le_bytes().into_iter().chain(name.bytes());
        bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        })
    }

    pub(super) fn check(&self) -> Checked {
        check::limit("max_grad_norm", self.max_grad_norm.unwrap_or(0.0))?;
        if let Some(LossScale::Fixed(scale)) = self.loss_scale {
            let usable = (scale as f32).is_normal() && (scale.recip() as f32).is_normal();
            check::setting(
                "loss_scale",
                scale,
                scale > 0.0 && usable,
                "positive and normal in f32",
            )?;
        }
        Ok(())
    }

    /// Whether a step measures its gradients before it applies them.
    pub(super) fn judges(&self) -> bool {
        self.skip_nonfinite || self.max_grad_norm.is_some() || self.loss_scale.is_some()
    }

    pub(super) fn first_loss_scale(&self) -> f32 {
        match self.loss_scale {
            None => 1.0,
            Some(LossScale::Fixed(scale)) => scale as f32,
            Some(LossScale::Dynamic) => 65_536.0,
        }
    }

    /// The clean steps after which the loss scale doubles, if it does.
    pub(super) fn growth_interval(&self) -> Option<u32> {
        (self.loss_scale == Some(LossScale::Dynamic)).then_some(2000)
    }
}
