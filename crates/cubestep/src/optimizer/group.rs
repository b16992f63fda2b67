//! A parameter group: the settings of some rule, whose type only the group still knows.

use std::any::Any;

use serde_json::Value;

use super::precision::{Encoding, MomentType, Precision};
use super::schedule::Kernels;
use crate::checkpoint::{MASTER, STEP, WEIGHTS};
use crate::error::{Checked, ErrorKind};
use crate::{Code, DType, Rule, check, rules};

/// The most coefficients of a rule. Each takes a register in the kernel.
pub(super) const MAX_COEFFICIENTS: usize = 64;

pub(super) struct Group {
    pub name: String,
    pub rule: &'static str,
    pub state: &'static [&'static str],
    pub kernels: Kernels,
    pub precision: Precision,
    codes: Option<&'static [Code]>,
    /// The learning rate, then the coefficients.
    pub values: Vec<f32>,
    settings: Box<dyn Settings>,
}

trait Settings: Any + Send + Sync {
    fn to_json(&self) -> serde_json::Result<Value>;
    fn with_lr(&self, group: &Group, lr: f64) -> Checked<Group>;
    fn with_json(&self, group: &Group, json: &Value) -> serde_json::Result<Checked<Group>>;
}

impl<R: Rule> Settings for R {
    fn to_json(&self) -> serde_json::Result<Value> {
        serde_json::to_value(self)
    }

    fn with_lr(&self, group: &Group, lr: f64) -> Checked<Group> {
        let mut rule = self.clone();
        *rule.lr_mut() = lr;
        group.with(rule)
    }

    fn with_json(&self, group: &Group, json: &Value) -> serde_json::Result<Checked<Group>> {
        Ok(group.with(R::deserialize(json)?))
    }
}

impl Group {
    pub fn new<R: Rule>(name: &str, rule: R, precision: Precision) -> Checked<Self> {
        check::name("a group's name", name)?;
        let (lr, coefficients) = rules::checked(&rule)?;
        let count = coefficients.len() as u64;
        check::at_most("the number of coefficients", count, MAX_COEFFICIENTS as u64)?;
        let state = rule.state();
        // They end the keys of a checkpoint, which must all differ.
        for (index, array) in state.iter().enumerate() {
            if [WEIGHTS, MASTER, STEP].contains(array)
                || state[..index].contains(array)
                || array.contains('/')
            {
                return Err(ErrorKind::Unexpected {
                    name: format!("a state array named {array:?}"),
                });
            }
        }
        let codes = rule.codes();
        check::length(
            "the rule's list of codes",
            codes.map_or(state.len(), <[_]>::len),
            "its state",
            state.len(),
        )?;
        let mut group = Self {
            name: name.into(),
            precision,
            codes,
            rule: R::NAME,
            state,
            kernels: Kernels::of::<R::Update>(),
            values: [lr].iter().chain(&coefficients).map(|&value| value as f32).collect(),
            settings: Box::new(rule),
        };
        group.set_precision(precision).map(|()| group)
    }

    pub fn set_precision(&mut self, precision: Precision) -> Checked {
        if precision.moments == MomentType::Block8 && self.codes.is_none() {
            let first =
                format!("group {:?}, whose rule has no codes for {:?},", self.name, self.state);
            return Err(ErrorKind::Combination { first, second: "8-bit moments".into() });
        }
        self.precision = precision;
        Ok(())
    }

    pub fn encoding(&self, weights: DType, total: usize) -> Encoding {
        self.precision.encoding(weights, total, self.codes.unwrap_or_default())
    }

    pub fn coefficients(&self) -> usize {
        self.values.len() - 1
    }

    pub fn settings<R: Rule>(&self) -> Checked<&R> {
        let settings: &dyn Any = &*self.settings;
        settings.downcast_ref().ok_or_else(|| ErrorKind::Mismatch {
            name: format!("the rule of group {:?}", self.name),
            found: format!("{:?}", self.rule),
            expected: format!("{:?}", R::NAME),
        })
    }

    /// This group with other settings, which its tensors' state and kernels must still fit.
    pub fn with<R: Rule>(&self, rule: R) -> Checked<Self> {
        self.settings::<R>()?;
        let (new, name) = (Self::new(&self.name, rule, self.precision)?, &self.name);
        check::same(format_args!("the state of group {name:?}"), new.state, self.state)?;
        check::same(format_args!("the list of codes of group {name:?}"), new.codes, self.codes)?;
        let count = format_args!("the number of coefficients of group {name:?}");
        check::same(count, new.coefficients(), self.coefficients())?;
        Ok(new)
    }

    pub fn with_lr(&self, lr: f64) -> Checked<Self> {
        self.settings.with_lr(self, lr)
    }

    pub fn with_json(&self, json: &Value) -> serde_json::Result<Checked<Self>> {
        self.settings.with_json(self, json)
    }

    /// The settings as JSON that is known to load again. JSON has no infinity, for one.
    pub fn to_json(&self) -> Checked<Value> {
        let loads = |json| self.with_json(&json).map(|_| json);
        self.settings.to_json().and_then(loads).map_err(|error| ErrorKind::Mismatch {
            name: format!("the JSON of group {:?}", self.name),
            found: format!("unreadable ({error})"),
            expected: "its settings".into(),
        })
    }
}
