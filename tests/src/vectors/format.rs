//! The numbers, arrays and groups that the vectors share.

use std::iter::repeat_n;

use anyhow::{Result, ensure};
use cubestep::AdamW;
use serde::Deserialize;

use crate::compare::{close, equal};
use crate::oracle::Settings;

/// The longest array that a file may ask for.
const MAX_LEN: usize = if usize::BITS < 64 { 1 << 27 } else { 1 << (usize::BITS / 2) };

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "a number, \"nan\", \"inf\" or \"-inf\"")]
pub enum Number {
    Finite(f64),
    Named(NonFinite),
}

#[derive(Clone, Copy, Deserialize)]
pub enum NonFinite {
    #[serde(rename = "nan")]
    Nan,
    #[serde(rename = "inf")]
    Positive,
    #[serde(rename = "-inf")]
    Negative,
}

impl Number {
    pub fn get(self) -> f64 {
        match self {
            Self::Finite(value) => value,
            Self::Named(NonFinite::Nan) => f64::NAN,
            Self::Named(NonFinite::Positive) => f64::INFINITY,
            Self::Named(NonFinite::Negative) => f64::NEG_INFINITY,
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a number or a run, [count, number]")]
enum Item {
    One(Number),
    Run(usize, Number),
}

/// An array, kept as runs until it is needed.
#[derive(Deserialize)]
#[serde(try_from = "Vec<Item>")]
pub struct Array(Vec<(usize, f64)>);

impl TryFrom<Vec<Item>> for Array {
    type Error = anyhow::Error;

    fn try_from(items: Vec<Item>) -> Result<Self> {
        let run = |item| match item {
            Item::One(value) => (1, value.get()),
            Item::Run(count, value) => (count, value.get()),
        };
        let runs: Vec<_> = items.into_iter().map(run).collect();
        let len = runs.iter().fold(0usize, |len, run| len.saturating_add(run.0));
        ensure!(len <= MAX_LEN, "an array has {len} elements, and the limit is {MAX_LEN}");
        Ok(Self(runs))
    }
}

impl Array {
    fn values(&self) -> impl Iterator<Item = f64> {
        self.0.iter().flat_map(|&(count, value)| repeat_n(value, count))
    }

    pub fn f32(&self) -> Vec<f32> {
        self.values().map(|value| value as f32).collect()
    }

    pub fn f64(&self) -> Vec<f64> {
        self.values().collect()
    }
}

#[derive(Deserialize)]
pub struct Group {
    lr: Number,
    betas: (Number, Number),
    eps: Number,
    weight_decay: Number,
    decoupled: bool,
    amsgrad: bool,
    maximize: bool,
}

impl Group {
    pub fn settings(&self) -> Settings {
        let of = AdamW::new().lr(self.lr.get()).betas((self.betas.0.get(), self.betas.1.get()));
        let of = of.eps(self.eps.get()).weight_decay(self.weight_decay.get());
        Settings { of: of.amsgrad(self.amsgrad).maximize(self.maximize), decoupled: self.decoupled }
    }
}

#[derive(Deserialize)]
pub struct Tensor {
    pub group: usize,
    pub values: Array,
    #[serde(default)]
    pub step: u64,
    pub exp_avg: Option<Array>,
    pub exp_avg_sq: Option<Array>,
    pub max_exp_avg_sq: Option<Array>,
}

#[derive(Deserialize)]
pub struct Step {
    pub grads: Vec<Option<Array>>,
    #[serde(default)]
    pub lr: Vec<Number>,
}

/// A tensor after the last step.
#[derive(Deserialize)]
pub struct Final<A> {
    pub values: A,
    pub exp_avg: A,
    pub exp_avg_sq: A,
    #[serde(default)]
    pub step: u64,
}

impl Final<Vec<f32>> {
    pub fn compare(&self, want: &Final<Array>, tolerance: f64) -> Result<()> {
        close("values", &self.values, &want.values.f64(), tolerance)?;
        close("exp_avg", &self.exp_avg, &want.exp_avg.f64(), tolerance)?;
        close("exp_avg_sq", &self.exp_avg_sq, &want.exp_avg_sq.f64(), tolerance)?;
        equal("step", self.step, want.step)
    }
}
