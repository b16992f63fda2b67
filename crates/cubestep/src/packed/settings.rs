//! The settings of packed Adam. A limit of `None`, or of infinity, is off.

use std::ops::Range;

use cubestep_kernels::rules::adam::k;
use serde::{Deserialize, Serialize};

use crate::check;
use crate::error::Checked;
use crate::ops::Step;
use crate::rules::{moment_coefficients, settings};

settings! {
    /// The settings of one column.
    pub struct Column {
        /// The learning rate. The default is 0, which leaves the weights alone.
        lr: f64 = 0.0,
        /// The largest magnitude of a gradient. The default is 10.
        grad_clip: Option<f64> = Some(10.0),
        /// The least weight. The default is -1e8. Reaching a bound does not change the moments.
        min: Option<f64> = Some(-1e8),
        /// The greatest weight. The default is 1e8.
        max: Option<f64> = Some(1e8),
    }
}

/// A limit as the kernel takes it. The kernel never sees an infinity, which fast-math would not respect.
fn finite(limit: Option<f64>, off: f32) -> f32 {
    limit.map_or(off, |limit| (limit as f32).clamp(f32::MIN, f32::MAX))
}

impl Column {
    /// Plain Adam at this learning rate: the gradient is not clipped, and the weights have no bounds.
    pub const fn plain(lr: f64) -> Self {
        Self { lr, grad_clip: None, min: None, max: None }
    }

    pub(super) fn check(&self) -> Checked {
        check::non_negative("lr", self.lr)?;
        check::limit("grad_clip", self.grad_clip.unwrap_or(0.0))?;
        let min = self.min.unwrap_or(f64::NEG_INFINITY);
        let max = self.max.unwrap_or(f64::INFINITY);
        check::setting("max", max, max >= f64::from(f32::MIN), "above negative infinity")?;
        let below = min <= max && min <= f64::from(f32::MAX);
        check::setting(
            "min",
            min,
            below,
            &format!("at most max, which is {max:?}, and below infinity"),
        )?;
        Ok(())
    }

    pub(super) fn values(&self) -> [f32; 4] {
        [
            self.lr as f32,
            finite(self.grad_clip, f32::MAX),
            finite(self.min, f32::MIN),
            finite(self.max, f32::MAX),
        ]
    }
}

/// The settings that all columns share, and each column's own settings.
///
/// In serde, a missing key takes its default and an unknown key is an error.
///
/// ```
/// let settings: cubestep::packed::Settings = serde_json::from_str(r#"{"eps": 1e-15, "huge": null}"#)?;
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    #[serde(flatten)]
    pub(super) shared: CommonSettings,
    #[serde(default)]
    columns: Vec<(Range<usize>, Column)>,
    /// The settings of all other columns, if they are not the defaults.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    other_columns: Option<Column>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct CommonSettings {
    betas: (f64, f64),
    eps: f64,
    max_update: Option<f64>,
    huge: Option<f64>,
    bias_correction: bool,
}

impl Default for CommonSettings {
    fn default() -> Self {
        Self {
            betas: (0.9, 0.999),
            eps: 1e-8,
            max_update: Some(0.05),
            huge: Some(1e8),
            bias_correction: true,
        }
    }
}

impl CommonSettings {
    pub fn check(&self) -> Checked {
        check::limit("max_update", self.max_update.unwrap_or(0.0))?;
        check::limit("huge", self.huge.unwrap_or(0.0))?;
        self.for_step(1).map(drop)
    }

