//! candle's AdamW beside ours, on the same variables and gradients.

use std::path::Path;

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};
use cubestep_bench::timing::{Row, save};
use cubestep_candle::{OptimizerConfig, Options};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Workload {
    Gpt2,
    Lora,
}

pub fn run(device: &Device, workloads: &[Workload], json: Option<&Path>) -> Result<()> {
    let (config, mut rows) = (OptimizerConfig::from(ParamsAdamW::default()), Vec::<Row>::new());
    let clock = cubestep_candle::Optimizer::empty(config.clone())?;
    let mut time = |names, bytes, step: &mut dyn FnMut() -> candle_core::Result<()>| {
        let row = Row::time(clock.inner().device(), names, bytes, step, || device.synchronize())?;
        let speed = |row: &Row| row.bytes as f64 / row.micros / 1e3;
        let share = 100.0 * speed(&row) / speed(rows.first().unwrap_or(&row));
        println!(
            "{:<6} {:<14} {:>11.1} µs {:>9.1} GB/s {share:>6.1}%",
            row.workload,
            row.op,
            row.micros,
            speed(&row)
        );
        rows.push(row);
        anyhow::Ok(())
    };
    let (from, to) =
        (Tensor::ones(1 << 28, DType::F32, device)?, Var::ones(1 << 28, DType::F32, device)?);
    time(("flat", "copy"), 8 << 28, &mut || to.set(&from))?;
    drop((from, to));

    for workload in workloads {
        let (name, lengths) = match workload {
            Workload::Gpt2 => ("gpt2", cubestep_bench::gpt2()),
            Workload::Lora => ("lora", vec![16 * 4096; 448]),
        };
        let vars = lengths
            .iter()
            .map(|&len| Var::rand(-1f32, 1.0, len, device))
            .collect::<Result<Vec<_>, _>>()?;
        let (mut grads, len) = (GradStore::default(), lengths.iter().sum::<usize>());
        for var in &vars {
            grads.insert(var, var.rand_like(-1.0, 1.0)?);
        }
        for (op, options, bytes) in
            [("step", Options::new(), 28), ("clipped_step", Options::new().max_grad_norm(1.0), 32)]
        {
            let mut ours =
                cubestep_candle::Optimizer::new(vars.clone(), config.clone().options(options))?;
            time((name, op), bytes * len, &mut || ours.step(&grads))?;
        }
        let mut candles = candle_nn::AdamW::new(vars, ParamsAdamW::default())?;
        time((name, "candles_step"), 28 * len, &mut || candles.step(&grads))?;
    }
    json.map_or(Ok(()), |path| save(&rows, path))
}
