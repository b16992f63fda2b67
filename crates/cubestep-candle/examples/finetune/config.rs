//! A model's `config.json`, as versions 4 and 5 of `transformers` write it.

use std::f64::consts::TAU;
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::source::read_json;

#[derive(Clone)]
pub struct Config {
    pub vocab_size: usize,
    /// The longest sequence that the model was made for.
    pub max_context: usize,
    pub layers: usize,
    pub heads: usize,
    /// The number of heads of the keys and the values. Each serves a group of the queries' heads.
    pub key_heads: usize,
    pub head_size: usize,
    pub norm_eps: f32,
    /// Whether the embedding is the output layer too.
    pub is_tied: bool,
    /// For each pair of a head's numbers, the angle by which the pair turns from token to token.
    pub frequencies: Vec<f32>,
}

#[derive(Deserialize)]
struct Stored {
    vocab_size: usize,
    max_position_embeddings: Option<usize>,
    hidden_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: NonZeroUsize,
    num_key_value_heads: Option<NonZeroUsize>,
    head_dim: Option<usize>,
    hidden_act: Option<String>,
    rms_norm_eps: Option<f32>,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(default)]
    use_sliding_window: bool,
    quantization_config: Option<Value>,
    rope_theta: Option<f64>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
}

/// The settings of the rotary position embedding.
#[derive(Default, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_rope_type: Option<String>,
    rope_theta: Option<f64>,
    #[serde(flatten)]
    stretch: Option<Stretch>,
}

/// How Llama 3 slows its slow turns further, for contexts that are longer than its first.
#[derive(Deserialize)]
struct Stretch {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: f64,
}

impl Stretch {
    fn apply(&self, frequency: f64) -> f64 {
        let turns = self.original_max_position_embeddings * frequency / TAU;
        let range = self.high_freq_factor - self.low_freq_factor;
        let kept = ((turns - self.low_freq_factor) / range).clamp(0.0, 1.0);
        frequency * (kept + (1.0 - kept) / self.factor)
    }
}

const MAX_HEAD_SIZE: usize = 4096;

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(read_json(path)?).with_context(|| format!("cannot use {}", path.display()))
    }

    fn parse(json: Value) -> Result<Self> {
        let kind = &json["model_type"];
        ensure!(
            kind == "llama" || kind == "qwen2",
            "the model's type is {kind}, and this example trains only \"llama\" and \"qwen2\""
        );
        let stored: Stored = serde_json::from_value(json)?;
        let activation = stored.hidden_act.as_deref().unwrap_or("silu");
        ensure!(activation == "silu", "this example lacks the activation {activation:?}");
        ensure!(!stored.use_sliding_window, "this example lacks attention in a sliding window");
        ensure!(stored.quantization_config.is_none(), "this example trains no quantised model");

        let heads = stored.num_attention_heads.get();
        let key_heads = stored.num_key_value_heads.map_or(heads, NonZeroUsize::get);
        let head_size = stored.head_dim.unwrap_or(stored.hidden_size / heads);
        ensure!(head_size <= MAX_HEAD_SIZE, "a head is larger than the limit of {MAX_HEAD_SIZE}");
        let rope = stored.rope_scaling.or(stored.rope_parameters).unwrap_or_default();
        let theta = rope.rope_theta.or(stored.rope_theta).unwrap_or(10_000.0);
        let stretch = match rope.rope_type.or(rope.older_rope_type).as_deref() {
            None | Some("default") => None,
            Some("llama3") => Some(rope.stretch.context("Llama 3's rope lacks a setting")?),
            Some(other) => bail!("this example lacks the rope type {other:?}"),
        };
        let frequency = |pair: usize| {
            let plain = theta.powf(-2.0 * pair as f64 / head_size as f64);
            stretch.as_ref().map_or(plain, |stretch| stretch.apply(plain)) as f32
        };
        Ok(Self {
            vocab_size: stored.vocab_size,
            max_context: stored.max_position_embeddings.unwrap_or(2048),
            layers: stored.num_hidden_layers,
            heads,
            key_heads,
            head_size,
            norm_eps: stored.rms_norm_eps.unwrap_or(1e-6),
            is_tied: stored.tie_word_embeddings,
            frequencies: (0..head_size / 2).map(frequency).collect(),
        })
    }
}