    /// The numbers that the kernel takes at step number `step`.
    pub fn for_step(&self, step: u32) -> Checked<StepNumbers> {
        let uncorrected = moment_coefficients(self.betas, self.eps)?;
        let mut corrected = uncorrected.clone();
        Step::number(step.into()).correct(&mut corrected)?;

        // A steady gradient that brings `v` to `huge` brings `m` this far, so the step is Adam's.
        let huge = finite(self.huge, f32::MAX);
        let steady_m = f64::from(huge).sqrt() * corrected[k::BOOST2] / corrected[k::BOOST1];

        // A gradient below `least_grad` may add nothing to `v` in f32, though it adds to `m`. Only
        // a smaller `eps` would let that gradient make a large step.
        let coefficients = if self.bias_correction { corrected } else { uncorrected };
        let least_grad = (f64::from(f32::MIN_POSITIVE) / coefficients[k::REST2]).sqrt();
        let least_root =
            if self.eps < least_grad { least_grad / coefficients[k::BOOST2] } else { 0.0 };
        Ok(StepNumbers {
            huge,
            max_update: finite(self.max_update, f32::MAX),
            saturated_m: huge.min(steady_m as f32),
            least_v: least_root.powi(2) as f32,
            coefficients,
        })
    }
}

/// The kernel's [`Clamps`](cubestep_kernels::packed::adam::Clamps), for one attribute and step.
pub(super) struct StepNumbers {
    pub huge: f32,
    pub max_update: f32,
    pub saturated_m: f32,
    pub least_v: f32,
    pub coefficients: Vec<f64>,
}

impl Settings {
    /// The defaults, under which every column has those of [`Column`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Plain Adam, with every limit off, and this learning rate in every column. For another rate, give columns
    /// [`Column::plain`], or call [`set_lr`](super::PackedAdam::set_lr).
    pub fn plain(lr: f64) -> Self {
        Self { other_columns: Some(Column::plain(lr)), ..Self::new().max_update(None).huge(None) }
    }

    /// Gives these columns these settings. A later call overrides an earlier one.
    #[must_use]
    pub fn columns(mut self, columns: Range<usize>, settings: Column) -> Self {
        self.columns.push((columns, settings));
        self
    }

    /// The decay rates of the two moments. The default is (0.9, 0.999).
    #[must_use]
    pub fn betas(mut self, betas: (f64, f64)) -> Self {
        self.shared.betas = betas;
        self
    }

    /// What is added to the denominator. The default is 1e-8; splat trainers often take 1e-15.
    #[must_use]
    pub fn eps(mut self, eps: f64) -> Self {
        self.shared.eps = eps;
        self
    }

    /// The most that a step moves a weight. The default is 0.05.
    #[must_use]
    pub fn max_update(mut self, limit: Option<f64>) -> Self {
        self.shared.max_update = limit;
        self
    }

    /// The largest magnitude of a weight or a moment. The default is 1e8. With a limit, a weight that is not finite
    /// becomes 0. With no limit, such a weight stays as it is, so that a trainer can prune it.
    ///
    /// A second moment stops at this limit, or at the largest f32. Its first moment is then limited
    /// to match, so the weight moves no farther than Adam would move it.
    #[must_use]
    pub fn huge(mut self, limit: Option<f64>) -> Self {
        self.shared.huge = limit;
        self
    }

    /// Whether to divide the moments by `1 - beta^t`. It is on by default, and off in gsplat's SelectiveAdam.
    #[must_use]
    pub fn bias_correction(mut self, on: bool) -> Self {
        self.shared.bias_correction = on;
        self
    }

    /// The end of the last range of columns that has settings.
    pub(super) fn reach(&self) -> usize {
        self.columns.iter().map(|(range, _)| range.end).max().unwrap_or(0)
    }

    /// Checks all settings, and returns those of each of `count` columns.
    pub(super) fn for_columns(&self, count: usize) -> Checked<Vec<Column>> {
        self.shared.check()?;
        let other = self.other_columns.unwrap_or_default();
        let mut columns = other.check().map(|()| vec![other; count])?;
        for (range, settings) in &self.columns {
            settings.check()?;
            columns[check::range("the columns with settings", range.clone(), 0..count)?]
                .fill(*settings);
        }
        Ok(columns)
    }
}
