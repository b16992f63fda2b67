//! Adamax, NAdam, RAdam and Adan.

use cubestep::{AdamW, Adamax, Adan, NAdam, RAdam};
use fastrand::Rng;

use super::adam::{self, adamw, moments};
use super::{
    Arrays, Formula, Moment, Number, Operands, Rule, Step, boxed, directed, mean, mean_square, pick,
};

/// The weight decay that is added to the gradient, and the one that is apart from it.
fn decays(weight_decay: f64, decoupled: bool) -> (f64, f64) {
    if decoupled { (0.0, weight_decay) } else { (weight_decay, 0.0) }
}

pub fn adamax(rng: &mut Rng) -> Adamax {
    let AdamW { lr, betas, eps, weight_decay, maximize, .. } = adamw(rng);
    Adamax::new().lr(lr).betas(betas).eps(eps).weight_decay(weight_decay).maximize(maximize)
}

impl Formula for Adamax {
    fn arrays(&self) -> Arrays {
        &[("exp_avg", Moment::First), ("exp_inf", Moment::Other)]
    }

    fn step(&self, step: Step, tensor: &mut Operands) {
        let rate = step.lr / step.correction(self.betas.0);
        let [beta2, eps] = [self.betas.1, self.eps].map(Number::near);
        tensor.update(|w, g, state| {
            let g = directed(g, self.maximize, self.weight_decay, w);
            state[0] = mean(state[0], self.betas.0, g);
            state[1] = (beta2 * state[1]).max(g.abs() + eps);
            w - rate * (state[0] / state[1])
        });
    }

    fn refused(&self) -> Vec<Rule> {
        boxed([self.betas((0.9, 1.0)), self.eps(-1.0)])
    }
}

pub fn nadam(rng: &mut Rng) -> NAdam {
    let AdamW { lr, betas, eps, weight_decay, maximize, .. } = adamw(rng);
    let rule = NAdam::new().lr(lr).betas(betas).eps(eps).weight_decay(weight_decay);
    let rule = rule.momentum_decay(pick(rng, &[4e-3, 4e-3, 5.0, 0.0]));
    rule.decoupled_weight_decay(rng.bool()).maximize(maximize)
}

impl Formula for NAdam {
    fn arrays(&self) -> Arrays {
        &[
            ("exp_avg", Moment::First),
            ("exp_avg_sq", Moment::Second),
            ("mu_product", Moment::OfTensor),
        ]
    }

    fn first_value(&self, array: &str) -> f32 {
        (array == "mu_product").into()
    }

    fn step(&self, step: Step, tensor: &mut Operands) {
        let at = |t: f64| self.betas.0 * (1.0 - 0.5 * 0.96f64.powf(t * self.momentum_decay));
        let t = f64::from(step.count);
        let [mu, rest, next] =
            [at(t), 1.0 - at(t), at(t + 1.0)].map(|x| Number::near(x).within(1e-6));
        let [product] = &mut tensor.summaries[0][..] else { return };
        *product = *product * mu;
        let of_grad = step.lr * rest / (Number::ONE - *product);
        let of_moment = step.lr * next / (Number::ONE - *product * next);
        let divisor = step.correction(self.betas.1).sqrt();
        let (coupled, apart) = decays(self.weight_decay, self.decoupled_weight_decay);
        tensor.update(|w, g, state| {
            let g = directed(g, self.maximize, coupled, w);
            let (m, v) = moments(state, self.betas, g);
            let [g, m] = [g, m].map(|x| step.over_root(x, v, divisor, self.eps));
            step.descend(w, apart, of_grad * g + of_moment * m)
        });
    }

    fn refused(&self) -> Vec<Rule> {
        boxed([self.momentum_decay(-1.0), self.betas((1.0, 0.9))])
    }
}

pub fn radam(rng: &mut Rng) -> RAdam {
    let AdamW { lr, betas, eps, weight_decay, maximize, .. } = adamw(rng);
    let rule = RAdam::new().lr(lr).betas(betas).eps(eps).weight_decay(weight_decay);
    rule.decoupled_weight_decay(rng.bool()).maximize(maximize)
}

impl Formula for RAdam {
    fn arrays(&self) -> Arrays {
        &adam::ARRAYS[..2]
    }

    fn step(&self, step: Step, tensor: &mut Operands) {
        let t = f64::from(step.count);
        let beta2 = self.betas.1;
        let limit = 2.0 / (1.0 - beta2) - 1.0;
        let rho = limit - 2.0 * t * beta2.powf(t) / (1.0 - beta2.powf(t));
        let rectifier = (rho > 5.0).then(|| {
            let square = (rho - 4.0) * (rho - 2.0) * limit / ((limit - 4.0) * (limit - 2.0) * rho);
            Number::near(square.sqrt()).within(1e-6) * step.correction(beta2).sqrt()
        });
        let rate = step.lr / step.correction(self.betas.0);
        let (coupled, apart) = decays(self.weight_decay, self.decoupled_weight_decay);
        tensor.update(|w, g, state| {
            let (m, v) = moments(state, self.betas, directed(g, self.maximize, coupled, w));
            let ratio = rectifier.map_or(m, |by| by * step.over_root(m, v, Number::ONE, self.eps));
            step.descend(w, apart, rate * ratio)
        });
    }

    fn refused(&self) -> Vec<Rule> {
        boxed([self.betas((0.9, 1.0)), self.weight_decay(-0.1)])
    }
}

pub fn adan(rng: &mut Rng) -> Adan {
    let AdamW { lr, eps, weight_decay, maximize, .. } = adamw(rng);
    let betas = pick(rng, &[(0.98, 0.92, 0.99), (0.8, 0.5, 0.95), (0.0, 0.0, 0.5)]);
    let rule = Adan::new().lr(lr).betas(betas).eps(eps).weight_decay(weight_decay);
    rule.no_prox(rng.bool()).maximize(maximize)
}

impl Formula for Adan {
    fn arrays(&self) -> Arrays {
        &[
            ("exp_avg", Moment::First),
            ("exp_avg_diff", Moment::First),
            ("exp_avg_sq", Moment::Second),
            ("neg_pre_grad", Moment::Other),
        ]
    }

    fn step(&self, step: Step, tensor: &mut Operands) {
        let (beta1, beta2, beta3) = self.betas;
        let of_moment = step.lr / step.correction(beta1);
        let of_change = step.lr * Number::near(beta2) / step.correction(beta2);
        let divisor = step.correction(beta3).sqrt();
        tensor.update(|w, g, state| {
            let g = directed(g, self.maximize, 0.0, w);
            let change = if step.count == 1 { Number::exactly(0) } else { state[3] + g };
            let (m, e) = (mean(state[0], beta1, g), mean(state[1], beta2, change));
            let v = mean_square(state[2], beta3, Number::near(beta2) * change + g);
            state.copy_from_slice(&[m, e, v, -g]);
            let [m, e] = [m, e].map(|x| step.over_root(x, v, divisor, self.eps));
            let descent = of_moment * m + of_change * e;
            match self.no_prox {
                true => step.descend(w, self.weight_decay, descent),
                false => (w - descent) / (Number::ONE + step.lr * Number::near(self.weight_decay)),
            }
        });
    }

    fn refused(&self) -> Vec<Rule> {
        boxed([self.betas((0.9, 0.9, 1.0)), self.eps(f64::NAN)])
    }
}
