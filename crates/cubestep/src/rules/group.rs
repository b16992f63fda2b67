//! A parameter group: the settings of some rule, with the rule's type erased.

use std::any::Any;
use std::sync::Arc;

use cubestep_kernels::number::blocks::Code;
use serde_json::Value;

use super::phases::RuleKernels;
use super::precision::{MomentType, Precision};
use super::rule::{Rule, checked};
use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, ErrorKind};
use crate::plan::state::{MASTER, Role, STEP, StateSpec, Storage, TensorFormat, WEIGHTS};

/// The name of the group that every optimizer has.
pub(crate) const DEFAULT_GROUP: &str = "default";

/// The most coefficients of a rule. Each takes a register in the kernel.
pub(crate) const MAX_COEFFICIENTS: usize = 64;

#[derive(Clone)]
pub(crate) struct Group {
    pub name: Arc<str>,
    pub rule: &'static str,
    pub state: &'static [&'static str],
    pub kernels: RuleKernels,
    pub needs_whole_tensors: bool,
    pub precision: Precision,
    pub lr: f64,
    /// The learning rate and then the coefficients, as the device gets them.
    pub values: Vec<f32>,
    codes: Option<&'static [Code]>,
    initial: Vec<f32>,
    settings: Arc<dyn AnyRule>,
}

/// A [`Rule`] behind a pointer.
pub(crate) trait AnyRule: Any + Send + Sync {
    fn into_group(self: Arc<Self>, name: Arc<str>) -> Checked<Group>;
    fn check_new(&self) -> Checked;
    fn with_lr(&self, lr: f64) -> Arc<dyn AnyRule>;
    fn to_json(&self) -> serde_json::Result<Value>;
    fn with_json(&self, json: &Value) -> serde_json::Result<Arc<dyn AnyRule>>;
}

impl<R: Rule> AnyRule for R {
    fn into_group(self: Arc<Self>, name: Arc<str>) -> Checked<Group> {
        let (lr, coefficients) = checked(&*self)?;
        let count = coefficients.len() as u64;
        check::at_most("the number of coefficients", count, MAX_COEFFICIENTS as u64)?;
        let (state, codes) = (self.state(), self.codes());
        check_array_names(state)?;
        let listed = codes.map_or(state.len(), <[_]>::len);
        check::length("the rule's list of codes", listed, "its state", state.len())?;
        let initial =
            state.iter().map(|array| {
                Ok(check::finite(
                    format_args!("the first value of {array}"),
                    self.initial_state(array),
                )? as f32)
            });
        Ok(Group {
            name,
            rule: R::NAME,
            state,
            kernels: RuleKernels::element_wise::<R::Update>(),
            needs_whole_tensors: self.needs_whole_tensors(),
            precision: Precision::new(),
            lr,
            values: [lr].iter().chain(&coefficients).map(|&value| value as f32).collect(),
            codes,
            initial: initial.collect::<Checked<_>>()?,
            settings: self,
        })
    }

    fn check_new(&self) -> Checked {
        self.check_new_settings()
    }

    fn with_lr(&self, lr: f64) -> Arc<dyn AnyRule> {
        let mut rule = self.clone();
        *rule.lr_mut() = lr;
        Arc::new(rule)
    }

    fn to_json(&self) -> serde_json::Result<Value> {
        serde_json::to_value(self)
    }

    fn with_json(&self, json: &Value) -> serde_json::Result<Arc<dyn AnyRule>> {
        Ok(Arc::new(R::deserialize(json)?))
    }
}

/// The names of a rule's arrays end the keys of a checkpoint, which must all differ.
fn check_array_names(state: &[&str]) -> Checked {
    for (index, array) in state.iter().enumerate() {
        if [WEIGHTS, MASTER, STEP].contains(array)
            || state[..index].contains(array)
            || array.contains('/')
        {
            return Err(ErrorKind::Unexpected { name: format!("a state array named {array:?}") });
        }
    }
    Ok(())
}

