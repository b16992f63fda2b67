//! Trains a 64-64-10 network on handwritten digits, with candle.

use anyhow::{Result, ensure};
use candle_core::{D, DType, Device, Module, Tensor};
use candle_nn::loss::cross_entropy;
use candle_nn::{Activation, Optimizer, VarBuilder, VarMap, linear};
use clap::{Parser, ValueEnum};
use cubestep_candle::{AdamW, OptimizerConfig, Options, Schedule, Selector};

/// Each row has 64 pixels from 0 to 16, and then the label.
const DIGITS: &[u8] = include_bytes!("../../cubestep/examples/digits/digits.csv");
const STEPS: usize = 200;

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Cpu,
    Cuda,
}

/// Train a network on handwritten digits
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "cpu")]
    backend: Backend,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = &match args.backend {
        Backend::Cpu => Device::Cpu,
        Backend::Cuda => Device::new_cuda(0)?,
    };
    let vars = VarMap::new();
    let builder = VarBuilder::from_varmap(&vars, DType::F32, device);
    let model = candle_nn::seq()
        .add(linear(64, 64, builder.pp("hidden"))?)
        .add(Activation::Relu)
        .add(linear(64, 10, builder.pp("output"))?);
    seed_weights(&vars)?;

    let mut optimizer = OptimizerConfig::new(AdamW::new())
        .options(Options::new().max_grad_norm(1.0))
        .no_decay(Selector::RankBelow(2))
        .init(&vars)?;
    let schedule = Schedule::cosine(0.02, 20, STEPS)?;

    let (pixels, labels) = digits(|row| row % 5 != 0, device)?;
    println!("training on {} digits, on {}", labels.elem_count(), optimizer.inner().device());
    for step in 1..=STEPS {
        let loss = cross_entropy(&model.forward(&pixels)?, &labels)?;
        optimizer.set_learning_rate(schedule.lr(step));
        optimizer.backward_step(&loss)?;
        if step == 1 || step % 20 == 0 {
            let loss: f32 = loss.to_scalar()?;
            let norm = optimizer.report()?.norm.unwrap_or(f32::NAN);
            println!("step {step:>3}  loss {loss:.4}  gradient norm {norm:.4}");
        }
    }

    let (pixels, labels) = digits(|row| row % 5 == 0, device)?;
    let is_right = model.forward(&pixels)?.argmax(D::Minus1)?.eq(&labels)?;
    let accuracy: f64 = is_right.to_dtype(DType::F64)?.mean_all()?.to_scalar()?;
    println!("accuracy {accuracy:.4}");
    ensure!(accuracy >= 0.95, "the accuracy on the held-out digits is below 0.95");
    Ok(())
}

/// The pixels and the labels of the rows that `takes` chooses.
fn digits(takes: fn(usize) -> bool, device: &Device) -> Result<(Tensor, Tensor)> {
    let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(DIGITS);
    let rows: Vec<Vec<u8>> = reader.deserialize().collect::<Result<_, _>>()?;
    let taken = || (0..rows.len()).filter(|&row| takes(row)).map(|row| &rows[row]);
    let pixels = taken().flat_map(|row| &row[..64]).map(|&pixel| f32::from(pixel) / 16.0);
    let labels = taken().map(|row| u32::from(row[64]));
    Ok((Tensor::from_iter(pixels, device)?.reshape(((), 64))?, Tensor::from_iter(labels, device)?))
}

/// Gives the weights the same small numbers in each run. candle's CPU device takes no seed.
fn seed_weights(vars: &VarMap) -> Result<()> {
    for var in vars.all_vars() {
        let mut rng = fastrand::Rng::with_seed(var.elem_count() as u64);
        let values = (0..var.elem_count()).map(|_| (rng.f32() - 0.5) / 4.0);
        var.set(&Tensor::from_iter(values, var.device())?.reshape(var.shape())?)?;
    }
    Ok(())
}
