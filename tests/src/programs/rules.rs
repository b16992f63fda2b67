//! The rules that programs draw, each with its formula as `torch.optim` documents it.

use std::fmt::Debug;
use std::rc::Rc;

use cubestep::{Adam, AdamW, Device, Optimizer, Options, Sgd};
use fastrand::Rng;

use super::number::{Number, TINY};
use super::palette::{chance, pick};

/// A rule with its settings.
pub type Rule = Rc<dyn AnyRule>;

/// Draws settings. All that it draws have one rule and the same state, so a group can change between them.
pub type Family = fn(&mut Rng) -> Rule;

/// A rule joins the programs with a line here, and a [`Formula`].
pub const FAMILIES: &[Family] = &[
    |rng| Rc::new(adamw(rng)),
    |rng| Rc::new(adam(rng)),
    |rng| Rc::new(adamw(rng).amsgrad(true)),
    |rng| Rc::new(sgd(rng)),
    |rng| Rc::new(sgd_with_momentum(rng)),
];

/// What a state array holds, which decides how it is kept in 8 bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    First,
    Second,
    /// It cannot be kept in 8 bits.
    Other,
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

/// The model of one rule. It reads the fields of the library's settings, and calls none of its code.
pub trait Formula: Debug {
    /// The names of the state arrays, and what each holds.
    fn arrays(&self) -> &'static [(&'static str, Moment)];

    /// Steps one whole tensor. `grad` is already unscaled and clipped.
    fn step(&self, step: Step, weights: &mut [Number], grad: &[Number], state: &mut [Vec<Number>]);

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
        optimizer.add_group(name, self.clone())
    }

    fn set_group(&self, optimizer: &mut Optimizer, name: &str) -> cubestep::Result<()> {
        optimizer.set_group(name, self.clone())
    }
}

/// Draws a learning rate.
pub fn lr(rng: &mut Rng) -> f64 {
    pick(rng, &[0.1, 0.1, 0.03, 0.01, 1e-3, 0.0])
}

fn adamw(rng: &mut Rng) -> AdamW {
    AdamW::new()
        .lr(lr(rng))
        .betas(pick(rng, &[(0.9, 0.999), (0.9, 0.999), (0.8, 0.95), (0.0, 0.5)]))
        .eps(pick(rng, &[1e-8, 1e-8, 1e-3, 1e-15, 1e-30]))
        .weight_decay(pick(rng, &[0.0, 0.01, 0.3]))
        .maximize(chance(rng, 0.2))
}

fn adam(rng: &mut Rng) -> Adam {
    let AdamW { lr, betas, eps, weight_decay, maximize, .. } = adamw(rng);
    Adam::new().lr(lr).betas(betas).eps(eps).weight_decay(weight_decay).maximize(maximize)
}

fn sgd(rng: &mut Rng) -> Sgd {
    Sgd::new().lr(lr(rng)).weight_decay(pick(rng, &[0.0, 0.1])).maximize(chance(rng, 0.2))
}

fn sgd_with_momentum(rng: &mut Rng) -> Sgd {
    let (dampening, nesterov) = pick(rng, &[(0.0, false), (0.0, true), (0.3, false), (1.0, false)]);
    sgd(rng).momentum(pick(rng, &[0.9, 0.5])).dampening(dampening).nesterov(nesterov)
}

/// The gradient with its sign, and with the decay that is added to it.
fn directed(grad: Number, maximize: bool, decay: f64, weight: Number) -> Number {
    let grad = if maximize { -grad } else { grad };
    if decay == 0.0 { grad } else { grad + Number::near(decay) * weight }
}

const ADAM_ARRAYS: &[(&str, Moment)] = &[
    ("exp_avg", Moment::First),
    ("exp_avg_sq", Moment::Second),
    ("max_exp_avg_sq", Moment::Other),
];

