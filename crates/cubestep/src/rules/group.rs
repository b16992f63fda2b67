//! A parameter group: the settings of a rule, and all that follows from them.

use std::sync::Arc;

use cubestep_kernels::number::blocks::Code;
use cubestep_kernels::step::layout::group;
use cubestep_kernels::tile::state::StateFormat;
use serde_json::Value;

use super::any::{AnyRule, Traits};
use super::average::Average;
use super::precision::{MomentType, Precision};
use super::rule::Rule;
use super::surveyed::muon::{Muon, OutputAxis, VARIANCES};
use crate::check;
use crate::dtype::DType;
use crate::error::{Checked, ErrorKind};
use crate::step::RuleKernels;
use crate::tensor::state::{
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
    /// The group's own rate over that of the default group, if that ratio is known.
    pub lr_ratio: Option<f64>,
    /// Whether that ratio comes from a rate of the group's own. If not, it is 1.
    pub has_own_rate: bool,
    /// What the program multiplies that ratio by. No load changes it.
    pub lr_factor: f64,
    /// The average of those tensors that have none of their own.
    pub average: Option<Average>,
    /// Whether the group keeps an average whenever the default group does.
    pub shares_default_average: bool,
    pub variant: Variant,
    /// The group's [values](group) and then the coefficients, as the device gets them.
    pub values: Vec<f32>,
    codes: Option<&'static [Code]>,
    takes_bf16: bool,
    /// The rule's arrays in f32: those of `state`, then any for outputs, rows and columns, then any for the whole tensor.
    arrays: Vec<StateSpec>,
    /// Every setting counts as set.
    pub settings: AnyRule,
}

/// How a group differs from the group that a program knows its tensors by.
///
/// A device's group has one weight decay and one output axis. So tensors for which a recipe chooses
/// another decay or axis get a *variant* of their group, which follows that group in all else.
#[derive(Clone, Default)]
pub(crate) struct Variant {
    /// The group that the program knows. It is `None` for that group itself.
    pub family: Option<Arc<str>>,
    /// The group that differs from this one only in its weight decay, and this group's decay.
    pub decay: Option<(Arc<str>, f64)>,
    pub output_axis: Option<OutputAxis>,
}

impl Variant {
    /// `rule`, with the settings that this variant fixes.
    pub fn apply(&self, rule: &AnyRule) -> Checked<AnyRule> {
        let mut rule = rule.clone();
        if let (Some(muon), Some(axis)) = (rule.downcast_ref::<Muon>(), self.output_axis) {
            rule = muon.clone().output_axis(axis).into();
        }
        match self.decay {
            Some((_, decay)) => rule.with_weight_decay(decay),
            None => Ok(rule),
        }
    }
}

