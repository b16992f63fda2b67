//! Adam and AdamW.

use std::rc::Rc;

use cubestep::{Adam, AdamW};
use fastrand::Rng;

use super::{
    Arrays, Formula, Moment, Number, Operands, Rule, Step, betas, boxed, directed, eps, lr,
    maximize, mean, mean_square, weight_decay,
};

pub const ARRAYS: Arrays = &[
    ("exp_avg", Moment::First),
    ("exp_avg_sq", Moment::Second),
    ("max_exp_avg_sq", Moment::Other),
];

pub fn adamw(rng: &mut Rng) -> AdamW {
    let rule = AdamW::new().lr(lr(rng)).betas(betas(rng)).eps(eps(rng));
    rule.weight_decay(weight_decay(rng)).maximize(maximize(rng))
}

pub fn adam(rng: &mut Rng) -> Adam {
    let AdamW { lr, betas, eps, weight_decay, maximize, .. } = adamw(rng);
    Adam::new().lr(lr).betas(betas).eps(eps).weight_decay(weight_decay).maximize(maximize)
}

/// Moves the two moments at the start of `state` on by `g`, and returns them.
pub fn moments(state: &mut [Number], betas: (f64, f64), g: Number) -> (Number, Number) {
    (state[0], state[1]) = (mean(state[0], betas.0, g), mean_square(state[1], betas.1, g));
    (state[0], state[1])
}

impl Formula for AdamW {
    fn arrays(&self) -> Arrays {
        &ARRAYS[..2 + usize::from(self.amsgrad)]
    }

    fn step(&self, step: Step, tensor: &mut Operands) {
        let rate = step.lr / step.correction(self.betas.0);
        let divisor = step.correction(self.betas.1).sqrt();
        tensor.update(|w, g, state| {
            let (m, mut v) = moments(state, self.betas, directed(g, self.maximize, 0.0, w));
            if self.amsgrad {
                v = v.max(state[2]);
                state[2] = v;
            }
            let descent = rate * step.over_root(m, v, divisor, self.eps);
            step.descend_along(w, self.weight_decay, self.cautious_weight_decay, descent, descent)
        });
    }

    fn refused(&self) -> Vec<Rule> {
        boxed([
            self.betas((1.0, 0.9)),
            self.eps(f64::NAN),
            self.amsgrad(!self.amsgrad),
            self.cautious_weight_decay(!self.cautious_weight_decay),
        ])
    }
}

impl Formula for Adam {
    fn arrays(&self) -> Arrays {
        &ARRAYS[..2 + usize::from(self.amsgrad)]
    }

    fn step(&self, step: Step, tensor: &mut Operands) {
        tensor.grad = tensor.map(|w, g, _| directed(g, self.maximize, self.weight_decay, w));
        let rest = AdamW::new().betas(self.betas).eps(self.eps).amsgrad(self.amsgrad);
        rest.weight_decay(0.0).step(step, tensor);
    }

    fn refused(&self) -> Vec<Rule> {
        vec![
            Rc::new(self.weight_decay(-0.1)),
            Rc::new(self.betas((0.9, -0.1))),
            Rc::new(AdamW::new()),
        ]
    }
}
