//! The digits, and a network with one hidden ReLU layer and a cross-entropy loss, on the host.

use anyhow::Result;
use ndarray::{Array2, ArrayView2, Axis, aview1};

const PIXELS: usize = 64;
const HIDDEN: usize = 64;
const CLASSES: usize = 10;

pub const NAMES: [&str; 4] = ["hidden.weight", "hidden.bias", "output.weight", "output.bias"];

/// The tensors of [`NAMES`], or their gradients. A matrix has a row for each output.
pub type Weights = [Vec<f32>; 4];

/// Pictures of 8 by 8 pixels.
pub struct Digits {
    /// A row for each picture, of numbers in [0, 1].
    pixels: Array2<f32>,
    pub labels: Vec<usize>,
}

/// The digits in the rows of the file that `takes` chooses.
pub fn digits(takes: impl Fn(usize) -> bool) -> Result<Digits> {
    // Each row has 64 pixels from 0 to 16, and then the label.
    let file = &include_bytes!("digits.csv")[..];
    let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(file);
    let mut pixels = Vec::new();
    let mut labels = Vec::new();
    for (index, row) in reader.deserialize::<Vec<u8>>().enumerate() {
        let row = row?;
        if takes(index) {
            pixels.extend(row[..PIXELS].iter().map(|&pixel| f32::from(pixel) / 16.0));
            labels.push(row[PIXELS].into());
        }
    }
    Ok(Digits { pixels: Array2::from_shape_vec((labels.len(), PIXELS), pixels)?, labels })
}

/// Uniform within one over the root of the fan-in, which is 64 in both layers.
pub fn initial_weights(seed: u64) -> Weights {
    let mut rng = fastrand::Rng::with_seed(seed);
    [HIDDEN * PIXELS, HIDDEN, CLASSES * HIDDEN, CLASSES]
        .map(|len| (0..len).map(|_| (rng.f32() - 0.5) / 4.0).collect())
}

fn matrix(weights: &[f32], outputs: usize) -> ArrayView2<'_, f32> {
    ArrayView2::from_shape((outputs, weights.len() / outputs), weights).expect("the rows are whole")
}

/// The hidden layer and the logits, with a row for each digit.
fn forward([w1, b1, w2, b2]: &Weights, digits: &Digits) -> (Array2<f32>, Array2<f32>) {
    let hidden = (digits.pixels.dot(&matrix(w1, HIDDEN).t()) + aview1(b1)).mapv(|x| x.max(0.0));
    let logits = hidden.dot(&matrix(w2, CLASSES).t()) + aview1(b2);
    (hidden, logits)
}

/// The mean loss over `digits`, and its gradients.
pub fn backward(weights: &Weights, digits: &Digits) -> (f32, Weights) {
    let (hidden, logits) = forward(weights, digits);
    let share = 1.0 / digits.labels.len() as f32;
    let mut loss = 0.0;
    let mut d_logits = logits;
    for (mut row, &label) in d_logits.rows_mut().into_iter().zip(&digits.labels) {
        let top = row.fold(f32::MIN, |top, &x| top.max(x));
        let log_sum = top + row.fold(0.0, |sum, x| sum + (x - top).exp()).ln();
        loss += share * (log_sum - row[label]);
        row.mapv_inplace(|x| share * (x - log_sum).exp());
        row[label] -= share;
    }
    let mut d_hidden = d_logits.dot(&matrix(&weights[2], CLASSES));
    d_hidden.zip_mut_with(&hidden, |d, &x| *d = if x > 0.0 { *d } else { 0.0 });

    let [d_w1, d_b1] = linear_backward(&digits.pixels, &d_hidden);
    let [d_w2, d_b2] = linear_backward(&hidden, &d_logits);
    (loss, [d_w1, d_b1, d_w2, d_b2])
}

/// The gradients of a layer's matrix and bias, from its input and the gradient of its output.
fn linear_backward(input: &Array2<f32>, d_output: &Array2<f32>) -> [Vec<f32>; 2] {
    [d_output.t().dot(input).iter().copied().collect(), d_output.sum_axis(Axis(0)).to_vec()]
}

/// The share of `digits` whose label has a larger logit than every other class.
pub fn accuracy(weights: &Weights, digits: &Digits) -> f64 {
    let (_, logits) = forward(weights, digits);
    let right = logits.rows().into_iter().zip(&digits.labels).filter(|(row, label)| {
        (0..CLASSES).all(|class| class == **label || row[class] < row[**label])
    });
    right.count() as f64 / digits.labels.len() as f64
}
