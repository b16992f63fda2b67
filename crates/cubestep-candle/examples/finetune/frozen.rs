//! The product with a frozen matrix.
//!
//! candle's `matmul` computes the gradients of both its factors, even of one that is not trained.
//! Under LoRA that would add a half to the arithmetic, and a copy of the model to the memory.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CudaStorage, CustomOp2, Layout, Result, Shape, Tensor, bail};

/// `input.matmul(matrix)`, with no gradient for `matrix`. Both have two axes.
pub fn matmul(input: &Tensor, matrix: &Tensor) -> Result<Tensor> {
    input.apply_op2(matrix, FrozenMatmul)
}

struct FrozenMatmul;

fn product<S: BackendStorage>(
    input: &S,
    input_layout: &Layout,
    matrix: &S,
    matrix_layout: &Layout,
) -> Result<(S, Shape)> {
    let (rows, inputs) = input_layout.shape().dims2()?;
    let (matrix_inputs, outputs) = matrix_layout.shape().dims2()?;
    if inputs != matrix_inputs {
        bail!("a matrix for {matrix_inputs} inputs is given {inputs}");
    }
    let product = input.matmul(matrix, (1, rows, outputs, inputs), input_layout, matrix_layout)?;
    Ok((product, (rows, outputs).into()))
}

impl CustomOp2 for FrozenMatmul {
    fn name(&self) -> &'static str {
        "frozen-matmul"
    }

    fn cpu_fwd(
        &self,
        input: &CpuStorage,
        input_layout: &Layout,
        matrix: &CpuStorage,
        matrix_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        product(input, input_layout, matrix, matrix_layout)
    }

    fn cuda_fwd(
        &self,
        input: &CudaStorage,
        input_layout: &Layout,
        matrix: &CudaStorage,
        matrix_layout: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        product(input, input_layout, matrix, matrix_layout)
    }

    fn bwd(
        &self,
        _input: &Tensor,
        matrix: &Tensor,
        _product: &Tensor,
        product_grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        Ok((Some(product_grad.matmul(&matrix.t()?)?), None))
    }
}
