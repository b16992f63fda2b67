//! Layers made of element-wise products and sums, for tests that compare two runs.
//!
//! On CUDA, Burn chooses between f32 and TF32 for each matrix product and convolution by timing them. So two passes
//! through Burn's own layers can differ by a thousandth, even in one process.

use burn::nn::Linear;
use burn::nn::conv::Conv1d;
use burn::prelude::*;

pub fn product(a: Tensor<2>, b: Tensor<2>) -> Tensor<2> {
    (a.unsqueeze_dim::<3>(2) * b.unsqueeze()).sum_dim(1).squeeze_dim(1)
}

pub fn linear(layer: &Linear, x: Tensor<2>) -> Tensor<2> {
    let sums = product(x, layer.weight.val());
    layer.bias.iter().fold(sums, |sums, bias| sums + bias.val().unsqueeze())
}

/// For a layer with no padding, stride, dilation or groups.
pub fn convolve(layer: &Conv1d, x: Tensor<3>) -> Tensor<3> {
    let ([outputs, inputs, width], [rows, _, len]) = (layer.weight.dims(), x.dims());
    let windows: Vec<_> =
        (0..=len - width).map(|first| x.clone().narrow(2, first, width)).collect();
    let shape = [rows, outputs, windows.len()];
    let products = Tensor::stack::<4>(windows, 1).unsqueeze_dim::<5>(1)
        * layer.weight.val().reshape([1, outputs, 1, inputs, width]);
    let sums = products.sum_dim(4).sum_dim(3).reshape(shape);
    layer.bias.iter().fold(sums, |sums, bias| sums + bias.val().reshape([1, outputs, 1]))
}
