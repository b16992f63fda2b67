//! A transformer that predicts the next byte of a text.

use burn::module::{ModuleMapper, ModuleVisitor, Param};
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::DType;

#[derive(Clone, Copy)]
pub struct Size {
    pub width: usize,
    pub layers: usize,
    pub context: usize,
    pub batch: usize,
}

#[derive(Module, Debug)]
pub struct Model {
    bytes: Embedding,
    positions: Embedding,
    blocks: TransformerEncoder,
    norm: LayerNorm,
    head: Linear,
    /// Which positions each position cannot see. It is made once, since a graph cannot upload it.
    future: Tensor<3, Bool>,
}

impl Model {
    pub fn new(Size { width, layers, context, batch }: Size, device: &Device) -> Self {
        let blocks = TransformerEncoderConfig::new(width, 4 * width, 4, layers)
            .with_norm_first(true)
            .with_dropout(0.0);
        Self {
            bytes: EmbeddingConfig::new(256, width).init(device),
            positions: EmbeddingConfig::new(context, width).init(device),
            blocks: blocks.init(device),
            norm: LayerNormConfig::new(width).init(device),
            head: LinearConfig::new(width, 256).init(device),
            future: generate_autoregressive_mask(batch, context, device),
        }
    }

    /// The mean loss of each byte of `windows`, given those before it.
    pub fn loss(&self, windows: Tensor<2, Int>) -> Tensor<1> {
        let ([_, length], device) = (windows.dims(), windows.device());
        let inputs = windows.clone().narrow(1, 0, length - 1);
        let targets = windows.narrow(1, 1, length - 1);
        let x = self.bytes.forward(inputs) + self.positions.weight.val().unsqueeze::<3>();
        let x = TransformerEncoderInput::new(x).mask_attn(self.future.clone());
        let logits = self.head.forward(self.norm.forward(self.blocks.forward(x)));
        CrossEntropyLossConfig::new()
            .init(&device)
            .forward(logits.flatten(0, 1), targets.flatten(0, 1))
    }

    /// The model with its parameters in `dtype`.
    pub fn cast(self, dtype: DType) -> Self {
        self.map(&mut Cast(dtype))
    }

    /// The loss on `windows`, and its gradients in the parameters' own type. Both passes compute in f32,
    /// so that runs differ in their optimizer alone.
    pub fn backward(&self, windows: Tensor<2, Int>) -> (Tensor<1>, GradientsParams) {
        let dtype = self.head.weight.val().dtype();
        let widened = (dtype != DType::F32).then(|| self.clone().cast(DType::F32));
        let wide = widened.as_ref().unwrap_or(self);
        let loss = wide.loss(windows);
        let mut grads = CastGradients(GradientsParams::from_grads(loss.backward(), wide), dtype);
        widened.iter().for_each(|wide| wide.visit(&mut grads));
        (loss.inner(), grads.0)
    }
}

struct CastGradients(GradientsParams, DType);

impl ModuleVisitor for CastGradients {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(grad) = self.0.remove::<D>(param.id) {
            self.0.register(param.id, grad.cast(self.1));
        }
    }
}

/// Changes the type of a model's parameters.
struct Cast(DType);

impl ModuleMapper for Cast {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| Tensor::from_inner(tensor.inner().cast(self.0)).require_grad())
    }
}
