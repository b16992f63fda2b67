//! The models that the tests train.

use burn::module::{ModuleMapper, Param};
use burn::nn::conv::{Conv1d, Conv1dConfig};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::train::{InferenceStep, TrainOutput, TrainStep};

use super::random;

/// A layer of each kind, in sizes whose rows CUDA pads.
#[derive(Module, Debug)]
pub struct Mixed {
    embedding: Embedding,
    conv: Conv1d,
    norm: LayerNorm,
    pub linear: Linear,
    column_major: Linear,
}

/// Gives every parameter values that depend only on its place, so that another process gets the same.
struct Seed(u64);

impl ModuleMapper for Seed {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.0 += 1;
        param.map(|tensor| {
            (random(self.0, tensor.dims(), &tensor.device()) * 0.5).detach().require_grad()
        })
    }
}

impl Mixed {
    pub fn new(device: &Device) -> Self {
        let mut model = Self {
            embedding: EmbeddingConfig::new(11, 7).init(device),
            conv: Conv1dConfig::new(7, 13, 3).init(device),
            norm: LayerNormConfig::new(13).init(device),
            linear: LinearConfig::new(13, 5).init(device),
            column_major: LinearConfig::new(5, 3).init(device),
        }
        .map(&mut Seed(0));
        // As `LinearLayout::Col` keeps its weights.
        model.column_major.weight = model
            .column_major
            .weight
            .map(|_| random(99, [3, 5], device).transpose().detach().require_grad());
        model
    }

    pub fn loss(&self, batch: u64) -> Tensor<1> {
        let device = self.linear.weight.val().device();
        let tokens: Vec<_> =
            (0..24).map(|i| ((i * i + 3 * i * batch + batch) % 11) as i32).collect();
        let x = self.embedding.forward(Tensor::from_data(TensorData::new(tokens, [4, 6]), &device));
        let x = self.norm.forward(self.conv.forward(x.swap_dims(1, 2)).swap_dims(1, 2));
        let error = self.column_major.forward(self.linear.forward(x).tanh())
            - random(batch, [4, 4, 3], &device);
        (error.clone() * error).mean()
    }

    pub fn grads(&self, batch: u64) -> GradientsParams {
        GradientsParams::from_grads(self.loss(batch).backward(), self)
    }
}

impl TrainStep for Mixed {
    type Input = u64;
    type Output = ();

    fn step(&self, batch: u64) -> TrainOutput<()> {
        TrainOutput::new(self, self.loss(batch).backward(), ())
    }
}

impl InferenceStep for Mixed {
    type Input = u64;
    type Output = ();

    fn step(&self, _: u64) {}
}

/// One matrix that is used twice, one that is frozen, and one that is never used.
#[derive(Module, Debug)]
pub struct Tied {
    pub encode: Param<Tensor<2>>,
    pub decode: Param<Tensor<2>>,
    pub frozen: Param<Tensor<2>>,
    pub unused: Param<Tensor<1>>,
}

impl Tied {
    pub fn new(device: &Device) -> Self {
        let encode = Param::from_tensor(random(1, [5, 33], device));
        let frozen = Param::from_tensor(random(2, [33, 33], device)).set_require_grad(false);
        Self {
            decode: encode.clone(),
            encode,
            frozen,
            unused: Param::from_tensor(random(3, [4], device)),
        }
    }

    pub fn grads(&self) -> GradientsParams {
        // Not `matmul`, whose kernels take a software GPU minutes to compile at these sizes.
        let product = |a: Tensor<2>, b: Tensor<2>| {
            (a.unsqueeze_dim::<3>(2) * b.unsqueeze()).sum_dim(1).squeeze_dim::<2>(1)
        };
        let y = product(
            product(self.encode.val(), self.frozen.val()).tanh(),
            self.decode.val().transpose(),
        );
        GradientsParams::from_grads(y.sum().backward(), self)
    }
}
