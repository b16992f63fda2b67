//! What the last step found.

use std::collections::BTreeMap;

use cubestep_kernels::control::verdict;

use super::Optimizer;
use crate::error::{Result, named};
use crate::ops;

/// What the last step found, from [`Optimizer::report`].
///
/// Norms are of the gradients after unscaling and `grad_scale`, and before clipping. A step measures
/// them only if its [`Options`](crate::Options) clip, skip or have a loss scale.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// The norm over all gradients, if it was measured. It is not finite on a skipped step.
    pub norm: Option<f32>,
    /// What clipping multiplied the gradients by. It means nothing on a skipped step.
    pub clip_factor: f32,
    /// Whether the step was skipped.
    pub skipped: bool,
    /// The loss scale for the next backward pass.
    pub loss_scale: f32,
    /// The norm of each tensor's gradient that was measured, by name.
    pub tensor_norms: BTreeMap<String, f32>,
    /// The tensors whose gradient held an infinity or a NaN, in the order in which they were added.
    pub nonfinite: Vec<String>,
}

impl Optimizer {
    /// Waits for the device, and reads what the last step found.
    pub fn report(&self) -> Result<Report> {
        named("report", || {
            let mut report = Report {
                norm: None,
                clip_factor: 1.0,
                skipped: false,
                loss_scale: self.loss_scale.to_vec()?[0],
                tensor_norms: BTreeMap::new(),
                nonfinite: Vec::new(),
            };
            if !self.has_verdict {
                return Ok(report);
            }
            let outcome = self.outcome.to_vec::<f32>()?;
            report.norm = Some(outcome[verdict::NORM]);
            report.clip_factor = outcome[verdict::CLIP_FACTOR];
            report.skipped = outcome[verdict::SKIPPED] != 0.0;

            let Some(schedule) = &self.measured else {
                return Ok(report);
            };
            let partials = schedule.partials.to_vec()?;
            let mut sums = vec![None; self.parts().len()];
            for (part, tiles) in &schedule.plan.tiles_of_parts {
                sums[*part] = Some(ops::sum_of_lanes(&partials[4 * tiles.start..4 * tiles.end]));
            }
            let unscale = f64::from(outcome[verdict::UNSCALE].abs());
            for tensor in &self.tensors {
                let Some(sum) = sums[tensor.parts.clone()].iter().copied().sum::<Option<f64>>()
                else {
                    continue;
                };
                report.tensor_norms.insert(tensor.name.to_string(), (sum.sqrt() * unscale) as f32);
                report.nonfinite.extend((!sum.is_finite()).then(|| tensor.name.to_string()));
            }
            Ok(report)
        })
    }
}
