//! Mixed precision: the digits' network in f16, with f32 master weights and a dynamic loss scale.
//!
//! The model is the same in a loop of your own and under a `Learner`.

use anyhow::{Result, ensure};
use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::module::{ModuleMapper, Param};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::DeviceKind;
use burn::tensor::activation::relu;
use burn::train::{InferenceStep, SupervisedTraining, TrainOutput, TrainStep};
use clap::{Parser, ValueEnum};
use cubestep_burn::{
    AdamW, DynamicScale, LossScale, LossScaler, Optimizer, OptimizerConfig, Options,
};

/// Each row has 64 pixels from 0 to 16, and then the label.
const DIGITS: &[u8] = include_bytes!("../../cubestep/examples/digits/digits.csv");
const STEPS: usize = 100;
const LR: f64 = 0.02;

type Batch = (Tensor<2>, Tensor<1, Int>);

#[derive(Module, Debug)]
struct Model {
    network: Network,
    #[module(skip)]
    scaler: LossScaler,
}

impl Model {
    fn with_optimizer(device: &Device) -> Result<(Self, Optimizer)> {
        let mut model = Self {
            network: Network::new(device).map(&mut Cast(DType::F16)),
            scaler: LossScaler::default(),
        };
        // The first scale is too large on purpose, to show steps that are skipped.
        let scale = LossScale::DynamicWith(DynamicScale::new().init_scale(16_777_216.0));
        let optim = OptimizerConfig::new(AdamW::new())
            .options(Options::new().max_grad_norm(1.0).loss_scale(scale))
            .init(&model)?;
        model.scaler = optim.scaler();
        Ok((model, optim))
    }

    /// The layers compute in f16, and all that follows in f32.
    fn logits(&self, pixels: Tensor<2>) -> Tensor<2> {
        self.network.forward(pixels.cast(DType::F16)).cast(DType::F32)
    }
}

impl TrainStep for Model {
    type Input = Batch;
    type Output = ();

    fn step(&self, (pixels, labels): Batch) -> TrainOutput<()> {
        let loss = CrossEntropyLossConfig::new()
            .init(&pixels.device())
            .forward(self.logits(pixels), labels);
        TrainOutput::new(self, self.scaler.scale(loss).backward(), ())
    }
}

impl InferenceStep for Model {
    type Input = Batch;
    type Output = ();

    fn step(&self, _: Batch) {}
}

fn in_a_loop(device: &Device, all: &Batch) -> Result<Model> {
    let (mut model, mut optim) = Model::with_optimizer(device)?;
    let mut late = None;
    for step in 0..STEPS {
        let grads = TrainStep::step(&model, all.clone()).grads;
        model = optim.step(LR, model, grads);
        // The device works on this step while the host reads the last one.
        if let Some(earlier) = late.replace(optim.summary()).filter(|_| step % 20 == 1) {
            let summary = earlier.wait()?;
            let norm = summary.norm.unwrap_or(f32::NAN);
            println!(
                "step {step:>3}  gradient norm {norm:.4}  loss scale {}  skipped {}",
                summary.loss_scale, summary.skipped_steps
            );
        }
    }
    optim.report()?;
    Ok(model)
}

/// Gives every batch all the digits.
struct All(Batch);

impl Batcher<usize, Batch> for All {
    fn batch(&self, _: Vec<usize>, _: &Device) -> Batch {
        self.0.clone()
    }
}

fn under_a_learner(device: &Device, all: &Batch) -> Result<Model> {
    let (model, optim) = Model::with_optimizer(device)?;
    let folder = tempfile::tempdir()?;
    let loader = |batches| {
        DataLoaderBuilder::new(All(all.clone()))
            .batch_size(1)
            .set_device(device.clone())
            .build(InMemDataset::new((0..batches).collect()))
    };
    let result = SupervisedTraining::new(folder.path(), loader(STEPS), loader(0))
        .metric_train_numeric(optim.gradient_norm_metric()?)
        .metric_train_numeric(optim.loss_scale_metric()?)
        .metric_train_numeric(optim.skipped_steps_metric()?)
        .with_application_logger(None)
        .summary()
        .launch(optim.into_learner(model, LR));
    ensure!(result.error.is_none(), "the learner failed: {:?}", result.error);
    Ok(result.model.into_model())
}

fn main() -> Result<()> {
    let device = &Args::parse().backend.open();
    let training = digits(|row| row % 5 != 0, device)?;
    let (pixels, labels) = digits(|row| row % 5 == 0, device)?;
    check_accuracy(in_a_loop(device, &training)?.logits(pixels.clone()), labels.clone())?;
    check_accuracy(under_a_learner(device, &training)?.logits(pixels), labels)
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

/// Changes the type of a model's parameters.
struct Cast(DType);

impl ModuleMapper for Cast {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| Tensor::from_inner(tensor.inner().cast(self.0)).require_grad())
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

/// Train a network in f16 with a dynamic loss scale, in a loop and under a Learner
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
