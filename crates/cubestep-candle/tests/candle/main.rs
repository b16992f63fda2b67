//! The adapter's tests. A name is the promise that it checks.

mod fine_tuning;
mod fitting;
mod misuse;
mod settings;
mod table;
mod tensors;
mod training;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Shape, Tensor, Var};
use candle_nn::VarMap;
use clap::{Parser, ValueEnum};
use cubestep_tests::compare::refused;
use cubestep_tests::data::uniform;
use cubestep_tests::harness::{Harness, exit_code, trial};
use cubestep_tests::suite;

type Case = suite::Case<fn(&Device) -> Result<()>>;

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Cpu,
    Cuda,
}

/// The candle adapter's tests
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "cpu")]
    backend: Backend,
    /// Be the second half of a test that resumes in a new process
    #[arg(long, hide = true, value_name = "FOLDER")]
    resume: Option<PathBuf>,
    #[command(flatten)]
    harness: Harness,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let device = &match args.backend {
        Backend::Cpu => Device::Cpu,
        Backend::Cuda => Device::new_cuda(0)?,
    };
    if let Some(folder) = &args.resume {
        return Ok(exit_code(fine_tuning::resume(device, folder)));
    }
    let cases = [
        training::CASES,
        tensors::CASES,
        settings::CASES,
        misuse::CASES,
        fine_tuning::CASES,
        fitting::CASES,
    ];
    let cases = cases.into_iter().flatten();
    let trials = cases.map(|case| {
        let device = device.clone();
        trial(case.function().into(), move || (case.run)(&device))
    });
    let table = cubestep_tests::table::all().map(|case| {
        let device = device.clone();
        trial(format!("table::{}", case.function()), move || {
            (case.run)(&table::Candle::new(device)?)
        })
    });
    Ok(args.harness.run(trials.chain(table).collect()))
}

/// Numbers from -1 to 1.
fn random(seed: u64, shape: impl Into<Shape>, device: &Device) -> Result<Tensor> {
    let shape = shape.into();
    Ok(Tensor::from_vec(uniform(seed, shape.elem_count()), shape, device)?)
}

/// The variables, in the order of their names.
fn sorted(vars: &VarMap) -> Result<Vec<(String, Var)>> {
    let mut named: Vec<_> = vars
        .data()
        .lock()
        .map_err(|_| anyhow!("the lock is poisoned"))?
        .clone()
        .into_iter()
        .collect();
    named.sort_by(|(a, _), (b, _)| a.cmp(b));
    Ok(named)
}

/// Gives the variables the same numbers in each run, up to `scale`. candle's CPU device takes no seed.
fn seed(vars: &VarMap, scale: f64) -> Result<()> {
    (0..).zip(sorted(vars)?).try_for_each(|(seed, (_, var))| {
        Ok(var.set(&(random(seed, var.shape(), var.device())? * scale)?.to_dtype(var.dtype())?)?)
    })
}

/// Seeded variables with these names and shapes.
fn variables(shapes: &[(&str, &[usize])], dtype: DType, device: &Device) -> Result<VarMap> {
    let vars = VarMap::new();
    for &(name, shape) in shapes {
        vars.get(shape, name, candle_nn::init::ZERO, dtype, device)?;
    }
    seed(&vars, 1.0).map(|()| vars)
}

/// A gradient for each variable, in the variable's type.
fn gradients(step: u64, vars: &VarMap) -> Result<GradStore> {
    let mut grads = GradStore::default();
    for (seed, (_, var)) in (100 * (step + 1)..).zip(sorted(vars)?) {
        grads.insert(&var, random(seed, var.shape(), var.device())?.to_dtype(var.dtype())?);
    }
    Ok(grads)
}

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.flatten_all()?.to_dtype(DType::F32)?.to_vec1()?)
}

/// The numbers of all variables, one after another.
fn all_values(vars: &VarMap) -> Result<Vec<f32>> {
    Ok(sorted(vars)?.iter().map(|(_, var)| values(var)).collect::<Result<Vec<_>>>()?.concat())
}
