//! Mixed precision: the digits' network in f16, with f32 master weights and a dynamic loss scale.
//!
//! The model is the same in a loop of your own and under a `Learner`.

use anyhow::{Result, ensure};
use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burn::train::{InferenceStep, SupervisedTraining, TrainOutput, TrainStep};
use cubestep_burn::{
    AdamW, DynamicScale, LossScale, LossScaler, Optimizer, OptimizerConfig, Options,
};
use cubestep_examples::demo::{Digit, digits};

use crate::cast::Cast;
use crate::digits::{Network, batch, check_accuracy};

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

fn in_a_loop(device: &Device, train: &[Digit]) -> Result<Model> {
    let ((mut model, mut optim), all, mut late) =
        (Model::with_optimizer(device)?, batch(train, device), None);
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
struct All(Vec<Digit>);

impl Batcher<usize, Batch> for All {
    fn batch(&self, _: Vec<usize>, device: &Device) -> Batch {
        batch(&self.0, device)
    }
}

fn under_a_learner(device: &Device, train: Vec<Digit>) -> Result<Model> {
    let ((model, optim), folder) = (Model::with_optimizer(device)?, tempfile::tempdir()?);
    let loader = |digits, batches| {
        DataLoaderBuilder::new(All(digits))
            .batch_size(1)
            .set_device(device.clone())
            .build(InMemDataset::new((0..batches).collect()))
    };
    let result =
        SupervisedTraining::new(folder.path(), loader(train, STEPS), loader(Vec::new(), 0))
            .metric_train_numeric(optim.gradient_norm_metric()?)
            .metric_train_numeric(optim.loss_scale_metric()?)
            .metric_train_numeric(optim.skipped_steps_metric()?)
            .with_application_logger(None)
            .summary()
            .launch(optim.into_learner(model, LR));
    ensure!(result.error.is_none(), "the learner failed: {:?}", result.error);
    Ok(result.model.into_model())
}

pub fn run(device: &Device) -> Result<()> {
    let (train, test) = digits()?;
    let check = |model: Model| {
        let (pixels, labels) = batch(&test, device);
        check_accuracy(model.logits(pixels), labels)
    };
    check(in_a_loop(device, &train)?)?;
    check(under_a_learner(device, train)?)
}
