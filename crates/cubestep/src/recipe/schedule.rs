//! Learning rates that warm up and then decay.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

use crate::check;
use crate::error::{Error, Result, named};

/// A learning rate for each step: a linear warm-up from 0 to a peak, and then a decay to a floor.
///
/// Steps count from 0. A schedule has no state, so a resumed run needs only the number of its step.
///
/// ```
/// use cubestep::Schedule;
/// let schedule = Schedule::linear(2.0, 10, 110)?;
/// assert_eq!([0, 5, 10, 60, 110, 999].map(|step| schedule.lr(step)), [0.0, 1.0, 2.0, 1.0, 0.0, 0.0]);
///
/// let schedule = Schedule::late_decay(2.0, 10, 100, 110)?.floor(1.0)?;
/// assert_eq!([10, 100, 105, 110].map(|step| schedule.lr(step)), [2.0, 2.0, 1.5, 1.0]);
/// assert!(Schedule::cosine(2.0, 110, 10).is_err());
/// # Ok::<(), cubestep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Shape", into = "Shape")]
pub struct Schedule(Shape);

/// A schedule that has not been checked.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Shape {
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

impl TryFrom<Shape> for Schedule {
    type Error = Error;

    fn try_from(shape: Shape) -> Result<Self> {
        named("schedule", || {
            let Shape { peak, floor, warm_up, decay_from, steps, .. } = shape;
            check::non_negative("the peak", peak)?;
            check::setting(
                "the floor",
                floor,
                (0.0..=peak).contains(&floor),
                "from 0 to the peak",
            )?;
            let within = format!("at most the number of steps, which is {steps}");
            check::setting("the warm-up", warm_up as f64, warm_up <= steps, &within)?;
            check::setting("decay_from", decay_from as f64, decay_from <= steps, &within)?;
            Ok(Self(shape))
        })
    }
}

impl From<Schedule> for Shape {
    fn from(schedule: Schedule) -> Self {
        schedule.0
    }
}

impl Schedule {
    /// Reaches `peak` at step `warm_up`, and then falls along half a cosine until step `steps`.
    pub fn cosine(peak: f64, warm_up: usize, steps: usize) -> Result<Self> {
        Shape { peak, floor: 0.0, warm_up, decay_from: 0, steps, curve: Curve::Cosine }.try_into()
    }

    /// Reaches `peak` at step `warm_up`, and then falls in a straight line until step `steps`.
    pub fn linear(peak: f64, warm_up: usize, steps: usize) -> Result<Self> {
        Self::late_decay(peak, warm_up, warm_up, steps)
    }

    /// Reaches `peak` at step `warm_up`, stays there until step `decay_from`, and then falls in a
    /// straight line until step `steps`.
    pub fn late_decay(peak: f64, warm_up: usize, decay_from: usize, steps: usize) -> Result<Self> {
        named("schedule", || {
            let expected = format!("the step at which the decay begins, from {warm_up} on");
            check::setting("decay_from", decay_from as f64, decay_from >= warm_up, &expected)
        })?;
        Shape { peak, floor: 0.0, warm_up, decay_from, steps, curve: Curve::Linear }.try_into()
    }

    /// Sets the rate at which the decay ends, and which all later steps have. The default is 0.
    pub fn floor(self, floor: f64) -> Result<Self> {
        Shape { floor, ..self.0 }.try_into()
    }

    /// The rate of step number `step`.
    pub fn lr(&self, step: usize) -> f64 {
        let Shape { peak, floor, warm_up, decay_from, steps, curve } = self.0;
        if step < warm_up {
            return peak * step as f64 / warm_up as f64;
        }
        if step >= steps {
            return floor;
        }
        let first = decay_from.max(warm_up);
        if step <= first {
            return peak;
        }
        let progress = (step - first) as f64 / (steps - first) as f64;
        let left = match curve {
            Curve::Cosine => 0.5 * (1.0 + (PI * progress).cos()),
            Curve::Linear => 1.0 - progress,
        };
        floor + (peak - floor) * left
    }
}
