//! candle's AdamW beside ours, on the same variables and gradients.

use std::path::PathBuf;

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};
use clap::{Parser, ValueEnum};
use cubestep_bench::timing::{Row, save};
use cubestep_candle::{OptimizerConfig, Options};

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    Gpt2,
    Lora,
}

/// Time candle's AdamW and ours
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "cpu")]
    backend: Backend,
    /// What to measure; it may be repeated
    #[arg(long, default_values = ["gpt2", "lora"])]
    workload: Vec<Workload>,
    /// Also write the rows to this file, as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// `cargo bench` passes this
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = &match args.backend {
        Backend::Cpu => Device::Cpu,
        Backend::Cuda => Device::new_cuda(0)?,
    };
    let config = OptimizerConfig::from(ParamsAdamW::default());
    let mut rows = Vec::<Row>::new();
    let clock = cubestep_candle::Optimizer::empty(config.clone())?;
    let mut time = |names, bytes, step: &mut dyn FnMut() -> candle_core::Result<()>| {
        let row = Row::time(clock.inner().device(), names, bytes, step, || device.synchronize())?;
        let speed = Row::gigabytes_per_second;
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
    let from = Tensor::ones(1 << 28, DType::F32, device)?;
    let to = Var::ones(1 << 28, DType::F32, device)?;
    time(("flat", "copy"), 8 << 28, &mut || to.set(&from))?;
    drop((from, to));

    for workload in &args.workload {
        let (name, lengths) = match workload {
            Workload::Gpt2 => ("gpt2", cubestep_bench::gpt2()),
            Workload::Lora => ("lora", vec![16 * 4096; 448]),
        };
        let vars = lengths
            .iter()
            .map(|&len| Var::rand(-1f32, 1.0, len, device))
            .collect::<Result<Vec<_>, _>>()?;
        let mut grads = GradStore::default();
        let len = lengths.iter().sum::<usize>();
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
    args.json.map_or(Ok(()), |path| save(&rows, &path))
}
