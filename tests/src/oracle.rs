//! The formulas in plain f64. They share no code with the kernels.

use crate::examples::lion::Lion;
use cubestep::packed::Column;
use cubestep::{Adam, AdamW, AdjustLr, Muon, Optimizer, OutputAxis, Sgd};
use ndarray::ArrayView2;

/// `values` in f64.
pub fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

/// The settings of either Adam or AdamW.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The values, whichever rule they are for.
    pub of: AdamW,
    /// Whether the rule is AdamW.
    pub decoupled: bool,
}

impl Settings {
    /// The same values, as Adam's.
    pub fn adam(&self) -> Adam {
        let of = self.of;
        let adam = Adam::new().lr(of.lr).betas(of.betas).eps(of.eps);
        adam.weight_decay(of.weight_decay).amsgrad(of.amsgrad).maximize(of.maximize)
    }

    /// Adds a group with these settings to `optimizer`.
    pub fn add_group(&self, optimizer: &mut Optimizer, name: &str) -> cubestep::Result<()> {
        match self.decoupled {
            true => optimizer.add_group(name, self.of),
            false => optimizer.add_group(name, self.adam()),
        }
    }

    /// The bias corrections of step `step`.
    pub fn corrections(&self, step: u64) -> (f64, f64) {
        let (beta1, beta2) = self.of.betas;
        (1.0 - beta1.powf(step as f64), 1.0 - beta2.powf(step as f64))
    }
}

impl From<AdamW> for Settings {
    fn from(of: AdamW) -> Self {
        Self { of, decoupled: true }
    }
}

/// One tensor under Adam.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the fields have PyTorch's names")]
pub struct Tensor {
    pub weights: Vec<f64>,
    pub exp_avg: Vec<f64>,
    pub exp_avg_sq: Vec<f64>,
    pub max_exp_avg_sq: Vec<f64>,
    pub step: u64,
}

impl Tensor {
    /// A tensor before its first step.
    pub fn new(weights: &[f32]) -> Self {
        let zeros = vec![0.0; weights.len()];
        Self::with_moments(weights, &zeros, &zeros)
    }

    /// A tensor with these moments, whose running maximum is 0.
    pub fn with_moments(weights: &[f32], exp_avg: &[f32], exp_avg_sq: &[f32]) -> Self {
        Self {
            weights: widen(weights),
            exp_avg: widen(exp_avg),
            exp_avg_sq: widen(exp_avg_sq),
            max_exp_avg_sq: vec![0.0; weights.len()],
            step: 0,
        }
    }

    /// The tensor's next step.
    pub fn advance(&mut self, settings: &Settings, grad: &[f32], grad_scale: f64) {
        self.step += 1;
        self.update(settings, settings.corrections(self.step), grad, grad_scale);
    }

    /// A step with these bias corrections.
    pub fn update(&mut self, settings: &Settings, bias: (f64, f64), grad: &[f32], grad_scale: f64) {
        let s = &settings.of;
        for (i, &grad) in grad.iter().enumerate() {
            let w = &mut self.weights[i];
            let m = &mut self.exp_avg[i];
            let v = &mut self.exp_avg_sq[i];
            let mut g = f64::from(grad) * if s.maximize { -grad_scale } else { grad_scale };
            if !settings.decoupled {
                g += s.weight_decay * *w;
            }
            *m = s.betas.0 * *m + (1.0 - s.betas.0) * g;
            if settings.decoupled && !(s.cautious_weight_decay && *m * *w < 0.0) {
                *w *= 1.0 - s.lr * s.weight_decay;
            }
            *v = s.betas.1 * *v + (1.0 - s.betas.1) * g * g;
            let mut divisor = *v;
            if s.amsgrad {
                divisor = divisor.max(self.max_exp_avg_sq[i]);
                self.max_exp_avg_sq[i] = divisor;
            }
            *w -= s.lr / bias.0 * *m / (divisor.sqrt() / bias.1.sqrt() + s.eps);
        }
    }
}

/// The sum of squares.
pub fn sumsq(x: &[f32]) -> f64 {
    x.iter().map(|&x| f64::from(x).powi(2)).sum()
}

/// The sum of squares of each of `blocks` runs of `x`.
pub fn block_sums(x: &[f32], blocks: usize) -> Vec<f64> {
    let mut sums: Vec<_> = x.chunks(x.len().div_ceil(blocks).max(1)).map(sumsq).collect();
    sums.resize(blocks, 0.0);
    sums
}

/// The factor that clips a gradient of this norm.
pub fn clip_factor(norm: f64, max_norm: f64) -> f64 {
    (max_norm / (norm + 1e-6)).min(1.0)
}

