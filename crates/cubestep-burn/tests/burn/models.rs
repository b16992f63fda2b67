//! The models that the tests train.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{ModuleMapper, Param};
use burn::nn::conv::{Conv1d, Conv1dConfig};
use burn::nn::{
    BatchNorm, BatchNormConfig, Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear,
    LinearConfig,
};
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn::train::{InferenceStep, TrainOutput, TrainStep};

use cubestep_burn::LossScaler;

use super::random;
use crate::in_f32;

/// A way to apply a layer of the type `L`.
type Layer<L> = fn(&L, Tensor<3>) -> Tensor<3>;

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
pub struct Seed(pub u64);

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
        self.loss_with(batch, Conv1d::forward, Linear::forward)
    }

    pub fn loss_in_f32(&self, batch: u64) -> Tensor<1> {
        self.loss_with(batch, in_f32::convolve, |layer, x| {
            in_f32::linear(layer, x.flatten(0, 1)).reshape([4, 4, -1])
        })
    }

    fn loss_with(&self, batch: u64, convolve: Layer<Conv1d>, linear: Layer<Linear>) -> Tensor<1> {
        let device = self.linear.weight.val().device();
        let tokens: Vec<_> =
            (0..24).map(|i| ((i * i + 3 * i * batch + batch) % 11) as i32).collect();
        let x = self.embedding.forward(Tensor::from_data(TensorData::new(tokens, [4, 6]), &device));
        let x = self.norm.forward(convolve(&self.conv, x.swap_dims(1, 2)).swap_dims(1, 2));
        let error = linear(&self.column_major, linear(&self.linear, x).tanh())
            - random(batch, [4, 4, 3], &device);
        (error.clone() * error).mean()
    }

    pub fn grads(&self, batch: u64) -> GradientsParams {
        GradientsParams::from_grads(self.loss_in_f32(batch).backward(), self)
    }
}

/// Makes models with a method `grads` fit for a `Learner`, whose batches are numbers.
macro_rules! learnable {
    ($($model:ident { $($optimize:item)? })*) => {$(
        impl TrainStep for $model {
            type Input = u64;
            type Output = ();

            fn step(&self, batch: u64) -> TrainOutput<()> {
                TrainOutput { grads: self.grads(batch), item: () }
            }

            $($optimize)?
        }

        impl InferenceStep for $model {
            type Input = u64;
            type Output = ();

            fn step(&self, _: u64) {}
        }
    )*};
}

learnable! {
    Normed {}
    Small {
        fn optimize(self, optim: &mut ModuleOptimizer, lr: ModuleLearningRate, grads: GradientsParams) -> Self {
            (self.optimize)(self, optim, lr, grads)
        }
    }
}

/// A convolution, a norm with running statistics, and an embedding that is also the output layer.
#[derive(Module, Debug)]
pub struct Normed {
    embedding: Embedding,
    conv: Conv1d,
    pub norm: BatchNorm,
    output: Param<Tensor<2>>,
}

/// Tokens, and the wanted output for each.
pub type Tokens = (Tensor<2, Int>, Tensor<3>);

impl Normed {
    pub fn new(device: &Device) -> Self {
        let embedding = EmbeddingConfig::new(11, 7).init(device).map(&mut Seed(0));
        Self {
            output: embedding.weight.clone(),
            embedding,
            conv: Conv1dConfig::new(7, 7, 3).with_bias(false).init(device).map(&mut Seed(1)),
            norm: BatchNormConfig::new(7).init(device),
        }
    }

    pub fn batch(number: u64, rows: usize, device: &Device) -> Tokens {
        let tokens: Vec<_> =
            (0..6 * rows as u64).map(|i| ((i * i + 3 * i * number + number) % 11) as i32).collect();
        (
            Tensor::from_data(TensorData::new(tokens, [rows, 6]), device),
            random(number, [rows, 4, 11], device),
        )
    }

    pub fn loss(&self, batch: Tokens) -> Tensor<1> {
        self.loss_with(batch, Conv1d::forward)
    }

    pub fn loss_in_f32(&self, batch: Tokens) -> Tensor<1> {
        self.loss_with(batch, in_f32::convolve)
    }

    fn loss_with(&self, (tokens, wanted): Tokens, convolve: Layer<Conv1d>) -> Tensor<1> {
        let x =
            self.norm.forward(convolve(&self.conv, self.embedding.forward(tokens).swap_dims(1, 2)));
        let y = (x.swap_dims(1, 2).tanh().unsqueeze_dim::<4>(2) * self.output.val().unsqueeze())
            .sum_dim(3);
        (y.squeeze_dim(3) - wanted).square().mean()
    }

    pub fn grads(&self, batch: u64) -> GradientsParams {
        let batch = Self::batch(batch, 4, &self.output.device());
        GradientsParams::from_grads(self.loss_in_f32(batch).backward(), self)
    }
}

pub type Optimize = fn(Small, &mut ModuleOptimizer, ModuleLearningRate, GradientsParams) -> Small;

/// A model whose gradients are element-wise, so that they have the same bits in every process.
#[derive(Module, Debug)]
pub struct Small {
    pub body: Linear,
    pub head: Linear,
    #[module(skip)]
    pub scaler: LossScaler,
    #[module(skip)]
    pub optimize: Optimize,
}

impl Small {
    /// The batch whose gradients are infinite.
    pub const OVERFLOW: u64 = 99;

    pub fn new(device: &Device) -> Self {
        Self {
            body: Self::layer(0, [4, 4], device),
            head: Self::layer(2, [4, 3], device),
            scaler: LossScaler::default(),
            optimize: |model, optim, lr, grads| optim.step(lr, model, grads),
        }
    }

    pub fn layer(seed: u64, [inputs, outputs]: [usize; 2], device: &Device) -> Linear {
        LinearConfig::new(inputs, outputs).init(device).map(&mut Seed(seed))
    }

    pub fn loss(&self, batch: u64) -> Tensor<1> {
        fn distance<const D: usize>(param: &Param<Tensor<D>>, batch: u64) -> Tensor<1> {
            let error = param.val() - random(1000 + batch, param.dims(), &param.device());
            (error.clone() * error).sum()
        }
        let of_layer = |layer: &Linear| {
            layer
                .bias
                .iter()
                .fold(distance(&layer.weight, batch), |sum, bias| sum + distance(bias, batch))
        };
        (of_layer(&self.body) + of_layer(&self.head))
            * if batch == Self::OVERFLOW { 3e38 } else { 1.0 }
    }

    pub fn grads(&self, batch: u64) -> GradientsParams {
        GradientsParams::from_grads(self.scaler.scale(self.loss(batch)).backward(), self)
    }

    /// The model after a `step` on each of `batches`.
    pub fn trained(
        self,
        batches: std::ops::Range<u64>,
        mut step: impl FnMut(Self, GradientsParams) -> Self,
    ) -> Self {
        batches.fold(self, |model, batch| {
            let grads = model.grads(batch);
            step(model, grads)
        })
    }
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
        let y = in_f32::product(
            in_f32::product(self.encode.val(), self.frozen.val()).tanh(),
            self.decode.val().transpose(),
        );
        GradientsParams::from_grads(y.sum().backward(), self)
    }
}
