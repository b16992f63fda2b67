//! The command line.

use std::path::PathBuf;

use anyhow::{Context, Result};
use candle_core::{DType, Device};
use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};
use cubestep_candle::{MomentType, Rounding};
use serde::Serialize;

/// Fine-tune a pretrained language model on a text file
///
/// To resume a run, give the same command again.
#[derive(Parser)]
#[command(name = "finetune")]
pub struct Args {
    /// The text, in UTF-8. Its end is held out
    pub file: PathBuf,
    /// A Llama or Qwen2 model: its name on the Hugging Face hub, or its folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M")]
    pub model: String,
    /// The folder for the checkpoint and the result
    #[arg(long, default_value = "finetuned")]
    pub out: PathBuf,
    /// The device that trains
    #[arg(long, default_value = "cpu")]
    pub backend: Backend,
    /// The length of the run
    #[arg(long, default_value_t = 100, value_parser = at_most(10_000_000))]
    pub steps: usize,
    /// The number of steps between checkpoints
    #[arg(long, default_value_t = 25, value_parser = at_most(10_000_000))]
    pub save_every: usize,
    /// Keep the optimizer's state in the host's memory
    #[arg(long)]
    pub state_on_host: bool,
    /// The text that the samples continue [default: the start of the held-out text]
    #[arg(long)]
    pub prompt: Option<String>,
    #[command(flatten)]
    pub settings: Settings,
}

/// The options that a resumed run must repeat.
#[derive(clap::Args, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Settings {
    /// Train all weights, and not LoRA's adapters
    #[arg(long)]
    pub full: bool,
    /// The rank of LoRA's adapters
    #[arg(long, default_value_t = 16, value_parser = at_most(1024), conflicts_with = "full")]
    pub rank: usize,
    /// Train the hidden matrices with Muon, and not with AdamW
    #[arg(long)]
    pub muon: bool,
    /// The peak of the learning rate [default: 1e-3, or 1e-4 with --full]
    #[arg(long)]
    pub lr: Option<f64>,
    /// The number of tokens that a window predicts
    #[arg(long, default_value_t = 96, value_parser = at_most(8192))]
    pub context: usize,
    /// The number of windows in a micro-batch
    #[arg(long, default_value_t = 2, value_parser = at_most(1024))]
    pub batch: usize,
    /// The number of micro-batches in a step
    #[arg(long, default_value_t = 2, value_parser = at_most(1024))]
    pub accumulate: usize,
    /// The type of the weights
    #[arg(long, default_value = "f32")]
    pub weights: WeightType,
    /// The type of the optimizer's moments
    #[arg(long, default_value = "f32")]
    pub moments: Moments,
    /// How bf16 weights keep small updates
    #[arg(long, default_value = "master")]
    pub rounding: RoundingChoice,
    /// Seeds the adapters, the order of the windows, the rounding and the samples
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
}

impl Settings {
    pub fn peak_lr(&self) -> f64 {
        self.lr.unwrap_or(if self.full { 1e-4 } else { 1e-3 })
    }
}

/// Parses a count from 1 to `limit`.
fn at_most(limit: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=limit)
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Backend {
    Cpu,
    Cuda,
}

impl Backend {
    pub fn open(self) -> Result<Device> {
        match self {
            Self::Cpu => Ok(Device::Cpu),
            Self::Cuda => Device::new_cuda(0).context("cannot open the CUDA device"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum WeightType {
    F32,
    Bf16,
}

impl From<WeightType> for DType {
    fn from(choice: WeightType) -> Self {
        match choice {
            WeightType::F32 => Self::F32,
            WeightType::Bf16 => Self::BF16,
        }
    }
}

#[derive(Clone, Copy, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Moments {
    F32,
    Bf16,
    #[value(name = "8bit")]
    #[serde(rename = "8bit")]
    Block8,
}

impl From<Moments> for MomentType {
    fn from(choice: Moments) -> Self {
        match choice {
            Moments::F32 => Self::F32,
            Moments::Bf16 => Self::Bf16,
            Moments::Block8 => Self::Block8,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum RoundingChoice {
    Master,
    Split,
    Split8,
    Stochastic,
}

impl From<RoundingChoice> for Rounding {
    fn from(choice: RoundingChoice) -> Self {
        match choice {
            RoundingChoice::Master => Self::MasterWeights,
            RoundingChoice::Split => Self::Split,
            RoundingChoice::Split8 => Self::Split8,
            RoundingChoice::Stochastic => Self::Stochastic,
        }
    }
}
