//! LAMB and Adafactor, whose step sizes depend on norms over the whole tensor.

use cubestep::{Adafactor, AdamW, Lamb};
use fastrand::Rng;

use super::adam::{self, adamw, moments};
use super::{
    Arrays, Formula, Moment, Needs, Number, Operands, Rule, Step, TINY, boxed, directed, maximize,
    pick, weight_decay,
};

pub fn lamb(rng: &mut Rng) -> Lamb {
    let AdamW { lr, betas, eps, weight_decay, maximize, .. } = adamw(rng);
    let rule = Lamb::new().lr(lr).betas(betas).eps(eps).weight_decay(weight_decay);
    rule.use_trust_ratio(pick(rng, &[true, true, true, false])).maximize(maximize)
}

impl Formula for Lamb {
    fn arrays(&self) -> Arrays {
        &adam::ARRAYS[..2]
    }

    fn needs(&self) -> Needs {
        Needs::Whole
    }

    fn step(&self, step: Step, tensor: &mut Operands) {
        let correction = step.correction(self.betas.0);
        let divisor = step.correction(self.betas.1).sqrt();
        let mut direction = tensor.map(|w, g, state| {
            let (m, v) = moments(state, self.betas, directed(g, self.maximize, 0.0, w));
            directed(
                step.over_root(m, v, divisor, self.eps) / correction,
                false,
                self.weight_decay,
                w,
            )
        });
        let of_weights = Number::norm(&tensor.weights);
        let of_direction = Number::norm(&direction);
        if self.use_trust_ratio && of_weights.high != 0.0 && of_direction.high != 0.0 {
            // A norm that may or may not be 0 leaves the ratio open.
            let is_known = of_weights.low > 0.0 && of_direction.low > 0.0;
            let divisor =
                if is_known { of_direction.max(Number::exactly(TINY)) } else { Number::ANY };
            direction.iter_mut().for_each(|u| *u = *u / divisor * of_weights);
        }
        tensor.descend(step, 0.0, step.lr, &direction);
    }

    fn refused(&self) -> Vec<Rule> {
        boxed([self.betas((1.0, 0.9)), self.weight_decay(-0.1)])
    }
}

pub fn adafactor(rng: &mut Rng) -> Adafactor {
    // The largest rate is above `1 / sqrt(t)` from the second step on.
    let rule = Adafactor::new().lr(pick(rng, &[0.9, 0.1, 0.1, 0.01, 0.0]));
    let rule =
        rule.beta2_decay(pick(rng, &[-0.8, -0.8, -0.3, -1.5, 0.0])).d(pick(rng, &[1.0, 1.3]));
    let rule =
        rule.eps((pick(rng, &[None, None, Some(1e-2), Some(1e-15)]), pick(rng, &[1e-3, 1.0])));
    rule.weight_decay(weight_decay(rng)).maximize(maximize(rng))
}

/// The mean of `count` terms that are not negative.
fn mean_of(count: usize, term: impl Fn(usize) -> Number) -> Number {
    Number::sum((0..count).map(&term)) / Number::exactly(count as f64)
}

impl Formula for Adafactor {
    fn arrays(&self) -> Arrays {
        &[("variance", Moment::Second)]
    }

    fn matrix_arrays(&self) -> Arrays {
        &[("row_var", Moment::OfRows), ("col_var", Moment::OfColumns)]
    }

    fn needs(&self) -> Needs {
        Needs::Shape
    }

    fn step(&self, step: Step, tensor: &mut Operands) {
        let t = f64::from(step.count);
        let take = Number::near(t.powf(self.beta2_decay)).within(2e-6);
        let keep = Number::ONE - take;
        let eps1 = Number::near(self.eps.0.unwrap_or(f32::EPSILON.into()));
        let variance = match (&tensor.shape[..], &mut tensor.summaries[..]) {
            (&[.., rows, columns], [of_rows, of_columns]) => {
                let square = |i: usize| tensor.grad[i] * tensor.grad[i];
                for (row, old) in of_rows.iter_mut().enumerate() {
                    *old = keep * *old + take * mean_of(columns, |i| square(row * columns + i));
                }
                for (column, old) in of_columns.iter_mut().enumerate() {
                    let first = column / columns * rows * columns + column % columns;
                    *old = keep * *old + take * mean_of(rows, |i| square(first + i * columns));
                }
                let matrices = of_rows.chunks(rows.max(1)).zip(of_columns.chunks(columns.max(1)));
                let each = matrices.flat_map(|(of_rows, of_columns)| {
                    let mean = mean_of(rows, |i| of_rows[i]).max(eps1);
                    of_rows.iter().flat_map(move |&r| of_columns.iter().map(move |&c| r / mean * c))
                });
                each.collect()
            }
            _ => tensor.map(|_, g, state| {
                state[0] = keep * state[0] + take * g * g;
                state[0]
            }),
        };
        let grad = tensor.map(|w, g, _| directed(g, self.maximize, 0.0, w));
        let direction: Vec<_> =
            grad.iter().zip(variance).map(|(&g, v)| g / v.sqrt().max(eps1)).collect();

        let rms = |x: &[Number]| Number::norm(x) / Number::near((x.len() as f64).sqrt());
        let relative = -(-step.lr).max(-Number::near(t.sqrt().recip()).within(1e-6));
        let size = rms(&tensor.weights).max(Number::near(self.eps.1));
        let excess = (rms(&direction) / Number::near(self.d)).max(Number::ONE);
        tensor.descend(step, self.weight_decay, relative * size / excess, &direction);
    }

    fn refused(&self) -> Vec<Rule> {
        boxed([self.beta2_decay(0.1), self.d(0.5), self.eps((Some(-1.0), 1e-3))])
    }
}
