//! The rules that programs draw, each with its formula as `torch.optim` or Burn has it.

mod adam;
mod adam_like;
mod adaptive;
mod muon;
mod sgd;
mod surveyed;

use std::fmt::Debug;
use std::rc::Rc;

use cubestep::{Device, Optimizer, Options};
use fastrand::Rng;

use super::model::number::{Number, TINY};
use super::palette::pick;

/// A rule with its settings.
pub type Rule = Rc<dyn AnyRule>;

/// Draws settings. All that it draws have one rule and the same state, so a group can change between them.
pub type Family = fn(&mut Rng) -> Rule;

/// A rule joins the programs with a line here, and a [`Formula`].
pub const FAMILIES: &[Family] = &[
    |rng| Rc::new(adam::adamw(rng)),
    |rng| Rc::new(adam::adam(rng)),
    |rng| Rc::new(adam::adamw(rng).amsgrad(true)),
    |rng| Rc::new(sgd::sgd(rng)),
    |rng| Rc::new(sgd::with_momentum(rng)),
    |rng| Rc::new(sgd::lion(rng)),
    |rng| Rc::new(adaptive::rmsprop(rng)),
    |rng| Rc::new(adaptive::with_momentum(rng)),
    |rng| Rc::new(adaptive::rmsprop(rng).centered(true)),
    |rng| Rc::new(adaptive::with_momentum(rng).centered(true)),
    |rng| Rc::new(adaptive::adagrad(rng)),
    |rng| Rc::new(adaptive::adadelta(rng)),
    |rng| Rc::new(adam_like::adamax(rng)),
    |rng| Rc::new(adam_like::nadam(rng)),
    |rng| Rc::new(adam_like::radam(rng)),
    |rng| Rc::new(adam_like::adan(rng)),
    |rng| Rc::new(surveyed::lamb(rng)),
    |rng| Rc::new(surveyed::adafactor(rng)),
    |rng| Rc::new(muon::muon(rng)),
    |rng| Rc::new(muon::with_schedule(rng)),
    |rng| Rc::new(muon::normuon(rng)),
    |rng| Rc::new(muon::muon(rng).polar_express().cautious_weight_decay(true)),
    |rng| Rc::new(adam::adamw(rng).cautious_weight_decay(true)),
    |rng| Rc::new(sgd::lion(rng).cautious_weight_decay(true)),
];

/// How many of the first [`FAMILIES`] are Adam's or SGD's.
pub const ADAM_AND_SGD: usize = 5;

/// The names of a tensor's state arrays, and what each holds. Those with a number for each element come first.
pub type Arrays = &'static [(&'static str, Moment)];

/// What a state array holds, which decides its length and how it may be kept.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    First,
    Second,
    /// It cannot be kept in 8 bits.
    Other,
    /// The rule refuses any state but f32.
    Delicate,
    /// One f32 for each row of the last two axes.
    OfRows,
    /// One f32 for each column of the last two axes.
    OfColumns,
    /// One f32 for each row of the matrices that Muon sees.
    OfOutputs,
    /// One f32 for the tensor, unless it is empty.
    OfTensor,
}

/// What a rule asks of its tensors. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Needs {
    Nothing,
    /// A shard has all of a tensor or none of it.
    Whole,
    /// A shape, and room in one buffer.
    Shape,
    /// Two or more axes.
    Matrix,
}

/// What a formula is told of a step, beside the numbers.
#[derive(Clone, Copy)]
pub struct Step {
    /// The step's number, which counts from 1.
    pub count: u32,
    pub lr: Number,
    /// Whether the state has fewer than 32 bits.
    pub narrow: bool,
}

/// One whole tensor, which a formula steps in place.
pub struct Operands {
    pub shape: Vec<usize>,
    pub is_stack: bool,
    pub weights: Vec<Number>,
    /// It is already unscaled and clipped.
    pub grad: Vec<Number>,
    /// The state arrays with a number for each element, and then the others.
    pub state: Vec<Vec<Number>>,
    pub summaries: Vec<Vec<Number>>,
    /// How far the new weights may lie from their intervals, as a 2-norm over the tensor.
    pub slack: f64,
}

/// The model of one rule. It reads the fields of the library's settings, and calls none of its code.
pub trait Formula: Debug {
    fn arrays(&self) -> Arrays;

    /// The arrays of a tensor with two or more axes.
    fn matrix_arrays(&self) -> Arrays {
        self.arrays()
    }

    /// What an array holds before the first step.
    fn first_value(&self, _array: &str) -> f32 {
        0.0
    }

    fn needs(&self) -> Needs {
        Needs::Nothing
    }

    fn step(&self, step: Step, tensor: &mut Operands);

    /// Settings that a group with these must refuse.
    fn refused(&self) -> Vec<Rule>;
}

/// The library's calls that are generic over a rule.
pub trait AnyRule: Formula {
    fn lr(&self) -> f64;
    fn optimizer(&self, device: &Device, options: Options) -> cubestep::Result<Optimizer>;
    fn add_group(&self, optimizer: &mut Optimizer, name: &str) -> cubestep::Result<()>;
    fn set_group(&self, optimizer: &mut Optimizer, name: &str) -> cubestep::Result<()>;
}

impl<R: Formula + cubestep::Rule> AnyRule for R {
    fn lr(&self) -> f64 {
        *self.clone().lr_mut()
    }

    fn optimizer(&self, device: &Device, options: Options) -> cubestep::Result<Optimizer> {
        Optimizer::new(device, self.clone(), options)
    }

