//! What the last step found.

use std::collections::BTreeMap;

use cubestep_kernels::reduce::squares::PEAK;
use cubestep_kernels::step::layout::decision;

use super::summary::Summary;
use crate::error::{Result, named_async};
use crate::ops;
use crate::optimizer::{LastStep, Optimizer};
use crate::runtime::{PendingRead, blocking};

/// What the last step found, from [`Optimizer::report`].
///
/// Norms are of the gradients after unscaling and `grad_scale`, and before clipping. A step measures the norms only
/// if its [`Options`](crate::Options) clip, skip or have a loss scale.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// The norm over all gradients, if it was measured. It is not finite on a step that was skipped for its
    /// gradients. On a step that was taken, it is infinite only if it is past the range of f32.
    pub norm: Option<f32>,
    /// What clipping multiplied the gradients by. It means nothing on a skipped step.
    pub clip_factor: f32,
    /// Whether the step was skipped.
    pub skipped: bool,
    /// The loss scale for the next backward pass.
    pub loss_scale: f32,
    /// The norm of each tensor's gradient that was measured, by name.
    pub tensor_norms: BTreeMap<String, f32>,
    /// The tensors whose gradient held an infinity or a NaN, or overflowed when it was scaled, in the order in
    /// which they were added.
    pub nonfinite: Vec<String>,
}

impl Optimizer {
    /// Waits for the device, and reads what the last step found.
    pub fn report(&self) -> Result<Report> {
        blocking("report", self.report_async())
    }

    /// The [async form](crate#async) of [`report`](Self::report).
    pub async fn report_async(&self) -> Result<Report> {
        named_async("report", async {
            // One wait fetches the decision, the loss scale and each segment's sum.
            let device = self.device();
            let decided = &self.controls.decision;
            let scale = self.loss_scale();
            let read = match &self.last {
                LastStep::Decided(Some(plan)) => {
                    PendingRead::start(device, [decided, scale, &plan.sums()?])
                }
                _ => PendingRead::start(device, [decided, scale]),
            };
            let words = read?.wait().await?;
            let is_decided = matches!(self.last, LastStep::Decided(_));
            let Summary { norm, clip_factor, skipped, loss_scale, .. } =
                Summary::of_words(&words, is_decided);
            let mut report = Report {
                norm,
                clip_factor,
                skipped,
                loss_scale,
                tensor_norms: BTreeMap::new(),
                nonfinite: Vec::new(),
            };
            let LastStep::Decided(Some(plan)) = &self.last else { return Ok(report) };

            let number = |index: usize| f32::from_bits(words[index]);
            let parts = &self.store.parts;
            let mut sums = vec![None; parts.list.len()];
            let factor =
                f64::from(number(decision::FACTOR)) * f64::from(number(decision::SECOND_FACTOR));
            // Clipping would have rescued large gradients, had no other gradient been infinite or NaN.
            let is_unclipped = report.skipped
                && !self
                    .options
                    .get_max_grad_norm()
                    .is_some_and(|limit| (limit as f32).is_finite());
            let mut overflows = vec![false; parts.list.len()];
            let of_segments = bytemuck::cast_slice(&words[decision::COUNT + 1..]).chunks(4);
            for (&part, lanes) in plan.batches.parts.iter().zip(of_segments) {
                sums[part] = Some(ops::sum_of_lanes(lanes));
                overflows[part] =
                    is_unclipped && ((f64::from(lanes[PEAK]) * factor) as f32).is_infinite();
            }

            let unscale = (f64::from(number(decision::GRAD_SCALE))
                / f64::from(number(decision::LOSS_SCALE)))
            .abs();
            for (tensor, own) in self.store.tensors.iter().zip(&parts.of_tensors) {
                let Some(sum) = sums[own.clone()].iter().copied().sum::<Option<f64>>() else {
                    continue;
                };
                report.tensor_norms.insert(tensor.name.to_string(), (sum.sqrt() * unscale) as f32);
                let is_bad = !sum.is_finite() || overflows[own.clone()].contains(&true);
                report.nonfinite.extend(is_bad.then(|| tensor.name.to_string()));
            }
            Ok(report)
        })
        .await
    }

    /// Waits for the device, and returns the number of steps that have been skipped. Checkpoints keep this count.
    ///
    /// ```
    /// use cubestep::{AdamW, Buffer, Device, Optimizer, Options, Parameter};
    /// let device = Device::best()?;
    /// let mut optimizer = Optimizer::new(&device, AdamW::new(), Options::new().skip_nonfinite())?;
    /// optimizer.add([Parameter::zeros("w", 1)])?;
    /// for grad in [1.0, f32::NAN, 1.0] {
    ///     optimizer.step([&Buffer::from_slice(&device, &[grad])?])?;
    /// }
    /// assert_eq!((optimizer.step_count("w")?, optimizer.skipped_steps()?), (2, 1));
    /// # Ok::<(), cubestep::Error>(())
    /// ```
    pub fn skipped_steps(&self) -> Result<u32> {
        blocking("skipped_steps", self.skipped_steps_async())
    }

    /// The [async form](crate#async) of [`skipped_steps`](Self::skipped_steps).
    pub async fn skipped_steps_async(&self) -> Result<u32> {
        let count = self.controls.decision_word(decision::SKIPPED_STEPS);
        Ok(named_async("skipped_steps", count.to_vec()).await?[0])
    }
}
