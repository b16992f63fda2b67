//! Muon. Intervals would grow without limit in its iteration, so that runs in plain f64, with a bound on the
//! 2-norm of its error.

use cubestep::{AdjustLr, Muon, OutputAxis};
use fastrand::Rng;

use super::{
    Arrays, Formula, Moment, Needs, Number, Operands, Rule, Step, boxed, directed, lr, maximize,
    mean, pick, weight_decay,
};
use crate::oracle::{self, muon_ratio};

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
    let rule = rule.adjust_lr_fn(pick(
        rng,
        &[AdjustLr::Original, AdjustLr::MatchRmsAdamw, AdjustLr::SpectralUnclamped],
    ));
    rule.weight_decay(weight_decay(rng)).maximize(maximize(rng))
}

/// It also takes the other choice of each setting that a group cannot change.
pub fn with_schedule(rng: &mut Rng) -> Muon {
    let schedule = (0..3).map(|_| pick(rng, &TRIPLES)).collect();
    muon(rng).ns_schedule(schedule).output_axis(OutputAxis::Last).matrix_instructions(false)
}

/// In f32, where the bound on the iteration's error leaves tight intervals for the variances.
pub fn normuon(rng: &mut Rng) -> Muon {
    muon(rng)
        .ns_steps(3)
        .matrix_instructions(false)
        .normuon(true)
        .normuon_beta2(pick(rng, &[0.95, 0.5, 0.0]))
}

fn length(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().map(|x| x * x).sum::<f64>().sqrt()
}

/// The iteration's result on a matrix `u` with `columns` columns, and a bound on the 2-norm of its error.
fn orthogonalised(muon: &Muon, u: &[Number], columns: usize) -> (Vec<f64>, f64) {
    let triples = match muon.ns_schedule.is_empty() {
        true => vec![muon.ns_coefficients; muon.ns_steps],
        false => muon.ns_schedule.clone(),
    };
    let middle = |x: &Number| x.low.midpoint(x.high);
    let divisor = length(u.iter().map(middle)).max(muon.eps);
    let result = oracle::orthogonalised(muon, &u.iter().map(middle).collect::<Vec<_>>(), columns);

    // An error in the input grows most along a small singular value, which each step multiplies by its `a`.
    let gain: f64 = triples.iter().map(|triple| triple.0).product();
    let doubt = length(u.iter().map(|x| x.high - middle(x))) / divisor;
    let rounding = ROUNDING[usize::from(muon.matrix_instructions)];
    let error = gain * (doubt + rounding) + ROUNDINGS * rounding * length(result.clone());
    (result, error)
}

/// Moves NorMuon's `variances` on, and returns what each element of `x` is multiplied by. `x` has a row
/// for each output, and is within `error` of the library's.
fn evened_out(muon: &Muon, x: &[f64], error: f64, variances: &mut [Number]) -> Vec<Number> {
    let inputs = x.len() / variances.len();
    let norm_of = |x: &[f64]| Number::near(length(x.iter().copied())).widened(error).abs();
    let eps = Number::near(1e-8);
    let mut weights = Vec::new();
    let mut new_norms = Vec::new();
    for (row, variance) in x.chunks(inputs).zip(variances) {
        let mean_square = norm_of(row) * norm_of(row) / Number::exactly(inputs as f64);
        *variance = mean(*variance, muon.normuon_beta2, mean_square);
        let weight = Number::ONE / (variance.sqrt() + eps);
        new_norms.push(norm_of(row) * weight);
        weights.push(weight);
    }
    let scale = norm_of(x) / Number::norm(&new_norms).max(eps);
    weights.into_iter().flat_map(|weight| vec![weight * scale; inputs]).collect()
}

impl Formula for Muon {
    fn arrays(&self) -> Arrays {
        const ARRAYS: Arrays =
            &[("momentum_buffer", Moment::First), ("variance_neuron", Moment::OfOutputs)];
        &ARRAYS[..1 + usize::from(self.normuon)]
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
            tensor.summaries.iter_mut().for_each(|variances| variances.fill(Number::ANY));
            return tensor.weights.fill(Number::ANY);
        }
        let shape = &tensor.shape[if tensor.is_stack { tensor.shape.len() - 2 } else { 0 }..];
        let len: usize = shape.iter().product();
        let outputs_last = self.output_axis == OutputAxis::Last;
        let outputs = shape[if outputs_last { shape.len() - 1 } else { 0 }];
        let inputs = len / outputs;
        let rate = step.lr * Number::near(muon_ratio(self, outputs, inputs));

        let mut errors = Vec::new();
        for (matrix, (u, weights)) in u.chunks(len).zip(tensor.weights.chunks_mut(len)).enumerate()
        {
            let (x, mut error) =
                orthogonalised(self, u, if outputs_last { outputs } else { inputs });
            let mut factors = vec![Number::ONE; len];
            if let Some(variances) = tensor.summaries.first_mut() {
                factors =
                    evened_out(self, &x, error, &mut variances[matrix * outputs..][..outputs]);
            }
            if !factors.iter().all(|factor| factor.is_finite()) {
                weights.fill(Number::ANY);
                continue;
            }
            for ((weight, &x), &factor) in weights.iter_mut().zip(&x).zip(&factors) {
                let direction = Number::near(x).widened(error);
                let descent = rate * Number::near(x) * factor;
                *weight = step.descend_along(
                    *weight,
                    self.weight_decay,
                    self.cautious_weight_decay,
                    direction,
                    descent,
                );
            }
            error *= factors.iter().map(|factor| factor.high).fold(0.0, f64::max);
            errors.push(error);
        }
        tensor.slack = rate.high * length(errors);
    }

    fn refused(&self) -> Vec<Rule> {
        let same = || self.clone();
        boxed([
            same().momentum(-0.1),
            same().normuon(!self.normuon),
            same().ns_schedule(vec![TRIPLES[0]; 4]),
            same().matrix_instructions(!self.matrix_instructions),
        ])
    }
}