/// `a / b`.
pub fn divide(a: &[f32], b: &[f32]) -> Vec<f64> {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) / f64::from(b)).collect()
}

/// `(da, db)`, by the textbook's formula.
pub fn divide_backward(a: &[f32], b: &[f32], dy: &[f32]) -> (Vec<f64>, Vec<f64>) {
    let a = widen(a);
    let b = widen(b);
    let dy = widen(dy);
    (0..a.len()).map(|i| (dy[i] / b[i], -dy[i] * a[i] / (b[i] * b[i]))).unzip()
}

/// The settings of packed Adam that hold for all columns. A limit that is off is infinite.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields have the library's names")]
pub struct Packed {
    pub betas: (f64, f64),
    pub eps: f64,
    pub max_update: f64,
    pub huge: f64,
    pub bias_correction: bool,
}

impl Packed {
    /// The documented defaults.
    pub const DEFAULT: Self =
        Self { betas: (0.9, 0.999), eps: 1e-8, max_update: 0.05, huge: 1e8, bias_correction: true };

    /// One element's `[w, m, v]` after step `step`.
    pub fn update(&self, column: &Column, step: u32, old: [f64; 3], grad: f32) -> [f64; 3] {
        let clean = |x: f64, limit: f64| if x.is_finite() { x.clamp(-limit, limit) } else { 0.0 };
        let correction =
            |beta: f64| if self.bias_correction { 1.0 - beta.powf(step.into()) } else { 1.0 };
        let ([w, m, v], (b1, b2)) = (old.map(|x| clean(x, self.huge)), self.betas);
        let w = if self.huge.is_infinite() { old[0] } else { w };
        let g = clean(grad.into(), column.grad_clip.unwrap_or(f64::INFINITY));
        let (mut m, mut v) = (
            clean(b1 * m + (1.0 - b1) * g, self.huge),
            clean(b2 * v + (1.0 - b2) * g * g, self.huge),
        );
        let most = self.huge.min(f32::MAX.into());
        if v >= most || old[2] > most {
            let [first, second] = [b1, b2].map(|beta| 1.0 - beta.powf(step.into()));
            m = clean(m, first * (most / second).sqrt());
            v = most;
        }
        let u = column.lr * m / correction(b1) / ((v.max(0.0) / correction(b2)).sqrt() + self.eps);
        let min = column.min.unwrap_or(f64::NEG_INFINITY);
        let max = column.max.unwrap_or(f64::INFINITY);
        [(w - clean(u, self.max_update)).clamp(min, max), m, v]
    }
}

/// One step of SGD. `buffer` is `None` before the first.
pub fn sgd(s: &Sgd, weights: &mut [f64], buffer: &mut Option<Vec<f64>>, grad: &[f64]) {
    let sign = if s.maximize { -1.0 } else { 1.0 };
    let g: Vec<_> =
        grad.iter().zip(&*weights).map(|(g, w)| sign * g + s.weight_decay * w).collect();
    let new: Vec<_> = match buffer.take().filter(|_| s.momentum != 0.0) {
        Some(old) => {
            old.iter().zip(&g).map(|(b, g)| s.momentum * b + (1.0 - s.dampening) * g).collect()
        }
        None => g.clone(),
    };
    for ((w, g), b) in weights.iter_mut().zip(&g).zip(&new) {
        *w -= s.lr * if s.nesterov { g + s.momentum * b } else { *b };
    }
    *buffer = Some(new);
}

/// One step of Lion.
pub fn lion(s: &Lion, weights: &mut [f64], exp_avg: &mut [f64], grad: &[f64]) {
    for ((w, m), g) in weights.iter_mut().zip(exp_avg).zip(grad) {
        let blend = s.betas.0 * *m + (1.0 - s.betas.0) * g;
        *w -= s.lr * (if blend == 0.0 { 0.0 } else { blend.signum() } + s.weight_decay * *w);
        *m = s.betas.1 * *m + (1.0 - s.betas.1) * g;
    }
}

/// `a * b^T`, where each row of both has `depth` numbers.
fn times_transposed(a: &[f64], b: &[f64], depth: usize) -> Vec<f64> {
    let [a, b] = [a, b].map(|numbers| {
        ArrayView2::from_shape((numbers.len() / depth, depth), numbers).expect("the rows are whole")
    });
    a.dot(&b.t()).iter().copied().collect()
}

/// The transpose of a matrix with `columns` columns.
pub fn transposed<T: Copy>(x: &[T], columns: usize) -> Vec<T> {
    (0..columns).flat_map(|column| x.iter().skip(column).step_by(columns).copied()).collect()
}

