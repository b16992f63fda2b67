//! Muon. Intervals would grow without limit in its iteration, so that runs in plain f64, with a bound on the
//! 2-norm of its error.

use cubestep::{AdjustLr, Muon, OutputAxis};
use fastrand::Rng;

use super::{
    Arrays, Formula, Moment, Needs, Number, Operands, Rule, Step, boxed, directed, lr, maximize,
    mean, pick, weight_decay,
};

type Triple = (f64, f64, f64);

/// In any order, these keep each singular value below 1.3.
const TRIPLES: [Triple; 3] = [(3.4445, -4.775, 2.0315), (1.875, -1.25, 0.375), (1.5, -0.5, 0.0)];

/// The relative error of one product of matrices, in f32 and in f16.
const ROUNDING: [f64; 2] = [1e-6, 1.0 / 2048.0];

/// How many such errors reach the result with no gain: five steps have 15 products, whose terms partly cancel.
const ROUNDINGS: f64 = 40.0;

pub fn muon(rng: &mut Rng) -> Muon {
    let rule =
        Muon::new().lr(lr(rng)).momentum(pick(rng, &[0.95, 0.95, 0.5, 0.0])).nesterov(rng.bool());
    let rule = rule.ns_coefficients(pick(rng, &TRIPLES)).eps(pick(rng, &[1e-7, 1e-7, 1.0, 1e-25]));
    let rule = rule.adjust_lr_fn(pick(rng, &[AdjustLr::Original, AdjustLr::MatchRmsAdamw]));
    rule.weight_decay(weight_decay(rng)).maximize(maximize(rng))
}

/// It also takes the other choice of each setting that a group cannot change.
pub fn with_schedule(rng: &mut Rng) -> Muon {
    let schedule = (0..3).map(|_| pick(rng, &TRIPLES)).collect();
    muon(rng).ns_schedule(schedule).output_axis(OutputAxis::Last).matrix_instructions(false)
}

/// A matrix, as a list of rows.
type Matrix = Vec<Vec<f64>>;

fn transposed(x: &Matrix) -> Matrix {
    (0..x[0].len()).map(|column| x.iter().map(|row| row[column]).collect()).collect()
}

/// `beta * base + alpha * left * right^T`, as `torch.addmm` is but for the transpose.
fn addmm(beta: f64, base: Option<&Matrix>, alpha: f64, left: &Matrix, right: &Matrix) -> Matrix {
    let entry = |i: usize, j: usize| {
        let product: f64 = left[i].iter().zip(&right[j]).map(|(a, b)| a * b).sum();
        base.map_or(0.0, |base| beta * base[i][j]) + alpha * product
    };
    (0..left.len()).map(|i| (0..right.len()).map(|j| entry(i, j)).collect()).collect()
}

/// `x` after a Newton-Schulz step for each of `triples`.
fn iterated(x: Matrix, triples: &[Triple]) -> Matrix {
    if x.len() > x[0].len() {
        return transposed(&iterated(transposed(&x), triples));
    }
    triples.iter().fold(x, |x, &(a, b, c)| {
        let gram = addmm(0.0, None, 1.0, &x, &x);
        let polynomial = addmm(b, Some(&gram), c, &gram, &gram);
        addmm(a, Some(&x), 1.0, &polynomial, &transposed(&x))
    })
}

fn length(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().map(|x| x * x).sum::<f64>().sqrt()
}

impl Formula for Muon {
    fn arrays(&self) -> Arrays {
        &[("momentum_buffer", Moment::First)]
    }

    fn needs(&self) -> Needs {
        Needs::Matrix
    }

    fn step(&self, step: Step, tensor: &mut Operands) {
        let u = tensor.map(|w, g, state| {
            let g = directed(g, self.maximize, 0.0, w);
            state[0] = mean(state[0], self.momentum, g);
            if self.nesterov { mean(state[0], self.momentum, g) } else { state[0] }
        });
        if u.is_empty() || !Number::norm(&u).is_finite() {
            return tensor.weights.fill(Number::ANY);
        }
        let outputs_last = self.output_axis == OutputAxis::Last;
        let outputs = tensor.shape[if outputs_last { tensor.shape.len() - 1 } else { 0 }];
        let inputs = u.len() / outputs;
        let ratio = match self.adjust_lr_fn {
            AdjustLr::Original => (outputs as f64 / inputs as f64).max(1.0).sqrt(),
            _ => 0.2 * (outputs.max(inputs) as f64).sqrt(),
        };
        let triples = match self.ns_schedule.is_empty() {
            true => vec![self.ns_coefficients; self.ns_steps],
            false => self.ns_schedule.clone(),
        };

        let middle = |x: &Number| x.low.midpoint(x.high);
        let divisor = length(u.iter().map(middle)).max(self.eps);
        let rows = u.chunks(if outputs_last { outputs } else { inputs });
        let x = rows.map(|row| row.iter().map(|x| middle(x) / divisor).collect()).collect();
        let result = iterated(x, &triples).concat();

        // An error in the input grows most along a small singular value, which each step multiplies by its `a`.
        let gain: f64 = triples.iter().map(|triple| triple.0).product();
        let doubt = length(u.iter().map(|x| x.high - middle(x))) / divisor;
        let may_be_f16 =
            self.matrix_instructions && outputs.is_multiple_of(8) && inputs.is_multiple_of(8);
        let rounding = ROUNDING[usize::from(may_be_f16)];
        let error = gain * (doubt + rounding) + ROUNDINGS * rounding * length(result.clone());

        let rate = step.lr * Number::near(ratio);
        let direction: Vec<_> = result.into_iter().map(Number::near).collect();
        tensor.descend(step, self.weight_decay, rate, &direction);
        tensor.slack = rate.high * error;
    }

    fn refused(&self) -> Vec<Rule> {
        let same = || self.clone();
        boxed([
            same().momentum(-0.1),
            same().ns_schedule(vec![TRIPLES[0]; 4]),
            same().matrix_instructions(!self.matrix_instructions),
        ])
    }
}
