//! Learning rates that warm up and then decay.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

/// A learning rate for each step: a linear warm-up from 0 to a peak, and then a decay to a floor.
///
/// Steps count from 0. A schedule has no state, so a resumed run needs only the number of its step.
///
/// ```
/// use cubestep::Schedule;
/// let schedule = Schedule::linear(2.0, 10, 110);
/// assert_eq!([0, 5, 10, 60, 110, 999].map(|step| schedule.lr(step)), [0.0, 1.0, 2.0, 1.0, 0.0, 0.0]);
///
/// let schedule = Schedule::late_decay(2.0, 10, 100, 110).floor(1.0);
/// assert_eq!([10, 100, 105, 110].map(|step| schedule.lr(step)), [2.0, 2.0, 1.5, 1.0]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Schedule {
    peak: f64,
    #[serde(default)]
    floor: f64,
    #[serde(default)]
    warm_up: usize,
    /// The step at which the decay begins, if that is later than the end of the warm-up.
    #[serde(default)]
    decay_from: usize,
    steps: usize,
    curve: Curve,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Curve {
    Cosine,
    Linear,
}

impl Schedule {
    /// Reaches `peak` at step `warm_up`, and then falls along half a cosine until step `steps`.
    pub const fn cosine(peak: f64, warm_up: usize, steps: usize) -> Self {
        Self { peak, floor: 0.0, warm_up, decay_from: 0, steps, curve: Curve::Cosine }
    }

    /// Reaches `peak` at step `warm_up`, and then falls in a straight line until step `steps`.
    pub const fn linear(peak: f64, warm_up: usize, steps: usize) -> Self {
        Self { curve: Curve::Linear, ..Self::cosine(peak, warm_up, steps) }
    }

    /// Reaches `peak` at step `warm_up`, stays there until step `decay_from`, and then falls in a
    /// straight line until step `steps`.
    pub const fn late_decay(peak: f64, warm_up: usize, decay_from: usize, steps: usize) -> Self {
        Self { decay_from, ..Self::linear(peak, warm_up, steps) }
    }

    /// Sets the rate at which the decay ends, and which all later steps have. The default is 0.
    #[must_use]
    pub const fn floor(self, floor: f64) -> Self {
        Self { floor, ..self }
    }

    /// The rate of step number `step`.
    pub fn lr(&self, step: usize) -> f64 {
        if step < self.warm_up {
            return self.peak * step as f64 / self.warm_up as f64;
        }
        if step >= self.steps {
            return self.floor;
        }
        let first = self.decay_from.max(self.warm_up);
        if step <= first {
            return self.peak;
        }
        let progress = (step - first) as f64 / (self.steps - first) as f64;
        let left = match self.curve {
            Curve::Cosine => 0.5 * (1.0 + (PI * progress).cos()),
            Curve::Linear => 1.0 - progress,
        };
        self.floor + (self.peak - self.floor) * left
    }
}
