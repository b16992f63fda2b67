//! RMSprop, Adagrad and Adadelta.

use cubestep::{Adadelta, Adagrad, RmsProp};
use fastrand::Rng;

use super::{
    Arrays, Formula, Moment, Number, Operands, Rule, Step, boxed, directed, eps, lr, maximize,
    mean, mean_square, pick, weight_decay,
};

pub fn rmsprop(rng: &mut Rng) -> RmsProp {
    let rule = RmsProp::new().lr(lr(rng)).alpha(pick(rng, &[0.99, 0.99, 0.9, 0.5])).eps(eps(rng));
    rule.weight_decay(weight_decay(rng)).maximize(maximize(rng))
}

pub fn with_momentum(rng: &mut Rng) -> RmsProp {
    rmsprop(rng).momentum(pick(rng, &[0.9, 0.5]))
}

impl Formula for RmsProp {
    fn arrays(&self) -> Arrays {
        const SQUARES: (&str, Moment) = ("square_avg", Moment::Second);
        const BUFFER: (&str, Moment) = ("momentum_buffer", Moment::First);
        let all: Arrays = match self.centered {
            true => &[SQUARES, ("grad_avg", Moment::Delicate), BUFFER],
            false => &[SQUARES, BUFFER],
        };
        &all[..all.len() - usize::from(self.momentum == 0.0)]
    }

    fn step(&self, step: Step, tensor: &mut Operands) {
        tensor.update(|w, g, state| {
            let g = directed(g, self.maximize, self.weight_decay, w);
            state[0] = mean_square(state[0], self.alpha, g);
            let mut variance = state[0];
            if self.centered {
                state[1] = mean(state[1], self.alpha, g);
                // Once both terms overflow, a fused difference is infinite and any other is NaN.
                let square = state[1] * state[1];
                variance = if square.is_finite() { variance - square } else { Number::ANY };
            }
            let mut ratio = step.over_root(g, variance, Number::ONE, self.eps);
            if let Some(buffer) = state.last_mut().filter(|_| self.momentum != 0.0) {
                *buffer = Number::near(self.momentum) * *buffer + ratio;
                ratio = *buffer;
            }
            w - step.lr * ratio
        });
    }

    fn refused(&self) -> Vec<Rule> {
        let other_state = self.momentum(if self.momentum == 0.0 { 0.9 } else { 0.0 });
        // With both changed, the number of arrays may stay the same.
        boxed([self.alpha(-0.1), other_state, other_state.centered(!self.centered)])
    }
}

pub fn adagrad(rng: &mut Rng) -> Adagrad {
    let rule = Adagrad::new().lr(lr(rng)).lr_decay(pick(rng, &[0.0, 0.2])).eps(eps(rng));
    let rule = rule.initial_accumulator_value(pick(rng, &[0.0, 0.1, 2.0]));
    rule.weight_decay(weight_decay(rng)).maximize(maximize(rng))
}

impl Formula for Adagrad {
    fn arrays(&self) -> Arrays {
        &[("sum", Moment::Other)]
    }

    fn first_value(&self, _array: &str) -> f32 {
        self.initial_accumulator_value as f32
    }

    fn step(&self, step: Step, tensor: &mut Operands) {
        let rate = step.lr / Number::near(1.0 + f64::from(step.count - 1) * self.lr_decay);
        tensor.update(|w, g, state| {
            let g = directed(g, self.maximize, self.weight_decay, w);
            state[0] = state[0] + g * g;
            w - rate * step.over_root(g, state[0], Number::ONE, self.eps)
        });
    }

    fn refused(&self) -> Vec<Rule> {
        boxed([self.lr_decay(-0.1), self.initial_accumulator_value(-1.0)])
    }
}

pub fn adadelta(rng: &mut Rng) -> Adadelta {
    let rule = Adadelta::new().lr(10.0 * lr(rng)).rho(pick(rng, &[0.9, 0.9, 0.5, 0.0]));
    let rule = rule.eps(pick(rng, &[1e-6, 1e-6, 1e-2, 1e-30]));
    rule.weight_decay(weight_decay(rng)).maximize(maximize(rng))
}

impl Formula for Adadelta {
    fn arrays(&self) -> Arrays {
        &[("square_avg", Moment::Other), ("acc_delta", Moment::Other)]
    }

    fn step(&self, step: Step, tensor: &mut Operands) {
        let eps = Number::near(self.eps);
        tensor.update(|w, g, state| {
            let g = directed(g, self.maximize, self.weight_decay, w);
            state[0] = mean_square(state[0], self.rho, g);
            let ratio = step.over_root(g, state[0] + eps, Number::ONE, 0.0);
            let delta = (state[1] + eps).sqrt() * ratio;
            state[1] = mean_square(state[1], self.rho, delta);
            w - step.lr * delta
        });
    }

    fn refused(&self) -> Vec<Rule> {
        boxed([self.rho(1.5), self.eps(-1.0)])
    }
}
