//! SGD and Lion, which keep no second moment.

use cubestep::{Lion, Sgd};
use fastrand::Rng;

use super::{
    Arrays, Formula, Moment, Number, Operands, Rule, Step, betas, boxed, directed, lr, maximize,
    mean, pick, weight_decay,
};

pub fn sgd(rng: &mut Rng) -> Sgd {
    Sgd::new().lr(lr(rng)).weight_decay(pick(rng, &[0.0, 0.1])).maximize(maximize(rng))
}

pub fn with_momentum(rng: &mut Rng) -> Sgd {
    let (dampening, nesterov) = pick(rng, &[(0.0, false), (0.0, true), (0.3, false), (1.0, false)]);
    sgd(rng).momentum(pick(rng, &[0.9, 0.5])).dampening(dampening).nesterov(nesterov)
}

impl Formula for Sgd {
    fn arrays(&self) -> Arrays {
        if self.momentum == 0.0 { &[] } else { &[("momentum_buffer", Moment::First)] }
    }

    fn step(&self, step: Step, tensor: &mut Operands) {
        let momentum = Number::near(self.momentum);
        let take = Number::near(if step.count == 1 { 1.0 } else { 1.0 - self.dampening });
        tensor.update(|w, g, state| {
            let mut g = directed(g, self.maximize, self.weight_decay, w);
            if let [buffer] = state {
                *buffer = momentum * *buffer + take * g;
                g = if self.nesterov { g + momentum * *buffer } else { *buffer };
            }
            w - step.lr * g
        });
    }

    fn refused(&self) -> Vec<Rule> {
        let plain = self.nesterov(false);
        let other_state = plain.momentum(if self.momentum == 0.0 { 0.9 } else { 0.0 });
        boxed([plain.dampening(-0.5), plain.dampening(1.5), other_state])
    }
}

pub fn lion(rng: &mut Rng) -> Lion {
    let rule = Lion::new().lr(lr(rng)).betas(betas(rng));
    rule.weight_decay(weight_decay(rng)).maximize(maximize(rng))
}

impl Formula for Lion {
    fn arrays(&self) -> Arrays {
        &[("exp_avg", Moment::First)]
    }

    fn step(&self, step: Step, tensor: &mut Operands) {
        tensor.update(|w, g, state| {
            let g = directed(g, self.maximize, 0.0, w);
            let sign = mean(state[0], self.betas.0, g).sign();
            state[0] = mean(state[0], self.betas.1, g);
            step.descend_along(
                w,
                self.weight_decay,
                self.cautious_weight_decay,
                sign,
                step.lr * sign,
            )
        });
    }

    fn refused(&self) -> Vec<Rule> {
        boxed([self.betas((0.9, 1.0)), self.weight_decay(-0.1)])
    }
}
