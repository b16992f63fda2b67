//! What the docs promise of each call, in f64. It shares no code with the library.
//!
//! Each call is modelled from the state that was read before it. So the noise of stochastic rounding does
//! not add up, and a failure names the call that caused it.

pub mod number;
mod split;
pub mod storage;

use std::collections::BTreeMap;
use std::ops::Range;

use cubestep::{DType, LossScale, MomentType, Rounding, TILE};

use super::program::{Form, Lending, Tensor};
use super::rules::{Arrays, Moment, Needs, Operands, Rule, Step, per_element};
use crate::halves::rounded;
use number::{MAX, NORM_ERROR, Number};
use storage::{blocks, round_state, round_to_24_bits, round_weights};

/// The relative error of the share that an average owes, which is a power that is formed in f32.
pub const OWED_ERROR: f64 = 1e-6;

/// The values of some tensors, by their ids.
pub type Values = BTreeMap<usize, Vec<f32>>;

/// Who holds a tensor's weights.
#[derive(Clone, Copy, PartialEq)]
pub enum Holder {
    Owned,
    Adopted,
    Lent,
}

/// A tensor as one form of optimizer holds it.
#[derive(Clone, Copy)]
pub struct Member {
    pub tensor: Tensor,
    pub holder: Holder,
    pub dtype: DType,
    pub has_master: bool,
    pub rounding: Rounding,
    pub has_average: bool,
    pub moments: MomentType,
    pub arrays: Arrays,
    pub needs: Needs,
}

/// All that can be read of one tensor.
#[derive(Clone)]
pub struct Held {
    pub member: Member,
    /// The weights as the forward pass sees them.
    pub buffer: Vec<f32>,
    /// The weights that the next step starts from, which are the master copy where that counts.
    pub weights: Vec<f32>,
    /// The master copy as a checkpoint has it.
    pub master: Option<Vec<f32>>,
    pub state: Vec<Vec<f32>>,
    /// The average of the weights, where it has started. It is empty if the tensor has none.
    pub average: Vec<Option<f32>>,
    /// The share that the average has yet to take from the weights, for steps with no gradient.
    pub owed: f64,
    pub steps: u32,
}

/// All that can be read of an optimizer.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub tensors: BTreeMap<usize, Held>,
    pub loss_scale: f32,
}

/// What one tensor must hold after a call.
pub struct Wanted {
    pub weights: Vec<Number>,
    /// Narrower intervals for the weights, and how far all of them together may lie from those, as a 2-norm.
    pub norm_wise: Option<(Vec<Number>, f64)>,
    pub state: Vec<Vec<Number>>,
    pub average: Vec<Option<Number>>,
    pub owed: f64,
    pub steps: u32,
}

/// What a call changes. All else must stay as it was.
#[derive(Default)]
pub struct Changes {
    pub tensors: BTreeMap<usize, Wanted>,
    pub loss_scale: Option<f32>,
}

/// A group's settings. `lr` replaces the one in `rule`.
#[derive(Clone)]
pub struct Group {
    pub rule: Rule,
    pub lr: f64,
}

/// What a step must make of its gradients as a whole.
pub struct Verdict {
    /// The magnitude of `grad_scale` over the loss scale.
    pub unscale: f64,
    pub norm: Number,
    pub clip_factor: Number,
    /// What multiplies each gradient. It need not fit f32.
    pub factor: Number,
    /// `None` where rounding, or what a shard cannot know, allows either.
    pub skipped: Option<bool>,
}

impl Member {
    pub fn new(tensor: Tensor, form: &Form, groups: &[Group]) -> Self {
        let format = form.formats[tensor.group];
        let rule = &groups[tensor.group].rule;
        let dtype = if tensor.in_f32 { DType::F32 } else { format.weights };
        let holder = match form.lending {
            _ if tensor.owned => Holder::Owned,
            Lending::All => Holder::Lent,
            Lending::Odd if tensor.id % 2 == 1 => Holder::Lent,
            _ => Holder::Adopted,
        };
        Self {
            tensor,
            holder,
            dtype,
            has_master: dtype != DType::F32 && format.rounding != Rounding::Stochastic,
            rounding: format.rounding,
            has_average: format.average.is_some(),
            moments: if tensor.len < format.f32_below { MomentType::F32 } else { format.moments },
            arrays: if tensor.matrix.is_some() { rule.matrix_arrays() } else { rule.arrays() },
            needs: rule.needs(),
        }
    }

