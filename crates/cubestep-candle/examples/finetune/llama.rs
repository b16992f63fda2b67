//! The model, in operations that have a backward pass. candle's fused norm, softmax and rotary
//! embedding have none, and would cut off the gradients of all earlier layers.

use std::collections::HashMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use candle_core::{D, DType, Device, Tensor};
use candle_nn::loss::cross_entropy;
use candle_nn::ops::{rms_norm_slow, softmax};
use candle_nn::rotary_emb::rope_slow;

use crate::args::Settings;
use crate::config::Config;
use crate::source::{CONFIG, Source};
use crate::weights::Weights;

const EMBEDDING: &str = "model.embed_tokens.weight";
const OUTPUT: &str = "lm_head.weight";
const TEMPERATURE: f64 = 0.7;

pub struct Llama {
    pub config: Config,
    pub weights: Weights,
    /// Of the pretrained model's files.
    pub checksum: u32,
    device: Device,
}

/// What attention needs to know of the places of the tokens.
struct Places {
    /// The number of tokens in each sequence.
    len: usize,
    cos: Tensor,
    sin: Tensor,
    /// Added to the scores, it hides each token from those before it.
    mask: Tensor,
}

impl Llama {
    pub fn load(source: &Source, settings: &Settings, device: &Device) -> Result<Self> {
        let config = Config::read(&source.path(CONFIG))?;
        let limit = config.max_context;
        ensure!(settings.context <= limit, "--context is above the model's limit of {limit}");
        let mut checksum = crc32fast::Hasher::new();
        checksum.update(&fs::read(source.path(CONFIG))?);
        let mut pretrained = HashMap::new();
        for file in source.weight_files()? {
            let path = source.path(&file);
            let unreadable = || format!("cannot read {}", path.display());
            let bytes = fs::read(&path).with_context(unreadable)?;
            checksum.update(&bytes);
            let tensors = candle_core::safetensors::load_buffer(&bytes, &Device::Cpu);
            pretrained.extend(tensors.with_context(unreadable)?);
        }
        // Old files hold the rotary embedding's frequencies, and some hold a tied matrix twice.
        pretrained.retain(|name, _| !name.ends_with("inv_freq"));
        if config.is_tied && has_embedding_twice(&pretrained)? {
            pretrained.remove(OUTPUT);
        }

        let weights = Weights::new(pretrained, settings, device)?;
        let model = Self { config, weights, checksum: checksum.finalize(), device: device.clone() };
        let loss = model.detached().mean_loss(&[&[0, 0]], 1);
        let loss = loss.context("the model's first forward pass has failed")?;
        ensure!(loss.is_finite(), "the model's weights give a loss that is not finite");
        Ok(model)
    }

    /// The model for evaluation. It shares this model's memory, and keeps no graph.
    pub fn detached(&self) -> Self {
        Self {
            config: self.config.clone(),
            weights: self.weights.detached(),
            checksum: self.checksum,
            device: self.device.clone(),
        }
    }

    /// The mean loss of predicting each token of each window but the first.
    pub fn loss(&self, windows: &[&[u32]]) -> Result<Tensor> {
        let len = windows[0].len() - 1;
        let inputs: Vec<_> = windows.iter().flat_map(|window| &window[..len]).copied().collect();
        let targets = windows.iter().flat_map(|window| &window[1..]).copied();
        let logits = self.logits(&self.hidden(&inputs, len)?)?;
        Ok(cross_entropy(&logits, &Tensor::from_iter(targets, &self.device)?)?)
    }

    /// [`loss`](Self::loss) as a number, computed for `batch` windows at a time.
    pub fn mean_loss(&self, windows: &[&[u32]], batch: usize) -> Result<f32> {
        let mut sum = 0.0;
        for windows in windows.chunks(batch) {
            sum += self.loss(windows)?.to_scalar::<f32>()? * windows.len() as f32;
        }
        Ok(sum / windows.len() as f32)
    }