impl Formula for AdamW {
    fn arrays(&self) -> &'static [(&'static str, Moment)] {
        &ADAM_ARRAYS[..2 + usize::from(self.amsgrad)]
    }

    fn step(&self, step: Step, weights: &mut [Number], grad: &[Number], state: &mut [Vec<Number>]) {
        let (beta1, beta2) = self.betas;
        let [keep1, take1, keep2, take2, eps, decay] =
            [beta1, 1.0 - beta1, beta2, 1.0 - beta2, self.eps, self.weight_decay].map(Number::near);
        let correction = |beta: f64| Number::near(1.0 - beta.powf(step.count.into())).within(1e-6);
        let (rate, root_of_correction) = (step.lr / correction(beta1), correction(beta2).sqrt());
        let (shrink, floor) = (step.lr * decay, Number::near(TINY.sqrt()));

        for (i, weight) in weights.iter_mut().enumerate() {
            let g = directed(grad[i], self.maximize, 0.0, *weight);
            let m = keep1 * state[0][i] + take1 * g;
            let mut v = keep2 * state[1][i] + take2 * g * g;
            (state[0][i], state[1][i]) = (m, v);
            if self.amsgrad {
                v = v.max(state[2][i]);
                state[2][i] = v;
            }
            let descent = if !step.narrow {
                rate * (m / (v.sqrt() / root_of_correction + eps))
            } else if v.low == f64::INFINITY && m.is_finite() {
                // In f32 this weight stops. A narrow update is never much larger than that of f32.
                (-step.lr).including(step.lr.high)
            } else {
                let root = v.sqrt().max(floor);
                rate * (m / (root / root_of_correction + eps)).within(2e-6)
            };
            *weight = *weight - (shrink * *weight + descent);
        }
    }

    fn refused(&self) -> Vec<Rule> {
        let wrong = [self.betas((1.0, 0.9)), self.eps(f64::NAN), self.amsgrad(!self.amsgrad)];
        wrong.map(|rule| Rc::new(rule) as Rule).into()
    }
}

impl Formula for Adam {
    fn arrays(&self) -> &'static [(&'static str, Moment)] {
        &ADAM_ARRAYS[..2 + usize::from(self.amsgrad)]
    }

    fn step(&self, step: Step, weights: &mut [Number], grad: &[Number], state: &mut [Vec<Number>]) {
        let pairs = grad.iter().zip(&*weights);
        let grad = pairs.map(|(&g, &w)| directed(g, self.maximize, self.weight_decay, w));
        let grad: Vec<_> = grad.collect();
        let rest = AdamW::new().betas(self.betas).eps(self.eps).amsgrad(self.amsgrad);
        rest.weight_decay(0.0).step(step, weights, &grad, state);
    }

    fn refused(&self) -> Vec<Rule> {
        vec![
            Rc::new(self.weight_decay(-0.1)),
            Rc::new(self.betas((0.9, -0.1))),
            Rc::new(AdamW::new()),
        ]
    }
}

impl Formula for Sgd {
    fn arrays(&self) -> &'static [(&'static str, Moment)] {
        if self.momentum == 0.0 { &[] } else { &[("momentum_buffer", Moment::First)] }
    }

    fn step(&self, step: Step, weights: &mut [Number], grad: &[Number], state: &mut [Vec<Number>]) {
        let momentum = Number::near(self.momentum);
        let take = Number::near(if step.count == 1 { 1.0 } else { 1.0 - self.dampening });
        for (i, weight) in weights.iter_mut().enumerate() {
            let mut g = directed(grad[i], self.maximize, self.weight_decay, *weight);
            if let [buffer] = state {
                buffer[i] = momentum * buffer[i] + take * g;
                g = if self.nesterov { g + momentum * buffer[i] } else { buffer[i] };
            }
            *weight = *weight - step.lr * g;
        }
    }

    fn refused(&self) -> Vec<Rule> {
        let plain = self.nesterov(false);
        let other_state = plain.momentum(if self.momentum == 0.0 { 0.9 } else { 0.0 });
        let wrong = [plain.dampening(-0.5), plain.dampening(1.5), other_state];
        wrong.map(|rule| Rc::new(rule) as Rule).into()
    }
}
