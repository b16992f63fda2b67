//! The ways to hold less on the device.

use anyhow::Result;
use candle_core::{DType, Device};
use candle_nn::Optimizer as _;
use cubestep_candle::{AdamW, OptimizerConfig, Options, Precision, Rounding};
use cubestep_tests::compare::{close, same_bits};
use cubestep_tests::oracle::widen;
use cubestep_tests::suite::list;

use super::{Case, all_values, gradients, variables};

pub const CASES: &[Case] = list![
    copies_on_the_host_train_as_the_variables_themselves_do,
    a_split_master_on_the_host_resumes_with_the_same_bits,
];

const SHAPES: [(&str, &[usize]); 3] = [("bias", &[7]), ("gain", &[]), ("weight", &[70, 91])];

fn config(precision: Precision) -> OptimizerConfig {
    let options = Options::new().max_grad_norm(1.0).precision(precision);
    OptimizerConfig::new(AdamW::new().lr(0.01)).options(options).average_all(0.5)
}

/// This is the way of candle's Metal device.
fn copies_on_the_host_train_as_the_variables_themselves_do(device: &Device) -> Result<()> {
    let run = |config: OptimizerConfig| -> Result<Vec<f32>> {
        let vars = variables(&SHAPES, DType::F32, device)?;
        let mut optimizer = config.init(&vars)?;
        optimizer.step(&gradients(0, &vars)?)?;
        optimizer.accumulate(&gradients(1, &vars)?)?;
        optimizer.step(&gradients(2, &vars)?)?;
        optimizer.swap_in_average()?;
        let averages = all_values(&vars)?;
        optimizer.swap_out_average()?;
        Ok([averages, all_values(&vars)?].concat())
    };
    let want = run(config(Precision::new()))?;
    close("the weights", &run(config(Precision::new()).step_on_host())?, &widen(&want), 1e-6)
}

fn a_split_master_on_the_host_resumes_with_the_same_bits(device: &Device) -> Result<()> {
    let split = Precision::new().rounding(Rounding::Split);
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("optimizer.safetensors");
    let run = |precision: Precision, resumes: bool| -> Result<Vec<f32>> {
        let vars = variables(&SHAPES, DType::BF16, device)?;
        let mut optimizer = config(precision).init(&vars)?;
        for step in 0..6 {
            if step == 3 && resumes {
                optimizer.save(&path, &Default::default())?;
                optimizer = config(precision).init(&vars)?;
                optimizer.load(&path)?;
            }
            optimizer.step(&gradients(step, &vars)?)?;
        }
        all_values(&vars)
    };
    same_bits("the weights", &run(split.on_host(), true)?, &run(split, false)?)
}