    /// The elements of shard `shard` of `count`. Which shards are empty differs between tensors.
    pub fn shard(&self, shard: usize, count: usize) -> Range<usize> {
        let Tensor { id, len, .. } = self.tensor;
        let piece = if self.needs >= Needs::Whole { len.max(1) } else { TILE };
        let edge = |shard| len.min((len.div_ceil(piece) * shard + id % count) / count * piece);
        edge(shard)..edge(shard + 1)
    }

    /// Widens the arrays of `state` that have a number for each element to what this tensor may hold of them.
    fn round(&self, state: &mut [Vec<Number>], together: bool) {
        let count = per_element(self.arrays);
        round_state(self.moments, &self.arrays[..count], &mut state[..count], together);
    }

    pub fn is_split(&self) -> bool {
        self.has_master && self.rounding != Rounding::MasterWeights
    }

    fn has_24_bits(&self) -> bool {
        self.has_master && self.rounding == Rounding::Split8
    }

    /// The buffer of weights whose exact numbers are `values`.
    pub fn nearest(&self, values: &[f32]) -> Vec<f32> {
        match self.is_split() {
            true => values.iter().copied().map(split::weight_of).collect(),
            false => rounded(self.dtype, values),
        }
    }

    /// The weights after the optimizer is given `values` for them.
    pub fn taking(&self, values: &[f32]) -> Vec<Number> {
        let mut weights =
            if self.has_master { exactly(values) } else { exactly(&self.nearest(values)) };
        if self.has_24_bits() {
            round_to_24_bits(&mut weights);
        }
        weights
    }

    /// The master copy where `buffer` is its rounding, and elsewhere what the caller has put there. A remainder counts
    /// from whatever `buffer` holds.
    pub fn reconciled(&self, master: &[f32], buffer: &[f32]) -> Vec<f32> {
        let each = master.iter().zip(rounded(self.dtype, master)).zip(buffer);
        let exact = |((&master, nearest), &own): ((&f32, f32), &f32)| {
            if !self.is_split() && nearest.to_bits() == own.to_bits() {
                master
            } else if self.is_split() || self.dtype == DType::Bf16 && split::is_remainder(master) {
                split::joined(own, master)
            } else {
                own
            }
        };
        each.map(exact).collect()
    }

    /// The tensor when it has just been added with `values`.
    pub fn fresh(&self, rule: &Rule, values: &[f32]) -> Wanted {
        let weights = match self.holder {
            Holder::Owned => self.taking(values),
            _ => exactly(&rounded(self.dtype, values)),
        };
        let len = values.len();
        let shape = self.tensor.shape();
        let state = self.arrays.iter().map(|(name, moment)| {
            let len = match moment {
                Moment::OfRows => len / shape[shape.len() - 1].max(1),
                Moment::OfColumns => len / shape[shape.len() - 2].max(1),
                Moment::OfOutputs if len == 0 => 0,
                Moment::OfOutputs if self.tensor.is_stack() => len / shape[shape.len() - 1],
                Moment::OfOutputs => shape[0],
                Moment::OfTensor => len.min(1),
                _ => len,
            };
            let first = [rule.first_value(name)];
            let is_bf16 = self.moments == MomentType::Bf16
                && ![Moment::OfTensor, Moment::OfOutputs].contains(moment);
            exactly(&rounded(if is_bf16 { DType::Bf16 } else { DType::F32 }, &first)).repeat(len)
        });
        let average = vec![None; if self.has_average { len } else { 0 }];
        Wanted { weights, norm_wise: None, state: state.collect(), average, owed: 0.0, steps: 0 }
    }
}

impl Group {
    pub fn new(rule: &Rule) -> Self {
        Self { rule: rule.clone(), lr: rule.lr() }
    }
}

/// Each of `values`, with no tolerance.
pub fn exactly(values: &[f32]) -> Vec<Number> {
    values.iter().map(|&value| Number::exactly(value)).collect()
}

/// Each of `values`, as a device's arithmetic sees it.
pub fn inputs(values: &[f32]) -> Vec<Number> {
    values.iter().map(|&value| Number::input(value)).collect()
}

