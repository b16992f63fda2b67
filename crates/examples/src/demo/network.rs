//! A network with one hidden ReLU layer and a cross-entropy loss, on the host.

const PIXELS: usize = 64;
const HIDDEN: usize = 64;
const CLASSES: usize = 10;

/// The tensors.
pub const NAMES: [&str; 4] = ["hidden.weight", "hidden.bias", "output.weight", "output.bias"];

/// The tensors of [`NAMES`]. A matrix has a row for each output.
pub type Weights = [Vec<f32>; 4];

/// A picture of 8 by 8 pixels.
pub struct Digit {
    /// Each in [0, 1].
    pub pixels: Vec<f32>,
    /// From 0 to 9.
    pub label: usize,
}

impl Digit {
    /// From 64 pixels in 0..=16 and the label.
    pub(super) fn new(row: &[u8]) -> Self {
        Self {
            pixels: row[..PIXELS].iter().map(|&pixel| f32::from(pixel) / 16.0).collect(),
            label: row[PIXELS].into(),
        }
    }
}

/// Uniform within one over the root of the fan-in, which is 64 in both layers.
pub fn initial_weights(seed: u64) -> Weights {
    let mut rng = fastrand::Rng::with_seed(seed);
    [HIDDEN * PIXELS, HIDDEN, CLASSES * HIDDEN, CLASSES]
        .map(|len| (0..len).map(|_| (rng.f32() - 0.5) / 4.0).collect())
}

fn linear(matrix: &[f32], bias: &[f32], x: &[f32]) -> Vec<f32> {
    let dot = |row: &[f32]| row.iter().zip(x).map(|(w, x)| w * x).sum::<f32>();
    matrix.chunks(x.len()).zip(bias).map(|(row, bias)| dot(row) + bias).collect()
}

/// Adds a linear layer's gradients, given its input `x` and the gradient `dy` of its output.
fn linear_backward(d_matrix: &mut [f32], d_bias: &mut [f32], x: &[f32], dy: &[f32]) {
    for ((row, d_bias), dy) in d_matrix.chunks_mut(x.len()).zip(d_bias).zip(dy) {
        row.iter_mut().zip(x).for_each(|(d, x)| *d += dy * x);
        *d_bias += dy;
    }
}

/// The hidden layer and the logits.
fn forward([w1, b1, w2, b2]: &Weights, digit: &Digit) -> (Vec<f32>, Vec<f32>) {
    let hidden: Vec<_> = linear(w1, b1, &digit.pixels).iter().map(|x| x.max(0.0)).collect();
    let logits = linear(w2, b2, &hidden);
    (hidden, logits)
}

/// The mean loss over `digits`, and its gradients.
pub fn backward(weights: &Weights, digits: &[Digit]) -> (f32, Weights) {
    let [mut d_w1, mut d_b1, mut d_w2, mut d_b2] =
        weights.each_ref().map(|tensor| vec![0.0; tensor.len()]);
    let (share, mut loss) = (1.0 / digits.len() as f32, 0.0);
    for digit in digits {
        let (hidden, logits) = forward(weights, digit);
        let top = logits.iter().copied().fold(f32::MIN, f32::max);
        let log_sum = top + logits.iter().map(|x| (x - top).exp()).sum::<f32>().ln();
        loss += share * (log_sum - logits[digit.label]);

        let mut d_logits: Vec<_> = logits.iter().map(|x| share * (x - log_sum).exp()).collect();
        d_logits[digit.label] -= share;
        let through = |unit: usize| {
            weights[2].chunks(HIDDEN).zip(&d_logits).map(|(row, d)| row[unit] * d).sum()
        };
        let d_hidden: Vec<_> =
            (0..HIDDEN).map(|unit| if hidden[unit] > 0.0 { through(unit) } else { 0.0 }).collect();
        linear_backward(&mut d_w2, &mut d_b2, &hidden, &d_logits);
        linear_backward(&mut d_w1, &mut d_b1, &digit.pixels, &d_hidden);
    }
    (loss, [d_w1, d_b1, d_w2, d_b2])
}

/// The share of `digits` whose label has a larger logit than every other class.
pub fn accuracy(weights: &Weights, digits: &[Digit]) -> f64 {
    let is_right = |digit: &&Digit| {
        let (_, logits) = forward(weights, digit);
        (0..CLASSES).all(|class| class == digit.label || logits[class] < logits[digit.label])
    };
    digits.iter().filter(is_right).count() as f64 / digits.len() as f64
}
