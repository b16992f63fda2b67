//! The demo's network, in candle.

use anyhow::Result;
use candle_core::{D, DType, Device, Module, Tensor};
use candle_nn::loss::cross_entropy;
use candle_nn::{Activation, Optimizer, VarBuilder, VarMap, linear};
use cubestep_candle::{OptimizerConfig, Options};
use cubestep_examples::demo::{self, Digit, Outcome, STEPS};

fn batch(digits: &[Digit], device: &Device) -> Result<(Tensor, Tensor)> {
    let pixels =
        Tensor::from_iter(digits.iter().flat_map(|digit| digit.pixels.iter().copied()), device)?;
    let labels = Tensor::from_iter(digits.iter().map(|digit| digit.label as u32), device)?;
    Ok((pixels.reshape((digits.len(), 64))?, labels))
}

pub fn run(device: &Device) -> Result<()> {
    let vars = VarMap::new();
    let builder = VarBuilder::from_varmap(&vars, DType::F32, device);
    let model = candle_nn::seq()
        .add(linear(64, 64, builder.pp("hidden"))?)
        .add(Activation::Relu)
        .add(linear(64, 10, builder.pp("output"))?);
    crate::suite::seed(&vars, 0.125)?;

    let [rule, for_biases] = demo::adamw();
    let mut optimizer = OptimizerConfig::new(rule)
        .options(Options::new().max_grad_norm(1.0))
        .group("biases", for_biases, |_, tensor| tensor.rank() < 2)
        .init(&vars)?;

    let (train, test) = demo::digits()?;
    let ((pixels, labels), mut last_loss) = (batch(&train, device)?, f32::NAN);
    println!("training on {} digits, on {}", train.len(), optimizer.inner().device());
    for step in 1..=STEPS {
        let loss = cross_entropy(&model.forward(&pixels)?, &labels)?;
        optimizer.set_learning_rate(rule.lr * demo::schedule(step));
        optimizer.backward_step(&loss)?;
        if demo::is_shown(step) {
            last_loss = loss.to_scalar()?;
            println!("{}", demo::status(step, last_loss, &optimizer.report()?));
        }
    }

    let (pixels, labels) = batch(&test, device)?;
    let right = model.forward(&pixels)?.argmax(D::Minus1)?.eq(&labels)?.to_dtype(DType::F64)?;
    Outcome { accuracy: right.mean_all()?.to_scalar()?, loss: last_loss }.conclude()
}
