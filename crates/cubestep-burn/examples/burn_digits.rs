//! Trains a 64-64-10 network on handwritten digits, with Burn.

use anyhow::{Result, ensure};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::DeviceKind;
use burn::tensor::activation::relu;
use clap::{Parser, ValueEnum};
use cubestep_burn::{AdamW, OptimizerConfig, Options, Selector};

/// Each row has 64 pixels from 0 to 16, and then the label.
const DIGITS: &[u8] = include_bytes!("../../cubestep/examples/digits/digits.csv");
const STEPS: u32 = 200;

fn main() -> Result<()> {
    let device = &Args::parse().backend.open();
    let mut model = Network::new(device);
    let mut optim = OptimizerConfig::new(AdamW::new())
        .options(Options::new().max_grad_norm(1.0))
        .no_decay(Selector::RankBelow(2))
        .init(&model)?;

    let (pixels, labels) = digits(|row| row % 5 != 0, device)?;
    let cross_entropy = CrossEntropyLossConfig::new().init(device);
    for step in 1..=STEPS {
        let loss = cross_entropy.forward(model.forward(pixels.clone()), labels.clone());
        let grads = GradientsParams::from_grads(loss.backward(), &model);
        model = optim.step(0.01, model, grads);
        if step == 1 || step % 20 == 0 {
            let loss: f32 = loss.into_scalar();
            let norm = optim.report()?.norm.unwrap_or(f32::NAN);
            println!("step {step:>3}  loss {loss:.4}  gradient norm {norm:.4}");
        }
    }

    let (pixels, labels) = digits(|row| row % 5 == 0, device)?;
    check_accuracy(model.forward(pixels), labels)
}

#[derive(Module, Debug)]
struct Network {
    hidden: Linear,
    output: Linear,
}

impl Network {
    fn new(device: &Device) -> Self {
        device.seed(1);
        Self {
            hidden: LinearConfig::new(64, 64).init(device),
            output: LinearConfig::new(64, 10).init(device),
        }
    }

    fn forward(&self, pixels: Tensor<2>) -> Tensor<2> {
        self.output.forward(relu(self.hidden.forward(pixels)))
    }
}

/// The pixels and the labels of the rows that `takes` chooses.
fn digits(takes: impl Fn(usize) -> bool, device: &Device) -> Result<(Tensor<2>, Tensor<1, Int>)> {
    let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(DIGITS);
    let rows: Vec<Vec<u8>> = reader.deserialize().collect::<Result<_, _>>()?;
    let taken = || (0..rows.len()).filter(|&row| takes(row)).map(|row| &rows[row]);
    let pixels = taken().flat_map(|row| &row[..64]).map(|&pixel| f32::from(pixel) / 16.0);
    let labels: Vec<_> = taken().map(|row| i32::from(row[64])).collect();
    let pixels = TensorData::new(pixels.collect(), [labels.len(), 64]);
    Ok((Tensor::from_data(pixels, device), Tensor::from_data(&labels[..], device)))
}

fn check_accuracy(logits: Tensor<2>, labels: Tensor<1, Int>) -> Result<()> {
    let is_right = logits.argmax(1).squeeze_dim::<1>(1).equal(labels);
    let accuracy: f32 = is_right.float().mean().into_scalar();
    println!("accuracy {accuracy:.4}");
    ensure!(accuracy >= 0.95, "the accuracy on the held-out digits is below 0.95");
    Ok(())
}

/// Train a network on handwritten digits
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "wgpu")]
    backend: Backend,
}

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Wgpu,
    #[cfg(feature = "cuda")]
    Cuda,
}

impl Backend {
    fn open(self) -> Device {
        let device = match self {
            Self::Wgpu => Device::wgpu(DeviceKind::DefaultDevice),
            #[cfg(feature = "cuda")]
            Self::Cuda => Device::cuda(0),
        };
        device.autodiff()
    }
}