    fn add_group(&self, optimizer: &mut Optimizer, name: &str) -> cubestep::Result<()> {
        optimizer.add_group(name, spelled_out(self, optimizer)?)
    }

    fn set_group(&self, optimizer: &mut Optimizer, name: &str) -> cubestep::Result<()> {
        optimizer.set_group(name, spelled_out(self, optimizer)?)
    }
}

/// `rule` with every setting set, so that its group inherits none.
fn spelled_out<R: cubestep::Rule>(rule: &R, beside: &Optimizer) -> cubestep::Result<R> {
    let alone = Optimizer::new(beside.device(), rule.clone(), Options::new())?;
    alone.group(Optimizer::DEFAULT_GROUP).cloned()
}

/// Draws a learning rate.
pub fn lr(rng: &mut Rng) -> f64 {
    pick(rng, &[0.1, 0.1, 0.03, 0.01, 1e-3, 0.0])
}

fn betas(rng: &mut Rng) -> (f64, f64) {
    pick(rng, &[(0.9, 0.999), (0.9, 0.999), (0.8, 0.95), (0.0, 0.5)])
}

fn eps(rng: &mut Rng) -> f64 {
    pick(rng, &[1e-8, 1e-8, 1e-3, 1e-15, 1e-30])
}

fn weight_decay(rng: &mut Rng) -> f64 {
    pick(rng, &[0.0, 0.01, 0.3])
}

fn maximize(rng: &mut Rng) -> bool {
    super::palette::chance(rng, 0.2)
}

fn boxed<const N: usize>(rules: [impl AnyRule + 'static; N]) -> Vec<Rule> {
    rules.map(|rule| Rc::new(rule) as Rule).into()
}

/// How many of `arrays` have a number for each element.
pub fn per_element(arrays: Arrays) -> usize {
    let others = [Moment::OfRows, Moment::OfColumns, Moment::OfOutputs, Moment::OfTensor];
    arrays.iter().filter(|(_, moment)| !others.contains(moment)).count()
}

impl Operands {
    /// Calls `update` on each element's weight, gradient and state, and returns the results.
    fn map(&mut self, update: impl Fn(Number, Number, &mut [Number]) -> Number) -> Vec<Number> {
        let mut own = Vec::new();
        let each = (0..self.weights.len()).map(|i| {
            own.clear();
            own.extend(self.state.iter().map(|array| array[i]));
            let result = update(self.weights[i], self.grad[i], &mut own);
            self.state.iter_mut().zip(&own).for_each(|(array, &new)| array[i] = new);
            result
        });
        each.collect()
    }

    /// The same for an `update` that returns the new weight.
    fn update(&mut self, update: impl Fn(Number, Number, &mut [Number]) -> Number) {
        self.weights = self.map(update);
    }

    /// Decays the weights, and subtracts `rate` times `direction`.
    fn descend(&mut self, step: Step, decay: f64, rate: Number, direction: &[Number]) {
        for (weight, &direction) in self.weights.iter_mut().zip(direction) {
            *weight = step.descend(*weight, decay, rate * direction);
        }
    }
}

impl Step {
    /// The bias correction `1 - beta^count`.
    fn correction(self, beta: f64) -> Number {
        Number::near(1.0 - beta.powf(self.count.into())).within(1e-6)
    }

    /// `weight` less `descent`, and less a decay that is apart from the gradient.
    fn descend(self, weight: Number, decay: f64, descent: Number) -> Number {
        weight - (self.lr * Number::near(decay) * weight + descent)
    }

    /// The same with a decay that `is_cautious`, if `direction` has the sign of the descent.
    fn descend_along(
        self,
        weight: Number,
        decay: f64,
        is_cautious: bool,
        direction: Number,
        descent: Number,
    ) -> Number {
        let decayed = self.descend(weight, decay, descent);
        let kept = self.descend(weight, 0.0, descent);
        let agreement = weight.sign() * direction.sign();
        if !is_cautious || agreement.low > 0.0 {
            decayed
        } else if !(decayed.is_finite() && kept.is_finite()) {
            Number::ANY
        } else if agreement.high < 0.0 && descent.least() > TINY {
            kept
        } else {
            decayed.including(kept.low).including(kept.high)
        }
    }

    /// `x / (sqrt(square) / divisor + eps)`, with what `docs/precision.md` allows narrow state.
    fn over_root(self, x: Number, square: Number, divisor: Number, eps: f64) -> Number {
        let over = |root: Number| x / (root / divisor + Number::near(eps));
        if !self.narrow {
            over(square.sqrt())
        } else if square.low == f64::INFINITY && x.is_finite() {
            // In f32 this weight stops. A narrow update is never much larger than that of f32.
            Number::exactly(-1).including(1.0)
        } else {
            over(square.sqrt().max(Number::near(TINY.sqrt()))).within(2e-6)
        }
    }
}

/// The gradient with its sign, and with the decay that is added to it.
fn directed(grad: Number, maximize: bool, decay: f64, weight: Number) -> Number {
    let grad = if maximize { -grad } else { grad };
    if decay == 0.0 { grad } else { grad + Number::near(decay) * weight }
}

/// The running `average`, after it has taken in `x`.
fn mean(average: Number, beta: f64, x: Number) -> Number {
    Number::near(beta) * average + Number::near(1.0 - beta) * x
}

/// The running `average`, after it has taken in the square of `x`.
fn mean_square(average: Number, beta: f64, x: Number) -> Number {
    Number::near(beta) * average + Number::near(1.0 - beta) * x * x
}