/// Muon's iteration on a matrix with `columns` columns, one step after another.
pub fn orthogonalised(s: &Muon, u: &[f64], columns: usize) -> Vec<f64> {
    let rows = u.len() / columns;
    if rows > columns {
        return transposed(&orthogonalised(s, &transposed(u, columns), rows), rows);
    }
    let norm = u.iter().map(|u| u * u).sum::<f64>().sqrt().max(s.eps);
    let mut x: Vec<_> = u.iter().map(|u| u / norm).collect();
    let repeated = vec![s.ns_coefficients; s.ns_steps];
    for &(a, b, c) in if s.ns_schedule.is_empty() { &repeated } else { &s.ns_schedule } {
        let gram = times_transposed(&x, &x, columns);
        let square = times_transposed(&gram, &gram, rows);
        let terms: Vec<_> =
            gram.iter().zip(square).map(|(gram, square)| b * gram + c * square).collect();
        let product = times_transposed(&terms, &transposed(&x, columns), rows);
        x.iter_mut().zip(product).for_each(|(x, product)| *x = a * *x + product);
    }
    x
}

/// One matrix under Muon.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the fields have the library's names")]
pub struct MuonState {
    pub weights: Vec<f64>,
    pub momentum_buffer: Vec<f64>,
    /// NorMuon's number for each output, from the first step on.
    pub variances: Vec<f64>,
}

impl MuonState {
    /// A matrix before its first step.
    pub fn new(weights: Vec<f64>) -> Self {
        Self { momentum_buffer: vec![0.0; weights.len()], variances: Vec::new(), weights }
    }

    /// NorMuon's form of the update `x`, which has a row for each output.
    fn evened_out(&mut self, s: &Muon, x: &[f64], inputs: usize) -> Vec<f64> {
        let squares = |x: &[f64]| x.iter().map(|x| x * x).sum::<f64>();
        self.variances.resize(x.len() / inputs, 0.0);
        let mut y = Vec::new();
        for (row, v) in x.chunks(inputs).zip(&mut self.variances) {
            *v = s.normuon_beta2 * *v + (1.0 - s.normuon_beta2) * squares(row) / inputs as f64;
            y.extend(row.iter().map(|x| x / (v.sqrt() + 1e-8)));
        }
        let scale = squares(x).sqrt() / squares(&y).sqrt().max(1e-8);
        y.iter().map(|y| scale * y).collect()
    }

    /// One step on a tensor of `shape`, which is one matrix.
    pub fn step(&mut self, s: &Muon, shape: &[usize], grad: &[f64]) {
        let is_last = s.output_axis == OutputAxis::Last;
        let outputs = shape[if is_last { shape.len() - 1 } else { 0 }];
        let Some(inputs) = grad.len().checked_div(outputs).filter(|&inputs| inputs > 0) else {
            return;
        };
        let u = self.momentum_buffer.iter_mut().zip(grad).map(|(buffer, &g)| {
            let g = if s.maximize { -g } else { g };
            *buffer += (1.0 - s.momentum) * (g - *buffer);
            if s.nesterov { g + s.momentum * (*buffer - g) } else { *buffer }
        });
        let mut x =
            orthogonalised(s, &u.collect::<Vec<_>>(), if is_last { outputs } else { inputs });
        if s.normuon && is_last {
            x = transposed(&self.evened_out(s, &transposed(&x, outputs), inputs), inputs);
        } else if s.normuon {
            x = self.evened_out(s, &x, inputs);
        }
        let ratio = muon_ratio(s, outputs, inputs);
        for (w, x) in self.weights.iter_mut().zip(x) {
            let decay = if s.cautious_weight_decay && x * *w < 0.0 { 0.0 } else { s.weight_decay };
            *w = *w * (1.0 - s.lr * decay) - s.lr * ratio * x;
        }
    }
}

/// What a matrix's shape multiplies Muon's rate by.
pub fn muon_ratio(s: &Muon, outputs: usize, inputs: usize) -> f64 {
    let aspect = outputs as f64 / inputs as f64;
    match s.adjust_lr_fn {
        AdjustLr::Original => aspect.max(1.0).sqrt(),
        AdjustLr::SpectralUnclamped => aspect.sqrt(),
        _ => 0.2 * (outputs.max(inputs) as f64).sqrt(),
    }
}

/// One step of Muon, but not of NorMuon, on a tensor of `shape`.
pub fn muon(s: &Muon, shape: &[usize], weights: &mut [f64], buffer: &mut [f64], grad: &[f64]) {
    let mut state =
        MuonState { momentum_buffer: buffer.to_vec(), ..MuonState::new(weights.to_vec()) };
    state.step(s, shape, grad);
    weights.copy_from_slice(&state.weights);
    buffer.copy_from_slice(&state.momentum_buffer);
}