/// `stored`, which is a number of an average, once it has taken the share `owed` from `weight`.
fn caught_up(stored: f32, weight: f32, owed: f64) -> Number {
    let stored = Number::input(stored);
    stored + Number::near(owed).within(OWED_ERROR) * (Number::input(weight) - stored)
}

impl Held {
    /// The tensor as it is.
    pub fn unchanged(&self) -> Wanted {
        let state = self.state.iter().map(|array| exactly(array)).collect();
        let average = self.average.iter().map(|average| average.map(Number::exactly)).collect();
        Wanted {
            weights: exactly(&self.weights),
            norm_wise: None,
            state,
            average,
            owed: self.owed,
            steps: self.steps,
        }
    }

    /// The buffer of weights while the average stands in for them.
    pub fn evaluated(&self) -> Vec<Number> {
        let dtype = self.member.dtype;
        let chosen = |(i, &own): (usize, &f32)| match self.average.get(i).copied().flatten() {
            None => Number::exactly(own),
            Some(stored) if self.owed == 0.0 => Number::exactly(rounded(dtype, &[stored])[0]),
            Some(stored) => {
                let mut number = [caught_up(stored, self.weights[i], self.owed)];
                round_weights(dtype, &mut number);
                // A share of exactly 1 gives the weight, whatever the average held.
                let is_replaced = self.owed == 1.0;
                if is_replaced { Number::exactly(own) } else { number[0] }
            }
        };
        self.buffer.iter().enumerate().map(chosen).collect()
    }

    /// The tensor after a step that had no gradient for it. `decay` is that of its average.
    pub fn idle(&self, decay: f64) -> Wanted {
        let owed = 1.0 - decay * (1.0 - self.owed);
        // No program lends the weights of a tensor that has no gradient.
        if self.member.holder == Holder::Lent || owed == 0.0 {
            return Wanted { owed, ..self.unchanged() };
        }
        let paid = |(stored, &weight): (&Option<f32>, &f32)| match *stored {
            Some(stored) if owed < 1.0 => Some(caught_up(stored, weight, owed)),
            _ => Some(Number::exactly(weight)),
        };
        let average = self.average.iter().zip(&self.weights).map(paid).collect();
        Wanted { average, owed: 0.0, ..self.unchanged() }
    }

    /// The tensor after a step on `grad` times `factor`. `decay` is that of its average.
    pub fn stepped(
        &self,
        group: &Group,
        decay: Option<f64>,
        grad: &[f32],
        factor: Number,
    ) -> Wanted {
        let Member { tensor, dtype, has_master, moments, arrays, .. } = self.member;
        let count = self.steps.saturating_add(1);
        let step = Step { count, lr: Number::near(group.lr), narrow: moments != MomentType::F32 };
        let mut state: Vec<_> = self.state.iter().map(|array| inputs(array)).collect();
        let mut operands = Operands {
            shape: tensor.shape(),
            is_stack: tensor.is_stack(),
            weights: inputs(&self.weights),
            grad: grad.iter().map(|&g| Number::input(g) * factor).collect(),
            summaries: state.split_off(per_element(arrays)),
            state,
            slack: 0.0,
        };
        group.rule.step(step, &mut operands);
        let Operands { weights: narrower, mut state, summaries, slack, .. } = operands;
        state.extend(summaries);
        self.member.round(&mut state, true);

        let mut weights: Vec<_> = narrower.iter().map(|weight| weight.widened(slack)).collect();
        let rate = Number::near(1.0 - decay.unwrap_or(1.0));
        let both = self.weights.iter().zip(&weights);
        let average = self.average.iter().zip(both).map(|(old, (&before, &new))| {
            let stored = match old {
                _ if decay == Some(0.0) => return Some(new),
                None if self.owed == 0.0 => return Some(new),
                _ => old.unwrap_or(before),
            };
            let owed = Number::near(self.owed).within(OWED_ERROR);
            let stored = Number::input(stored);
            let before = Number::input(before);
            let caught_up = owed * (before - stored);
            Some(stored + (caught_up + rate * (new - stored - caught_up)))
        });
        let average = average.collect();
        let is_rounded = dtype != DType::F32 && !has_master;
        if is_rounded {
            round_weights(dtype, &mut weights);
        }
        if self.member.has_24_bits() {
            round_to_24_bits(&mut weights);
        }
        let norm_wise =
            (slack > 0.0 && !is_rounded && !self.member.has_24_bits()).then_some((narrower, slack));
        Wanted { weights, norm_wise, state, average, owed: 0.0, steps: count }
    }

