//! A program as plain data. Any call or tensor can be taken out of one, and it still runs.

use std::fmt;
use std::ops::Range;

use cubestep::{DType, LossScale, MomentType, Rounding};

use super::rules::Rule;
use super::run::Refusal;
use crate::data::uniform;
use crate::halves::rounded;

/// An optimizer with no tensors yet, and the calls that are made on it.
#[derive(Clone)]
pub struct Program {
    /// If there is a limit on bindings, buffers are also limited, to 64 KiB.
    pub max_bindings: Option<usize>,
    /// The first settings of each group.
    pub rules: Vec<Rule>,
    pub form: Form,
    pub calls: Vec<Call>,
}

/// All that may differ between an optimizer that saves a checkpoint and one that loads it.
#[derive(Clone, Debug)]
pub struct Form {
    pub max_grad_norm: Option<f64>,
    pub loss_scale: Option<LossScale>,
    pub skip_nonfinite: bool,
    /// The format of each group.
    pub formats: Vec<Format>,
    pub lending: Lending,
    pub shards: usize,
    /// Whether a shard that has no element of a tensor is given no gradient for it.
    pub empty_shards_idle: bool,
}

/// The types of a group's numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    pub weights: DType,
    pub rounding: Rounding,
    pub grad: DType,
    pub moments: MomentType,
    pub f32_below: usize,
    /// The decay of the average of the weights, if the group keeps one.
    pub average: Option<f64>,
    pub on_host: bool,
}

/// Which of the caller's tensors are lent. The others are adopted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lending {
    None,
    Odd,
    All,
}

/// A tensor, whose name is `t` and its `id`.
#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    pub id: usize,
    pub group: usize,
    pub len: usize,
    /// Its shape, if that has two or more axes.
    pub matrix: Option<&'static [usize]>,
    pub owned: bool,
    /// Where the caller's weights lie in the buffer that they share.
    pub offset: Offset,
    /// Whether the weights are f32, whatever the group's format says.
    pub in_f32: bool,
}

/// How far past a multiple of 16 an array begins. With `None`, it touches the array before it.
pub type Offset = Option<usize>;

/// A recipe for the values of any tensor.
#[derive(Clone, Copy, Debug)]
pub struct Numbers {
    pub seed: u64,
    /// The values are uniform within plus and minus this.
    pub size: f32,
    pub spike: Option<Spike>,
}

/// One element that differs from the rest. An index past the end means the last element.
#[derive(Clone, Copy, Debug)]
pub struct Spike {
    pub tensor: usize,
    pub index: usize,
    pub value: f32,
}

/// The gradients of one step or one micro-batch.
#[derive(Clone, Debug)]
pub struct Gradients {
    pub numbers: Numbers,
    /// The tensors that have none.
    pub missing: Vec<usize>,
    pub offset: Offset,
    /// Whether they are spread over two buffers of each type.
    pub apart: bool,
    /// Whether they are f32, whatever the groups' formats say.
    pub in_f32: bool,
}

/// The calls that take a step. Where the optimizer cannot go one way, it goes the nearest that it can.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    /// `step`.
    Step,
    /// `step_lent`.
    Lend,
    /// `measure`, and then `apply`.
    Halves,
    /// `record`, and then `replay`.
    Graph,
}

/// One thing that a trainer does.
#[derive(Clone, Debug)]
pub enum Call {
    Add(Vec<Tensor>),
    Step(Route, Gradients),
    MicroBatches(Route, Vec<Gradients>),
    Record(Gradients),
    /// Fills the buffers of the last recording, and replays it.
    Replay(Numbers),
    SetGroup(usize, Rule),
    SetLr(usize, f64),
    SetGradScale(f64),
    SetStepCount(usize, u32),
    SetAverage(usize, f64),
    /// Puts the averages in the place of the weights, and puts the weights back.
    Evaluate,
    /// The caller writes to a range of the buffer that holds a tensor's weights.
    Overwrite(usize, Range<usize>, Numbers),
    /// The same through `Optimizer::write`.
    Write(usize, Range<usize>, Numbers),
    Save,
    /// Builds a new optimizer for the same tensors. The caller's weights are kept, or start afresh.
    Restart {
        form: Form,
        keep_weights: bool,
    },
    /// Loads what was saved last.
    Load,
    Refused(Refusal),
}

/// The name of the tensor with this `id`.
pub fn name(id: usize) -> String {
    format!("t{id}")
}

impl Form {
    /// Whether a step measures its gradients, and may be skipped.
    pub fn judges(&self) -> bool {
        self.skip_nonfinite || self.max_grad_norm.is_some() || self.loss_scale.is_some()
    }
}

impl Format {
    pub const PLAIN: Self = Self {
        weights: DType::F32,
        rounding: Rounding::MasterWeights,
        grad: DType::F32,
        moments: MomentType::F32,
        f32_below: 0,
        average: None,
        on_host: false,
    };
}

impl Tensor {
    pub fn shape(&self) -> Vec<usize> {
        self.matrix.map_or(vec![self.len], <[_]>::to_vec)
    }

    /// Whether Muon is told that the tensor is a stack of matrices, and not filters.
    pub fn is_stack(&self) -> bool {
        self.shape().len() > 2 && self.id.is_multiple_of(2)
    }
}

impl Numbers {
    /// Values within plus and minus 1.
    pub fn plain(seed: u64) -> Self {
        Self { seed, size: 1.0, spike: None }
    }

    /// The values for `tensor`, rounded to `dtype`.
    pub fn values(&self, tensor: &Tensor, dtype: DType) -> Vec<f32> {
        let mut values = uniform(self.seed << 8 | tensor.id as u64, tensor.len);
        values.iter_mut().for_each(|value| *value *= self.size);
        if let Some(spike) = self.spike.filter(|spike| spike.tensor == tensor.id && tensor.len > 0)
        {
            values[spike.index.min(tensor.len - 1)] = spike.value;
        }
        rounded(dtype, &values)
    }
}

impl Gradients {
    /// An ordinary gradient for every tensor.
    pub fn plain(seed: u64) -> Self {
        let numbers = Numbers::plain(seed);
        Self { numbers, missing: Vec::new(), offset: Some(0), apart: false, in_f32: false }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(bindings) = self.max_bindings {
            writeln!(f, "  device: buffers of 64 KiB, {bindings} bindings")?;
        }
        for (group, rule) in self.rules.iter().enumerate() {
            writeln!(f, "  group {group}: {rule:?}")?;
        }
        write!(f, "  {:?}", self.form)?;
        let mut calls = self.calls.iter().enumerate();
        calls.try_for_each(|(index, call)| write!(f, "\n  call {index}: {call:?}"))
    }
}