    /// `prompt`, and then `count` tokens that are drawn from the model's predictions.
    pub fn sample(&self, prompt: &[u32], count: usize, seed: u64) -> Result<Vec<u32>> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut tokens = prompt.to_vec();
        for _ in 0..count {
            let last = self.hidden(&tokens, tokens.len())?.narrow(0, tokens.len() - 1, 1)?;
            let logits = (self.logits(&last)?.squeeze(0)? / TEMPERATURE)?;
            let mut remaining = rng.f32();
            let chances: Vec<f32> = softmax(&logits, 0)?.to_vec1()?;
            let drawn = chances.iter().position(|chance| {
                remaining -= chance;
                remaining < 0.0
            });
            tokens.push(drawn.unwrap_or(chances.len() - 1) as u32);
        }
        Ok(tokens)
    }

    /// The last layer's row for each of `tokens`, which are sequences of `len`, one after another.
    fn hidden(&self, tokens: &[u32], len: usize) -> Result<Tensor> {
        let tokens = Tensor::new(tokens, &self.device)?;
        let mut hidden = self.weights.get(EMBEDDING)?.index_select(&tokens, 0)?;
        let places = self.places(len)?;
        for index in 0..self.config.layers {
            let layer = format!("model.layers.{index}");
            let normed = self.norm(&format!("{layer}.input_layernorm"), &hidden)?;
            hidden = (hidden + self.attention(&format!("{layer}.self_attn"), &normed, &places)?)?;
            let normed = self.norm(&format!("{layer}.post_attention_layernorm"), &hidden)?;
            hidden = (hidden + self.feed_forward(&format!("{layer}.mlp"), &normed)?)?;
        }
        self.norm("model.norm", &hidden)
    }

    fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let is_tied = self.config.is_tied && !self.weights.has(OUTPUT);
        let layer = if is_tied { "model.embed_tokens" } else { "lm_head" };
        Ok(self.weights.linear(layer, hidden)?.to_dtype(DType::F32)?)
    }

    fn places(&self, len: usize) -> Result<Places> {
        let places = Tensor::arange(0.0, len as f32, &self.device)?.unsqueeze(1)?;
        let angles =
            places.broadcast_mul(&Tensor::new(&*self.config.frequencies, &self.device)?)?;
        // The logarithm of 1 is 0, and that of 0 is minus infinity.
        let mask = Tensor::tril2(len, DType::F32, &self.device)?.log()?;
        Ok(Places { len, cos: angles.cos()?, sin: angles.sin()?, mask })
    }

    fn norm(&self, layer: &str, input: &Tensor) -> Result<Tensor> {
        let gain = self.weights.get(&format!("{layer}.weight"))?;
        Ok(rms_norm_slow(input, &gain, self.config.norm_eps)?)
    }

    fn attention(&self, layer: &str, input: &Tensor, places: &Places) -> Result<Tensor> {
        let Config { heads, key_heads, head_size, .. } = self.config;
        let Places { len, cos, sin, mask } = places;
        let sequences = input.dim(0)? / len;
        let project = |name: &str, heads: usize| -> Result<Tensor> {
            let rows = self.weights.linear(&format!("{layer}.{name}"), input)?;
            Ok(rows.reshape((sequences, *len, heads, head_size))?.transpose(1, 2)?.contiguous()?)
        };
        // Some models have scores so large that bf16 would lose the differences between them.
        let queries = rope_slow(&project("q_proj", heads)?.to_dtype(DType::F32)?, cos, sin)?;
        let keys = rope_slow(&project("k_proj", key_heads)?.to_dtype(DType::F32)?, cos, sin)?;
        let values = project("v_proj", key_heads)?;

        // The heads that share their keys and values form one matrix, so neither is repeated.
        let grouped = |columns: usize| (sequences, key_heads, (), columns);
        let queries = (queries.reshape(grouped(head_size))? / (head_size as f64).sqrt())?;
        let scores = queries.matmul(&keys.t()?)?.reshape(((), *len, *len))?;
        let shares = softmax(&scores.broadcast_add(mask)?, D::Minus1)?;
        let mixed = shares.to_dtype(values.dtype())?.reshape(grouped(*len))?.matmul(&values)?;
        let mixed = mixed.reshape((sequences, heads, *len, head_size))?.transpose(1, 2)?;
        self.weights.linear(&format!("{layer}.o_proj"), &mixed.reshape(((), heads * head_size))?)
    }

    fn feed_forward(&self, layer: &str, input: &Tensor) -> Result<Tensor> {
        let gate = self.weights.linear(&format!("{layer}.gate_proj"), input)?;
        // In bf16, candle's gradient of `silu` cancels to nothing for large inputs.
        let gate = gate.to_dtype(DType::F32)?.silu()?.to_dtype(gate.dtype())?;
        let wide = self.weights.linear(&format!("{layer}.up_proj"), input)?;
        self.weights.linear(&format!("{layer}.down_proj"), &(gate * wide)?)
    }
}

fn has_embedding_twice(tensors: &HashMap<String, Tensor>) -> Result<bool> {
    let (Some(embedding), Some(output)) = (tensors.get(EMBEDDING), tensors.get(OUTPUT)) else {
        return Ok(false);
    };
    Ok(embedding.eq(output)?.min_all()?.to_scalar::<u8>()? == 1)
}
