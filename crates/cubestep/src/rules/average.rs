//! The settings of an average of the weights.

use cubestep_kernels::step::layout::group;
use serde::{Deserialize, Deserializer, Serialize};

use crate::check;
use crate::error::Checked;

/// How an exponential average of the weights moves. A bare decay converts to this type, in serde too.
///
/// Each step that is not skipped sets `average = decay * average + (1 - decay) * weights`, whether
/// or not the tensor has a gradient. Steps count from the time that the tensor was added.
///
/// ```
/// use cubestep::Average;
/// let average: Average = serde_json::from_str(r#"{"decay": 0.999, "warm_up": true, "start": 100}"#)?;
/// assert_eq!(average, Average::new(0.999).warm_up().start(100));
/// assert_eq!(serde_json::from_str::<Average>("0.99")?, 0.99.into());
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Average {
    /// The share of the average that a step keeps, from 0 to 1.
    pub decay: f64,
    /// See [`warm_up`](Self::warm_up).
    pub warm_up: bool,
    /// See [`start`](Self::start).
    pub start: u32,
}

impl Average {
    /// An average with a constant decay, which the first step sets to the weights.
    pub const fn new(decay: f64) -> Self {
        Self { decay, warm_up: false, start: 0 }
    }

    /// Limits the decay to `(1 + t) / (10 + t)`, where `t` counts the steps since the average began.
    /// The average then soon forgets the first weights.
    #[must_use]
    pub const fn warm_up(mut self) -> Self {
        self.warm_up = true;
        self
    }

    /// Begins the average after `steps` steps. Until then, the average is the weights.
    #[must_use]
    pub const fn start(mut self, steps: u32) -> Self {
        self.start = steps;
        self
    }

    pub(crate) fn check(self) -> Checked<Self> {
        check::share("the average's decay", self.decay).map(|_| self)
    }

    /// Puts these settings among a group's [values](group).
    pub(crate) fn write_to(self, values: &mut [f32]) {
        values[group::AVERAGE_RATE] = (1.0 - self.decay) as f32;
        values[group::AVERAGE_START] = self.start as f32;
        values[group::AVERAGE_WARM_UP] = self.warm_up.into();
    }
}

impl From<f64> for Average {
    fn from(decay: f64) -> Self {
        Self::new(decay)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    decay: f64,
    #[serde(default)]
    warm_up: bool,
    #[serde(default)]
    start: u32,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "a decay, or an object with \"decay\", which may also have \"warm_up\" and \"start\""
)]
enum Text {
    Decay(f64),
    Keys(Keys),
}

impl<'de> Deserialize<'de> for Average {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let read = if deserializer.is_human_readable() {
            Text::deserialize(deserializer)?
        } else {
            Text::Keys(Keys::deserialize(deserializer)?)
        };
        Ok(match read {
            Text::Decay(decay) => Self::new(decay),
            Text::Keys(Keys { decay, warm_up, start }) => Self { decay, warm_up, start },
        })
    }
}
