//! What applies to all of an optimizer's groups.

use serde::{Deserialize, Serialize};

use super::loss_scale::{DynamicScale, LossScale};
use crate::check;
use crate::error::Checked;
use crate::rules::Precision;

/// Clipping, skipping and the loss scale, which are off by default, and the precision.
///
/// In serde, a missing key takes its default and an unknown key is an error. JSON has no infinity, so an
/// infinite `max_grad_norm` is the text `"inf"`.
///
/// ```
/// use cubestep::{LossScale, Options};
/// let options: Options = serde_json::from_str(r#"{"max_grad_norm": 1.0, "loss_scale": "dynamic"}"#)?;
/// assert_eq!(options, Options::new().max_grad_norm(1.0).loss_scale(LossScale::Dynamic));
/// assert_eq!(options.get_max_grad_norm(), Some(1.0));
/// assert!(options.skips_nonfinite());
/// assert!(serde_json::from_str::<Options>(r#"{"max_norm": 1.0}"#).is_err());
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    #[serde(with = "limit")]
    max_grad_norm: Option<f64>,
    loss_scale: Option<LossScale>,
    skip_nonfinite: bool,
    precision: Precision,
    seed: u64,
    host_window: Option<u64>,
}

/// A limit that may be infinite. JSON would write infinity as `null`, which turns skipping off too.
mod limit {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    #[derive(Serialize, Deserialize)]
    enum Word {
        #[serde(rename = "inf")]
        Infinite,
    }

    #[derive(Deserialize)]
    #[serde(untagged, expecting = "a number or \"inf\"")]
    enum Limit {
        Number(f64),
        Word(Word),
    }

    pub fn serialize<S: Serializer>(limit: &Option<f64>, serializer: S) -> Result<S::Ok, S::Error> {
        match *limit == Some(f64::INFINITY) && serializer.is_human_readable() {
            true => Some(Word::Infinite).serialize(serializer),
            false => limit.serialize(serializer),
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Option<f64>, D::Error> {
        if !deserializer.is_human_readable() {
            return Option::deserialize(deserializer);
        }
        Ok(Option::deserialize(deserializer)?.map(|limit| match limit {
            Limit::Number(number) => number,
            Limit::Word(Word::Infinite) => f64::INFINITY,
        }))
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Clips the norm over all gradients to `max_norm`, as `clip_grad_norm_` does, and turns skipping on. With
    /// infinity, nothing is clipped, but skipping is still on, and the norm is measured for the
    /// [report](crate::Optimizer::report).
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

    /// Skips a step if any gradient is infinite or NaN, either as it is given or after scaling and clipping. Every
    /// weight, moment and count stays as it was.
    #[must_use]
    pub fn skip_nonfinite(mut self) -> Self {
        self.skip_nonfinite = true;
        self
    }

    /// Sets the precision of each group that is not [given its own](crate::Optimizer::set_precision).
    #[must_use]
    pub fn precision(mut self, precision: Precision) -> Self {
        self.precision = precision;
        self
    }

    /// Seeds stochastic rounding. The default is 0.
    ///
    /// The random bits depend only on the seed, the tensor's name, the element's index and the tensor's step count.
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Sets the most bytes of device memory that [state on the host](Precision::on_host) passes through. The default is
    /// 256 MiB, and the least is 49 KiB for each of a tensor's arrays.
    #[must_use]
    pub fn host_window(mut self, bytes: u64) -> Self {
        self.host_window = Some(bytes);
        self
    }

    /// The most bytes of device memory that state on the host passes through.
    pub(crate) fn get_host_window(&self) -> u64 {
        self.host_window.unwrap_or(256 << 20)
    }

    /// The norm that gradients are clipped to.
    pub fn get_max_grad_norm(&self) -> Option<f64> {
        self.max_grad_norm
    }

    /// The kind of loss scale.
    pub fn get_loss_scale(&self) -> Option<LossScale> {
        self.loss_scale
    }

    /// Whether a step measures its gradients, and is skipped if any gradient is not finite. Clipping and a loss
    /// scale turn this on too.
    pub fn skips_nonfinite(&self) -> bool {
        self.skip_nonfinite || self.max_grad_norm.is_some() || self.loss_scale.is_some()
    }

    /// The precision of a group that has not been given its own.
    pub(crate) fn get_precision(&self) -> Precision {
        self.precision
    }

    /// The key of a tensor's noise: the FNV-1a hash of the seed and the name.
    pub(crate) fn noise_key(&self, name: &str) -> u64 {
        let bytes = self.seed.to_le_bytes().into_iter().chain(name.bytes());
        bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        })
    }

    pub(crate) fn check(&self) -> Checked {
        check::limit("max_grad_norm", self.max_grad_norm.unwrap_or(0.0))?;
        self.loss_scale.map_or(Ok(()), LossScale::check)
    }

    pub(crate) fn dynamic_scale(&self) -> Option<DynamicScale> {
        self.loss_scale?.dynamics()
    }
}