impl Group {
    /// A group with the program's own settings.
    pub fn new(name: &str, rule: Arc<dyn AnyRule>, precision: Precision) -> Checked<Self> {
        check::name("a group's name", name)?;
        let mut group = rule.into_group(name.into())?;
        group.set_precision(precision)?;
        group.checked_as_new()
    }

    fn checked_as_new(self) -> Checked<Self> {
        self.settings.check_new()?;
        // Settings that no checkpoint could hold are refused now, and not after days of training.
        self.to_json().map(|_| self)
    }

    pub fn set_precision(&mut self, precision: Precision) -> Checked {
        if precision.get_moments() == MomentType::Block8 && self.codes.is_none() {
            let first =
                format!("group {:?}, whose rule has no codes for {:?},", self.name, self.state);
            return Err(ErrorKind::Combination { first, second: "8-bit moments".into() });
        }
        self.precision = precision;
        Ok(())
    }

    /// How the group holds a tensor of `total` elements.
    pub fn format_of(&self, weights: DType, total: usize) -> TensorFormat {
        self.precision.format_of(weights, total, self.codes.unwrap_or_default())
    }

    /// The arrays of a tensor that is held in `format`.
    pub fn specs(&self, format: TensorFormat) -> Arc<[StateSpec]> {
        let own =
            self.state.iter().zip(&self.initial).enumerate().map(|(index, (name, &initial))| {
                StateSpec { initial, ..StateSpec::new(name, Role::Rule, format.storage_of(index)) }
            });
        let master = format.master.then(|| StateSpec::new(MASTER, Role::Master, Storage::F32));
        own.chain(master)
            .chain([StateSpec::new(WEIGHTS, Role::Weights, Storage::of(format.weights))])
            .collect()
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

    /// This group with new settings that the program gives.
    pub fn with<R: Rule>(&self, rule: R) -> Checked<Self> {
        self.settings::<R>()?;
        self.with_any(Arc::new(rule))?.checked_as_new()
    }

    pub fn with_lr(&self, lr: f64) -> Checked<Self> {
        self.with_any(self.settings.with_lr(lr))
    }

    /// This group with the settings of a checkpoint.
    ///
    /// A key that the rule does not know is an error only if a key that the rule does know is absent. Earlier
    /// releases opened files with further keys, and those files must still open.
    pub fn with_json(&self, json: &Value) -> serde_json::Result<Checked<Self>> {
        let rule = self.settings.with_json(json).or_else(|error| {
            let Ok(Value::Object(own)) = self.settings.to_json() else { return Err(error) };
            let known = own.keys().map(|key| Some((key.clone(), json.get(key)?.clone())));
            self.settings.with_json(&Value::Object(known.collect::<Option<_>>().ok_or(error)?))
        })?;
        Ok(self.with_any(rule))
    }

    /// This group with other settings, which its tensors' state and kernels must still fit.
    fn with_any(&self, rule: Arc<dyn AnyRule>) -> Checked<Self> {
        let (new, name) = (rule.into_group(self.name.clone())?, &self.name);
        check::same(format_args!("the state of group {name:?}"), new.state, self.state)?;
        check::same(format_args!("the list of codes of group {name:?}"), new.codes, self.codes)?;
        let count = format_args!("the number of coefficients of group {name:?}");
        check::same(count, new.coefficients(), self.coefficients())?;
        let whole = format_args!("whether group {name:?} needs whole tensors");
        check::same(whole, new.needs_whole_tensors, self.needs_whole_tensors)?;
        Ok(Self { precision: self.precision, ..new })
    }

    /// The settings as JSON that is known to load again. JSON has no infinity, for example.
    pub fn to_json(&self) -> Checked<Value> {
        let loads = |json| self.settings.with_json(&json).map(|_| json);
        self.settings.to_json().and_then(loads).map_err(|error| ErrorKind::Mismatch {
            name: format!("the JSON of group {:?}", self.name),
            found: format!("unreadable ({error})"),
            expected: "its settings".into(),
        })
    }
}
