//! The demo's network, in Burn.

use anyhow::{Result, ensure};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::activation::relu;
use cubestep_burn::{AdamW, OptimizerConfig, Options, Selector};
use cubestep_examples::demo::{Digit, digits};

use crate::in_f32;

const STEPS: u32 = 200;

#[derive(Module, Debug)]
pub struct Network {
    hidden: Linear,
    output: Linear,
}

impl Network {
    pub fn new(device: &Device) -> Self {
        device.seed(1);
        Self {
            hidden: LinearConfig::new(64, 64).init(device),
            output: LinearConfig::new(64, 10).init(device),
        }
    }

    pub fn forward(&self, pixels: Tensor<2>) -> Tensor<2> {
        self.output.forward(relu(self.hidden.forward(pixels)))
    }

    pub fn forward_in_f32(&self, pixels: Tensor<2>) -> Tensor<2> {
        in_f32::linear(&self.output, relu(in_f32::linear(&self.hidden, pixels)))
    }
}

pub fn batch(digits: &[Digit], device: &Device) -> (Tensor<2>, Tensor<1, Int>) {
    let pixels: Vec<_> = digits.iter().flat_map(|digit| digit.pixels.iter().copied()).collect();
    let labels: Vec<_> = digits.iter().map(|digit| digit.label as i32).collect();
    (
        Tensor::from_data(TensorData::new(pixels, [digits.len(), 64]), device),
        Tensor::from_data(&labels[..], device),
    )
}

pub fn run(device: &Device) -> Result<()> {
    let (train, test) = digits()?;
    let (pixels, labels) = batch(&train, device);
    let mut model = Network::new(device);
    let mut optim = OptimizerConfig::new(AdamW::new())
        .options(Options::new().max_grad_norm(1.0))
        .group_by("biases", AdamW::new().weight_decay(0.0), Selector::RankBelow(2))
        .init(&model)?;

    let (cross_entropy, bar) =
        (CrossEntropyLossConfig::new().init(device), cubestep_examples::progress(STEPS)?);
    for step in 1..=STEPS {
        let loss = cross_entropy.forward(model.forward(pixels.clone()), labels.clone());
        let grads = GradientsParams::from_grads(loss.backward(), &model);
        model = optim.step(0.01, model, grads);
        if step == 1 || step % 20 == 0 {
            let (loss, norm) =
                (loss.into_scalar::<f32>(), optim.report()?.norm.unwrap_or(f32::NAN));
            bar.suspend(|| println!("step {step:>3}  loss {loss:.4}  gradient norm {norm:.4}"));
        }
        bar.inc(1);
    }
    bar.finish_and_clear();

    let (pixels, labels) = batch(&test, device);
    check_accuracy(model.forward(pixels), labels)
}

pub fn check_accuracy(logits: Tensor<2>, labels: Tensor<1, Int>) -> Result<()> {
    let accuracy: f32 =
        logits.argmax(1).squeeze_dim::<1>(1).equal(labels).float().mean().into_scalar();
    println!("accuracy {accuracy:.4}");
    ensure!(accuracy >= 0.95, "the accuracy on the held-out digits is below 0.95");
    Ok(())
}
