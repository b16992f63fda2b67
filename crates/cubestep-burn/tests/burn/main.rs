//! The adapter's tests. Each one's name is the promise that it checks.

#[path = "../../examples/burn_transformer/backend.rs"]
mod backend;
mod buffers;
mod experts;
mod failures;
mod fine_tuning;
mod halves;
mod hooks;
mod in_f32;
mod in_place;
mod learner;
mod models;
#[cfg(feature = "mpi")]
mod ranks;
mod records;
mod rules;
mod scaling;
mod settings;
mod splats;
mod state;
mod stored;
mod table;
mod training;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use burn::module::{ModuleVisitor, Param};
use burn::optim::AdamWConfig;
use burn::prelude::*;
use clap::{Parser, ValueEnum};
use cubestep_burn::AdamW;
use cubestep_tests::compare::{close, same_bits};
use cubestep_tests::data::uniform;
use cubestep_tests::harness::{Harness, exit_code, trial};
use cubestep_tests::oracle::widen;
use cubestep_tests::suite::{self, list};

type Case = suite::Case<fn(&Device) -> Result<()>>;

/// The Burn adapter's tests
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "wgpu")]
    backend: backend::Backend,
    /// Be the part of a test that runs in a new process
    #[arg(long, hide = true)]
    resume: Option<Resumed>,
    /// A folder that the part's test can see
    #[arg(long, hide = true, default_value = ".")]
    folder: PathBuf,
    #[command(flatten)]
    harness: Harness,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let device = &args.backend.open();
    if let Some(which) = args.resume {
        return exit_code(resume(device, which, &args.folder));
    }
    let cases = [
        training::CASES,
        settings::CASES,
        rules::CASES,
        experts::CASES,
        state::CASES,
        in_place::CASES,
        learner::CASES,
        hooks::CASES,
        buffers::CASES,
        halves::CASES,
        splats::CASES,
        scaling::CASES,
        failures::CASES,
        records::CASES,
        stored::CASES,
        #[cfg(feature = "mpi")]
        ranks::CASES,
        fine_tuning::CASES,
        table::CASES,
    ];
    let trials = cases.into_iter().flatten().map(|case| {
        let device = device.clone();
        trial(case.function().into(), move || (case.run)(&device))
    });
    let table = cubestep_tests::table::all().map(|case| {
        let device = device.clone();
        trial(format!("table::{}", case.function()), move || (case.run)(&table::Burn::new(device)?))
    });
    args.harness.run(trials.chain(table).collect())
}

/// The parts of tests that run in a new process. Each is given a folder that its test can see.
#[derive(Clone, Copy, ValueEnum)]
enum Resumed {
    Loop,
    Learner,
    IdleParameter,
    #[cfg(feature = "mpi")]
    Ranks,
    FineTuning,
}

fn resume(device: &Device, which: Resumed, folder: &Path) -> Result<()> {
    match which {
        Resumed::Loop => training::resume(device, folder),
        Resumed::Learner => learner::resume(device, folder),
        Resumed::IdleParameter => failures::train_with_an_idle_parameter(device),
        Resumed::FineTuning => fine_tuning::resume(device, folder),
        #[cfg(feature = "mpi")]
        Resumed::Ranks => ranks::run_as_rank(device, folder),
    }
}

fn is_cuda(device: &Device) -> bool {
    format!("{device:?}").contains("Cuda")
}

/// The arguments that make this program run one of the [`Resumed`] parts.
fn resume_arguments(device: &Device, which: &str, folder: &Path) -> Vec<OsString> {
    let backend = if is_cuda(device) { "cuda" } else { "wgpu" };
    let options = ["--backend", backend, "--resume", which, "--folder"];
    options.map(OsString::from).into_iter().chain([folder.into()]).collect()
}

/// Runs `command` to a good end, and returns what it wrote to stderr.
fn stderr_of(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "the new process ended with {}: {stderr}", output.status);
    Ok(stderr.into())
}

/// It returns what the new process wrote to stderr.
fn resume_in_a_new_process(device: &Device, which: &str, folder: &Path) -> Result<String> {
    stderr_of(Command::new(std::env::current_exe()?).args(resume_arguments(device, which, folder)))
}

/// `outcome` is an error whose message contains `reason`.
fn fails<T>(outcome: Result<T, cubestep_burn::Error>, reason: &str) -> Result<()> {
    let message = outcome.err().map(|error| error.to_string());
    ensure!(
        message.as_ref().is_some_and(|message| message.contains(reason)),
        "the error is {message:?}"
    );
    Ok(())
}

fn same_weights(got: &impl Module, want: &impl Module) -> Result<()> {
    same_bits("the weights", &parameters(got).concat(), &parameters(want).concat())
}

fn all_close(got: &impl Module, want: &impl Module, tolerance: f64) -> Result<()> {
    let pairs = parameters(got).into_iter().zip(parameters(want));
    pairs.enumerate().try_for_each(|(index, (got, want))| {
        close(&format!("parameter {index}"), &got, &widen(&want), tolerance)
    })
}

/// Burn keeps its settings in f32, so these are what both optimizers can hold exactly.
const BETAS: (f32, f32) = (0.875, 1.0 - 1.0 / 512.0);

/// The same AdamW, as cubestep and as Burn have it.
fn settings() -> AdamW {
    AdamW::new().betas((BETAS.0.into(), BETAS.1.into())).eps(1e-5).weight_decay(0.125)
}

fn burns_settings() -> AdamWConfig {
    AdamWConfig::new().with_beta_1(BETAS.0).with_beta_2(BETAS.1).with_weight_decay(0.125)
}

/// The elements in logical order, read now: Burn's `to_data` alone reads when it is first looked at.
fn values<const D: usize>(tensor: &Tensor<D>) -> Vec<f32> {
    tensor.to_data().iter().collect()
}

fn random<const D: usize>(seed: u64, shape: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::from_data(TensorData::new(uniform(seed, shape.iter().product()), shape), device)
}

/// The values of each parameter.
fn parameters(model: &impl Module) -> Vec<Vec<f32>> {
    struct Reader(Vec<Vec<f32>>);
    impl ModuleVisitor for Reader {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(values(&param.val()));
        }
    }
    let mut reader = Reader(Vec::new());
    model.visit(&mut reader);
    reader.0
}
