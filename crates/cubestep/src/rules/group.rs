//! A parameter group: the settings of some rule, with the rule's type erased.

use std::any::Any;
use std::sync::Arc;

use cubestep_kernels::number::blocks::Code;
use cubestep_kernels::step::layout::group;
use cubestep_kernels::tile::state::StateFormat;
use serde_json::Value;

use super::phases::RuleKernels;
use super::precision::{MomentType, Precision};
use super::rule::{Rule, checked};
use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, ErrorKind};
use crate::plan::state::{
    AVERAGE, Extent, MASTER, Role, STEP, StateSpec, Storage, TensorFormat, WEIGHTS,
};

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
    /// Whether a tensor must lie in one buffer.
    pub needs_one_part: bool,
    pub precision: Precision,
    pub lr: f64,
    /// The decay of the average of the weights, if there is one.
    pub average: Option<f64>,
    /// The group's [values](group) and then the coefficients, as the device gets them.
    pub values: Vec<f32>,
    codes: Option<&'static [Code]>,
    takes_bf16: bool,
    /// The rule's arrays in f32: those of `state`, then any for rows and columns, then any for the whole tensor.
    arrays: Vec<StateSpec>,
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
        let listed = codes.map_or(state.len(), <[_]>::len);
        check::length("the rule's list of codes", listed, "its state", state.len())?;
        let (passes, carried) = (self.passes(), self.tensor_state());
        if carried.is_some() {
            check::present("a coefficient for the tensor's state", coefficients.last())?;
        }
        let (rows, columns) = passes.lines.unzip();
        let others =
            [(rows, Extent::Row), (columns.flatten(), Extent::Column), (carried, Extent::Tensor)];
        let others = others.into_iter().filter_map(|(array, extent)| Some((array?, extent)));
        let arrays = state.iter().map(|&array| (array, Extent::Element)).chain(others).map(
            |(array, extent)| {
                let initial = check::finite(
                    format_args!("the first value of {array}"),
                    self.initial_state(array),
                )? as f32;
                Ok(StateSpec { initial, extent, ..StateSpec::new(array, Role::Rule, Storage::F32) })
            },
        );
        let arrays = arrays.collect::<Checked<Vec<_>>>()?;
        check_array_names(&arrays, &[WEIGHTS, MASTER, STEP])?;
        let mut values = vec![0.0; group::COUNT];
        values[group::LR] = lr as f32;
        values.extend(coefficients.iter().map(|&value| value as f32));
        Ok(Group {
            name,
            rule: R::NAME,
            state,
            kernels: passes.kernels,
            needs_one_part: self.needs_whole_tensors()
                || rows.is_some()
                || passes.kernels.id.iteration.is_some(),
            precision: Precision::new(),
            lr,
            average: None,
            values,
            codes,
            takes_bf16: self.takes_bf16_state(),
            arrays,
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
fn check_array_names(arrays: &[StateSpec], reserved: &[&str]) -> Checked {
    for (index, StateSpec { name: array, .. }) in arrays.iter().enumerate() {
        if reserved.contains(array)
            || arrays[..index].iter().any(|other| other.name == *array)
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
        if precision.get_moments() == MomentType::Bf16 && !self.takes_bf16 {
            let first = format!("group {:?}, whose rule needs {:?} in f32,", self.name, self.state);
            return Err(ErrorKind::Combination { first, second: "bf16 moments".into() });
        }
        self.precision = precision;
        Ok(())
    }

    /// This group, with an average of its weights.
    pub fn with_average(&self, decay: f64) -> Checked<Self> {
        check_array_names(&self.arrays, &[AVERAGE])?;
        let mut group =
            Self { average: Some(check::share("the average's decay", decay)?), ..self.clone() };
        group.values[group::AVERAGE_RATE] = (1.0 - decay) as f32;
        Ok(group)
    }

    /// Whether a tensor cannot be a shard.
    pub fn needs_whole_tensors(&self) -> bool {
        self.needs_one_part || self.kernels.id.has_survey
    }

    /// Whether a tensor of `shape` has state for its rows. It is an error if the rule cannot take that shape.
    pub fn is_factored(&self, tensor: &str, shape: Option<&[usize]>) -> Checked<bool> {
        let (rule, is_matrix) = (self.rule, shape.is_some_and(|shape| shape.len() >= 2));
        if self.kernels.id.iteration.is_some() && !is_matrix {
            let has = shape.map_or("no shape".into(), |shape| format!("the shape {shape:?}"));
            return Err(ErrorKind::Combination {
                first: format!("{tensor:?}, which has {has},"),
                second: format!(
                    "the rule {rule:?}, which needs two or more axes; put it in a group of AdamW"
                ),
            });
        }
        let has_lines = self.arrays.iter().any(|spec| spec.extent == Extent::Row);
        if has_lines {
            check::present(
                format_args!("the shape of {tensor:?}, which the rule {rule:?} needs,"),
                shape,
            )?;
        }
        Ok(has_lines && is_matrix)
    }

    /// How the group holds a tensor of `total` elements.
    pub fn format_of(&self, weights: DType, total: usize, is_factored: bool) -> TensorFormat {
        let format = self.precision.format_of(weights, total, self.codes.unwrap_or_default());
        let state = if is_factored { StateFormat::F32 } else { format.state };
        TensorFormat { state, average: self.average.is_some(), ..format }
    }

    /// The arrays of a tensor that is held in `format`.
    pub fn specs(&self, format: TensorFormat, is_factored: bool) -> Arc<[StateSpec]> {
        let own = self.arrays.iter().enumerate().filter_map(|(index, &spec)| match spec.extent {
            Extent::Element if is_factored && index + 1 == self.state.len() => None,
            Extent::Element => Some(StateSpec { storage: format.storage_of(index), ..spec }),
            Extent::Row | Extent::Column => is_factored.then_some(spec),
            Extent::Tensor => Some(spec),
        });
        let master = format.master.then(|| StateSpec::new(MASTER, Role::Master, Storage::F32));
        let average = format.average.then(|| StateSpec::new(AVERAGE, Role::Average, Storage::F32));
        own.chain(master)
            .chain(average)
            .chain([StateSpec::new(WEIGHTS, Role::Weights, Storage::of(format.weights))])
            .collect()
    }

    pub fn coefficients(&self) -> usize {
        self.values.len() - group::COUNT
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
        let (mut new, name) = (rule.into_group(self.name.clone())?, &self.name);
        let names = |group: &Self| group.arrays.iter().map(|spec| spec.name).collect::<Vec<_>>();
        check::same(format_args!("the state of group {name:?}"), names(&new), names(self))?;
        let (new_id, id) = (new.kernels.id, self.kernels.id);
        if let (Some(new), Some(old)) = (new_id.iteration, id.iteration) {
            check::same(format_args!("the iteration of group {name:?}"), new, old)?;
        }
        check::same(format_args!("the kind of kernels of group {name:?}"), new_id, id)?;
        check::same(format_args!("the list of codes of group {name:?}"), new.codes, self.codes)?;
        let count = format_args!("the number of coefficients of group {name:?}");
        check::same(count, new.coefficients(), self.coefficients())?;
        let whole = format_args!("whether group {name:?} needs whole tensors");
        check::same(whole, new.needs_one_part, self.needs_one_part)?;
        new.set_precision(self.precision)?;
        match self.average {
            Some(decay) => new.with_average(decay),
            None => Ok(new),
        }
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