/// The rule's arrays in f32, in the order of [`Group::arrays`].
fn arrays_of(rule: &AnyRule, traits: &Traits) -> Checked<Vec<StateSpec>> {
    let (rows, columns) = traits.lines.unzip();
    let normuon = traits.kernels.id.iteration.filter(|iteration| iteration.normuon);
    let outputs_last = normuon.is_some_and(|iteration| iteration.outputs_last);
    let others = [
        (
            normuon.map(|_| VARIANCES),
            if outputs_last { Extent::LastAxis } else { Extent::FirstAxis },
        ),
        (rows, Extent::Row),
        (columns.flatten(), Extent::Column),
        (traits.tensor_state, Extent::Tensor),
    ];
    let others = others.into_iter().filter_map(|(array, extent)| Some((array?, extent)));
    let of_elements = traits.state.iter().map(|&array| (array, Extent::Element));
    let arrays = of_elements.chain(others).map(|(array, extent)| {
        let name = format_args!("the first value of {array}");
        let initial = check::finite(name, rule.first_value(array))? as f32;
        Ok(StateSpec { initial, extent, ..StateSpec::new(array, Role::Rule, Storage::F32) })
    });
    let arrays = arrays.collect::<Checked<Vec<_>>>()?;
    check_array_names(&arrays, &[WEIGHTS, MASTER, STEP])?;
    Ok(arrays)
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

fn cannot_change(owner: &str, setting: &str) -> ErrorKind {
    ErrorKind::Misuse {
        cause: format!("{owner} cannot change its {setting}"),
        remedy: "make the optimizer with that setting. If a checkpoint has it, and the program's own should count, restore with `LoadOptions::keep_settings`".into(),
    }
}

impl Group {
    /// A group with the program's own settings.
    pub fn new(name: &str, rule: &AnyRule, precision: Precision) -> Checked<Self> {
        check::name("a group's name", name)?;
        let mut group = Self::of(name.into(), rule.spelled_out())?;
        group.set_precision(precision)?;
        group.checked_as_new()
    }

    fn of(name: Arc<str>, settings: AnyRule) -> Checked<Self> {
        let traits = settings.traits()?;
        let Traits { lr, ref coefficients, state, codes, kernels, .. } = traits;
        let count = coefficients.len() as u64;
        check::at_most("the number of coefficients", count, MAX_COEFFICIENTS as u64)?;
        let listed = codes.map_or(state.len(), <[_]>::len);
        check::length("the rule's list of codes", listed, "its state", state.len())?;
        if traits.tensor_state.is_some() {
            check::present("a coefficient for the tensor's state", coefficients.last())?;
        }
        let mut values = vec![0.0; group::COUNT];
        values[group::LR] = lr as f32;
        values.extend(coefficients.iter().map(|&value| value as f32));
        Ok(Self {
            name,
            rule: settings.name(),
            state,
            kernels,
            needs_one_part: traits.needs_whole_tensors
                || traits.lines.is_some()
                || kernels.id.iteration.is_some(),
            precision: Precision::new(),
            lr,
            lr_ratio: Some(1.0),
            has_own_rate: false,
            lr_factor: 1.0,
            average: None,
            shares_default_average: false,
            variant: Variant::default(),
            values,
            codes,
            takes_bf16: traits.takes_bf16,
            arrays: arrays_of(&settings, &traits)?,
            settings,
        })
    }

    fn checked_as_new(self) -> Checked<Self> {
        self.settings.check_new()?;
        // Settings that no checkpoint could hold are refused now, and not after days of training.
        self.to_json().map(|_| self)
    }

    /// A new group that is this group in all but what `variant` fixes.
    pub fn variant_named(&self, name: &str, variant: Variant) -> Checked<Self> {
        let group = Self {
            lr_ratio: self.lr_ratio,
            has_own_rate: self.has_own_rate,
            lr_factor: self.lr_factor,
            shares_default_average: self.shares_default_average,
            ..Self::new(name, &variant.apply(&self.settings)?, self.precision)?
        };
        let group = Self { variant, ..group };
        match self.average {
            Some(average) => group.with_average(average),
            None => Ok(group),
        }
    }

    /// The name by which the program knows this group.
    pub fn family(&self) -> &str {
        self.variant.family.as_deref().unwrap_or(&self.name)
    }

    /// Whether a call for the group `name` is meant for this group.
    pub fn answers_to(&self, name: &str) -> bool {
        *self.name == *name || self.family() == name
    }

    pub fn set_precision(&mut self, precision: Precision) -> Checked {
        self.precision = self.check_precision(precision)?;
        Ok(())
    }

    pub fn check_precision(&self, precision: Precision) -> Checked<Precision> {
        let (held, others) = match precision.get_moments() {
            MomentType::Block8 if self.codes.is_none() => {
                ("8-bit", if self.takes_bf16 { "f32 or bf16" } else { "f32" })
            }
            MomentType::Bf16 if !self.takes_bf16 => ("bf16", "f32"),
            _ => return Ok(precision),
        };
        let Self { name, rule, state, .. } = self;
        Err(ErrorKind::Combination {
            first: format!("group {name:?}, whose rule {rule:?} has no {held} form of {state:?},"),
            second: format!("{held} moments; give this group a precision with {others} moments"),
        })
    }

    pub fn check_average(&self, average: Average) -> Checked<Average> {
        check_array_names(&self.arrays, &[AVERAGE])?;
        average.check()
    }

    /// This group, with an average of its weights.
    pub fn with_average(&self, average: Average) -> Checked<Self> {
        let mut group = Self { average: Some(self.check_average(average)?), ..self.clone() };
        average.write_to(&mut group.values);
        Ok(group)
    }

    /// Whether a tensor cannot be a shard.
    pub fn needs_whole_tensors(&self) -> bool {
        self.needs_one_part || self.kernels.id.has_survey
    }

    /// Whether a tensor of `shape` has state for its rows. It is an error if the rule cannot take that shape.
    pub fn is_factored(&self, tensor: &str, shape: Option<&[usize]>) -> Checked<bool> {
        let rule = self.rule;
        let is_matrix = shape.is_some_and(|shape| shape.len() >= 2);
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

    /// How the group holds a tensor of `total` elements in `precision`, apart from any average.
    pub fn format_of(
        &self,
        precision: Precision,
        weights: DType,
        total: usize,
        is_factored: bool,
    ) -> TensorFormat {
        let format = precision.format_of(weights, total, self.codes.unwrap_or_default());
        let state = if is_factored { StateFormat::F32 } else { format.state };
        TensorFormat { state, ..format }
    }

    /// The arrays of a tensor that is held in `format`.
    pub fn specs(
        &self,
        format: TensorFormat,
        is_factored: bool,
        is_stack: bool,
    ) -> Arc<[StateSpec]> {
        let own = self.arrays.iter().enumerate().filter_map(|(index, &spec)| match spec.extent {
            Extent::Element if is_factored && index + 1 == self.state.len() => None,
            Extent::Element => Some(StateSpec { storage: format.storage_of(index), ..spec }),
            Extent::Row | Extent::Column => is_factored.then_some(spec),
            Extent::FirstAxis | Extent::LastAxis if is_stack => {
                Some(StateSpec { extent: spec.extent.in_stack(), ..spec })
            }
            Extent::FirstAxis | Extent::LastAxis | Extent::Tensor => Some(spec),
        });
        let master = Storage::of_master(format.master)
            .map(|held| StateSpec::new(MASTER, Role::Master, held));
        let average = format.average.then(|| StateSpec::new(AVERAGE, Role::Average, Storage::F32));
        own.chain(master)
            .chain(average)
            .chain([StateSpec::new(WEIGHTS, Role::Weights, Storage::of(format.weights))])
            .collect()
    }

    /// `specs`, with the first values that the group's present settings give, if any differ.
    pub fn with_first_values(&self, specs: &[StateSpec]) -> Option<Arc<[StateSpec]>> {
        let initial = |spec: &StateSpec| {
            let own = self.arrays.iter().find(|own| own.name == spec.name && own.role == spec.role);
            own.map_or(spec.initial, |own| own.initial)
        };
        let renewed = |spec: &StateSpec| StateSpec { initial: initial(spec), ..*spec };
        let differs = specs.iter().any(|spec| initial(spec) != spec.initial);
        differs.then(|| specs.iter().map(renewed).collect())
    }

    pub fn coefficients(&self) -> usize {
        self.values.len() - group::COUNT
    }

    pub fn settings<R: Rule>(&self) -> Checked<&R> {
        self.settings.downcast_ref().ok_or_else(|| self.other_rule(R::NAME))
    }

    fn other_rule(&self, name: &str) -> ErrorKind {
        ErrorKind::Mismatch {
            name: format!("the rule of group {:?}", self.name),
            found: format!("{:?}", self.rule),
            expected: format!("{name:?}"),
        }
    }

    /// This group with new settings that the program gives, apart from those that its variant fixes.
    pub fn with(&self, rule: &AnyRule) -> Checked<Self> {
        if !self.settings.is_same_rule(rule) {
            return Err(self.other_rule(rule.name()));
        }
        self.with_any(self.variant.apply(&rule.spelled_out())?)?.checked_as_new()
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
            let Ok(Value::Object(own)) = self.settings.to_stored_json() else { return Err(error) };
            let known = own.keys().map(|key| Some((key.clone(), json.get(key)?.clone())));
            self.settings.with_json(&Value::Object(known.collect::<Option<_>>().ok_or(error)?))
        })?;
        Ok(self.with_any(rule.spelled_out()))
    }

    /// This group with other settings, which its tensors' state and kernels must still fit.
    pub fn with_any(&self, rule: AnyRule) -> Checked<Self> {
        let name = &self.name;
        let mut new = Self {
            lr_ratio: self.lr_ratio,
            has_own_rate: self.has_own_rate,
            lr_factor: self.lr_factor,
            shares_default_average: self.shares_default_average,
            variant: self.variant.clone(),
            ..Self::of(name.clone(), rule)?
        };
        let names = |group: &Self| group.arrays.iter().map(|spec| spec.name).collect::<Vec<_>>();
        check::same(format_args!("the state of group {name:?}"), names(&new), names(self))?;
        if let (Some(new), Some(old)) = (&mut new.kernels.id.iteration, self.kernels.id.iteration) {
            if new.diverges_in_f16 && !old.diverges_in_f16 && old.matrix_instructions {
                return Err(ErrorKind::Misuse {
                    cause: format!("the new triples of group {name:?} would diverge in f16, which the group may iterate in"),
                    remedy: "give them a safety factor as `polar_express` does, or make the group with them, or with `matrix_instructions` off".into(),
                });
            }
            // A group that began in f32 stays there.
            new.diverges_in_f16 = old.diverges_in_f16;
            let changes = [
                ("number of steps", new.steps != old.steps),
                (
                    "choice between one triple and an ns_schedule",
                    new.has_schedule != old.has_schedule,
                ),
                ("output_axis", new.outputs_last != old.outputs_last),
                ("matrix_instructions", new.matrix_instructions != old.matrix_instructions),
            ];
            if let Some((setting, _)) = changes.into_iter().find(|&(_, has_changed)| has_changed) {
                return Err(cannot_change(&format!("the iteration of group {name:?}"), setting));
            }
        }
        check::same(
            format_args!("the kind of kernels of group {name:?}"),
            new.kernels.id,
            self.kernels.id,
        )?;
        check::same(format_args!("the list of codes of group {name:?}"), new.codes, self.codes)?;
        if new.settings.decays_cautiously() != self.settings.decays_cautiously() {
            return Err(cannot_change(&format!("group {name:?}"), "cautious_weight_decay"));
        }
        let count = format_args!("the number of coefficients of group {name:?}");
        check::same(count, new.coefficients(), self.coefficients())?;
        let whole = format_args!("whether group {name:?} needs whole tensors");
        check::same(whole, new.needs_one_part, self.needs_one_part)?;
        new.set_precision(self.precision)?;
        match self.average {
            Some(average) => new.with_average(average),
            None => Ok(new),
        }
    }

    /// The settings as JSON that is known to load again. JSON has no infinity, for example.
    pub fn to_json(&self) -> Checked<Value> {
        let loads = |json| self.settings.with_json(&json).map(|_| json);
        self.settings.to_stored_json().and_then(loads).map_err(|error| ErrorKind::Mismatch {
            name: format!("the JSON of group {:?}", self.name),
            found: format!("unreadable ({error})"),
            expected: "its settings".into(),
        })
    }
}