    /// The tensor after it has loaded a checkpoint of `saved`.
    pub fn loaded(&self, saved: &Self) -> Wanted {
        let member = &self.member;
        let was_split = saved.member.is_split();
        let untied = |&master: &f32| match was_split == member.is_split() {
            true => master,
            false => split::untied(master, was_split),
        };
        let master = saved.master.as_ref().map(|master| Vec::from_iter(master.iter().map(untied)));
        let weights = match (member.holder, saved.member.holder, &master) {
            (Holder::Owned, ..) => member.taking(&saved.weights),
            (Holder::Adopted, Holder::Adopted, Some(master)) => member.taking(master),
            (.., Some(master)) if member.has_master => {
                member.taking(&member.reconciled(master, &self.buffer))
            }
            _ => exactly(&self.buffer),
        };
        let Wanted { mut state, mut average, steps, .. } = saved.unchanged();
        // An average that the checkpoint lacks starts again.
        average.resize(self.average.len(), None);
        let owed = if self.average.is_empty() { 0.0 } else { saved.owed };
        if member.moments != saved.member.moments {
            member.round(&mut state, false);
        } else if member.moments == MomentType::Block8 {
            // The same codes come back, but for those of a block that was spoiled.
            let count = per_element(member.arrays);
            for block in blocks(member.tensor.len) {
                if saved.state[..count].iter().any(|array| block.iter().any(|&i| array[i].is_nan()))
                {
                    for array in &mut state[..count] {
                        block.iter().for_each(|&i| array[i] = Number::ANY);
                    }
                }
            }
        }
        Wanted { weights, norm_wise: None, state, average, owed, steps }
    }
}

/// The norm of `values` times `scale`. It need not fit f32.
pub fn norm<'a>(values: impl IntoIterator<Item = &'a f32>, scale: f64) -> Number {
    let mut normal = 0.0;
    let mut subnormal = 0.0;
    for &value in values {
        *(if value.is_subnormal() { &mut subnormal } else { &mut normal }) +=
            f64::from(value).powi(2);
    }
    Number { low: normal.sqrt() * scale, high: (normal + subnormal).sqrt() * scale }
        .within(NORM_ERROR)
}

/// Judges a step on `grads`. A step `in_halves` knows their norm, but not their largest element.
pub fn judge(form: &Form, grads: &Values, unscale: f64, in_halves: bool) -> Verdict {
    let all = || grads.values().flatten();
    let norm = norm(all(), unscale.abs());
    let clip = |norm: f64| form.max_grad_norm.map_or(1.0, |max| (max / (norm + 1e-6)).min(1.0));
    let clip_factor = Number { low: clip(norm.high), high: clip(norm.low) };
    let size =
        Number { low: clip_factor.low * unscale.abs(), high: clip_factor.high * unscale.abs() };
    let norm_overflows = in_halves && size.high > 1.0 && norm.high * clip_factor.high > MAX;
    let size = size.within(1e-6);

    let nonfinite = all().any(|value| !value.is_finite());
    let largest = all().fold(0.0, |largest: f64, value| largest.max(value.abs().into()));
    let skipped = if !form.judges() {
        Some(false)
    } else if nonfinite || largest * size.low > MAX {
        Some(true)
    } else {
        (largest * size.high <= MAX && !norm_overflows).then_some(false)
    };
    Verdict {
        unscale: unscale.abs(),
        norm: norm.in_f32(),
        clip_factor: clip_factor.in_f32(),
        factor: if unscale < 0.0 { -size } else { size },
        skipped,
    }
}

/// The loss scale of a new optimizer.
pub fn first_loss_scale(form: &Form) -> f32 {
    match form.loss_scale {
        None => 1.0,
        Some(LossScale::Fixed(scale)) => scale as f32,
        Some(_) => 65_536.0,
    }
}

/// The loss scale after a skipped step. No program is long enough for it to grow.
pub fn loss_scale_after_skip(form: &Form, scale: f32) -> f32 {
    if form.loss_scale == Some(LossScale::Dynamic) {
        (scale / 2.0).max(2f32.powi(-24))
    } else {
        scale
    }
}
