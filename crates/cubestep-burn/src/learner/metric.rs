//! The gradient norm, the loss scale and the skipped steps, as a `Learner`'s metrics.

use std::sync::Arc;

use burn::tensor::TensorReadError;
use burn::train::metric::state::{FormatOptions, NumericMetricState};
use burn::train::metric::{
    Metric, MetricAttributes, MetricMetadata, MetricName, Numeric, NumericAttributes, NumericEntry,
    SerializedEntry,
};
use cubestep::Summary;

use crate::error::{Error, Result};
use crate::optimizer::{Optimizer, SummaryLog};

/// A number of each optimizer step, for `metric_train_numeric`. The `Learner`'s thread for metrics reads it, so
/// training does not wait. A batch that no step follows, as in gradient accumulation, has no value.
#[derive(Clone)]
pub struct OptimizerMetric {
    name: MetricName,
    kind: Kind,
    log: Arc<SummaryLog>,
    batches: u64,
    state: NumericMetricState,
    /// Whether the last batch had a value, and whether any batch of the epoch did.
    has_value: bool,
    has_any: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Norm,
    LossScale,
    SkippedSteps,
}

impl Optimizer {
    /// The norm over all gradients, before clipping. A skipped step has no value, and an epoch has the mean.
    pub fn gradient_norm_metric(&self) -> Result<OptimizerMetric, Error> {
        self.metric("Gradient Norm", Kind::Norm)
    }

    /// The loss scale after each step. An epoch has its last value.
    pub fn loss_scale_metric(&self) -> Result<OptimizerMetric, Error> {
        self.metric("Loss Scale", Kind::LossScale)
    }

    /// The number of steps that the whole run has skipped. An epoch has its last value.
    pub fn skipped_steps_metric(&self) -> Result<OptimizerMetric, Error> {
        self.metric("Skipped Steps", Kind::SkippedSteps)
    }

    fn metric(&self, name: &str, kind: Kind) -> Result<OptimizerMetric> {
        if !self.options().skips_nonfinite() {
            return Err(Error::Unmeasured);
        }
        Ok(OptimizerMetric {
            name: Arc::new(name.into()),
            kind,
            log: self.log.clone(),
            batches: self.log.watch(),
            state: NumericMetricState::new(),
            has_value: false,
            has_any: false,
        })
    }
}

impl OptimizerMetric {
    fn value_in(&self, summary: Summary) -> Option<f64> {
        match self.kind {
            Kind::Norm => summary.norm.filter(|_| !summary.skipped).map(f64::from),
            Kind::LossScale => Some(summary.loss_scale.into()),
            Kind::SkippedSteps => Some(summary.skipped_steps.into()),
        }
    }

    fn format(&self) -> FormatOptions {
        let format = FormatOptions::new(self.name());
        if self.kind == Kind::Norm { format.precision(3) } else { format }
    }
}

impl Metric for OptimizerMetric {
    type Input = ();

    fn name(&self) -> MetricName {
        self.name.clone()
    }

    fn attributes(&self) -> MetricAttributes {
        NumericAttributes { unit: None, higher_is_better: self.kind == Kind::LossScale }.into()
    }

    fn update(
        &mut self,
        (): &(),
        metadata: &MetricMetadata,
    ) -> Result<SerializedEntry, TensorReadError> {
        // Only a batch of training has a rate.
        let summary = metadata.lr.as_ref().and_then(|_| {
            self.batches += 1;
            self.log.after(self.batches)
        });
        let value = summary.and_then(|summary| self.value_in(summary));
        self.has_value = value.is_some();
        let Some(value) = value else { return Ok(SerializedEntry::not_available(None)) };
        if self.kind != Kind::Norm {
            self.state.reset();
        }
        self.state.update(value, 1);
        self.has_any = true;
        Ok(self.state.compute_update(self.format()))
    }

    fn compute(&mut self) -> Result<SerializedEntry, TensorReadError> {
        Ok(match self.has_any {
            true => self.state.compute_final(self.format()),
            false => SerializedEntry::not_available(None),
        })
    }

    fn clear(&mut self) {
        self.state.reset();
        (self.has_value, self.has_any) = (false, false);
    }
}

impl Numeric for OptimizerMetric {
    fn value(&self) -> Option<NumericEntry> {
        self.has_value.then(|| self.state.current_value())
    }

    fn running_value(&self) -> Option<NumericEntry> {
        self.has_any.then(|| self.state.running_value())
    }

    fn final_value(&self) -> NumericEntry {
        self.state.final_value()
    }
}

impl std::fmt::Debug for OptimizerMetric {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("OptimizerMetric").field(&self.name).finish()
    }
}
