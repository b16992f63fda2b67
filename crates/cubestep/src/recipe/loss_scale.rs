//! The loss scale's settings.

use std::fmt;

use cubestep_kernels::step::decide::{MAX_LOSS_SCALE, MIN_LOSS_SCALE};
use serde::de::{self, IntoDeserializer, Visitor, value::MapAccessDeserializer};
use serde::{Deserialize, Deserializer, Serialize};

use crate::check;
use crate::error::Checked;
use crate::rules::settings;

/// What the loss is multiplied by before the backward pass, so that small gradients survive f16.
///
/// In a text format such as JSON, a bare number is a fixed scale.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LossScale {
    /// A scale that never changes. It must be positive.
    Fixed(f64),
    /// A scale that starts at 65,536, halves on a skipped step, doubles after 2,000 *clean* (not skipped) steps in
    /// a row, and stays within 2^-24 and 2^24.
    Dynamic,
    /// A dynamic scale with settings of your own.
    DynamicWith(DynamicScale),
}

#[derive(Deserialize)]
#[serde(remote = "LossScale", rename_all = "snake_case")]
enum Named {
    Fixed(f64),
    Dynamic,
    DynamicWith(DynamicScale),
}

struct NumberOrName;

impl<'de> Visitor<'de> for NumberOrName {
    type Value = LossScale;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a number, \"dynamic\", or an object with \"fixed\" or \"dynamic_with\"")
    }

    fn visit_f64<E: de::Error>(self, scale: f64) -> Result<LossScale, E> {
        Ok(LossScale::Fixed(scale))
    }

    fn visit_u64<E: de::Error>(self, scale: u64) -> Result<LossScale, E> {
        self.visit_f64(scale as f64)
    }

    fn visit_i64<E: de::Error>(self, scale: i64) -> Result<LossScale, E> {
        self.visit_f64(scale as f64)
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<LossScale, E> {
        Named::deserialize(name.into_deserializer())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<LossScale, A::Error> {
        Named::deserialize(MapAccessDeserializer::new(map))
    }

    fn visit_enum<A: de::EnumAccess<'de>>(self, variant: A) -> Result<LossScale, A::Error> {
        Named::deserialize(de::value::EnumAccessDeserializer::new(variant))
    }
}

impl<'de> Deserialize<'de> for LossScale {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            deserializer.deserialize_any(NumberOrName)
        } else {
            Named::deserialize(deserializer)
        }
    }
}

settings! {
    /// The settings of a dynamic loss scale, with the names and defaults of PyTorch's `GradScaler`.
    ///
    /// ```
    /// use cubestep::{AdamW, Device, DynamicScale, LossScale, Optimizer, Options};
    /// let scale = LossScale::DynamicWith(DynamicScale::new().init_scale(1024.0).growth_interval(100));
    /// let optimizer = Optimizer::new(&Device::best()?, AdamW::new(), Options::new().loss_scale(scale))?;
    /// assert_eq!(optimizer.loss_scale().read::<f32>()?, [1024.0]);
    /// # Ok::<(), cubestep::Error>(())
    /// ```
    pub struct DynamicScale {
        /// The first scale, from 2^-24 to 2^24. The scale always stays in that range. The default is 65,536.
        init_scale: f64 = 65_536.0,
        /// What the scale is multiplied by after enough clean steps. It is at least 1, and 2 by default.
        growth_factor: f64 = 2.0,
        /// What the scale is multiplied by after a skipped step. It is in (0, 1), and 0.5 by default.
        backoff_factor: f64 = 0.5,
        /// The clean steps in a row after which the scale grows. It is at least 1, and 2,000 by default.
        growth_interval: u32 = 2000,
    }
}

impl LossScale {
    pub(crate) fn dynamics(self) -> Option<DynamicScale> {
        match self {
            Self::Fixed(_) => None,
            Self::Dynamic => Some(DynamicScale::new()),
            Self::DynamicWith(settings) => Some(settings),
        }
    }

    pub(crate) fn first(self) -> f32 {
        match self {
            Self::Fixed(scale) => scale as f32,
            _ => self.dynamics().unwrap_or_default().init_scale as f32,
        }
    }

    pub(crate) fn check(self) -> Checked {
        if let Self::Fixed(scale) = self {
            let usable =
                scale > 0.0 && (scale as f32).is_normal() && (scale.recip() as f32).is_normal();
            return check::setting("loss_scale", scale, usable, "positive and normal in f32")
                .map(drop);
        }
        let DynamicScale { init_scale, growth_factor, backoff_factor, growth_interval } =
            self.dynamics().unwrap_or_default();
        let growth = growth_factor as f32;
        let backoff = backoff_factor as f32;
        let in_range = (MIN_LOSS_SCALE..=MAX_LOSS_SCALE).contains(&(init_scale as f32));
        check::setting("init_scale", init_scale, in_range, "within 2^-24 and 2^24")?;
        check::setting(
            "growth_factor",
            growth_factor,
            growth >= 1.0 && growth.is_finite(),
            "at least 1 and finite in f32",
        )?;
        check::setting(
            "backoff_factor",
            backoff_factor,
            backoff > 0.0 && backoff < 1.0,
            "in (0, 1)",
        )?;
        check::setting("growth_interval", growth_interval.into(), growth_interval > 0, "at least 1")
            .map(drop)
    }
}
