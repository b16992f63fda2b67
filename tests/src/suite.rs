//! Runs the cases and the vectors as tests.

use std::process::ExitCode;
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use clap::Parser;
use cubestep::Device;
use libtest_mimic::Trial;

use crate::backend::TestBackend;
use crate::harness::{Harness, trial};
use crate::{cases, foreign, offline, programs, rocm_on_cpu, table, vectors};

/// A named function that checks one promise. In this crate it does so on any device.
pub struct Case<Run = fn(&Device) -> Result<()>> {
    /// The path of the function.
    pub path: &'static str,
    /// The function.
    pub run: Run,
}

impl<Run> Case<Run> {
    /// The function's file and name.
    pub(crate) fn name(&self) -> &'static str {
        self.path.trim_start_matches("cubestep_tests::").trim_start_matches("cases::")
    }

    /// The function's name alone.
    pub fn function(&self) -> &'static str {
        self.path.rsplit_once("::").map_or(self.path, |(_, function)| function)
    }
}

/// Lists a file's cases. A case that is left out is reported as dead code.
#[macro_export]
macro_rules! list {
    ($($case:ident),* $(,)?) => {
        &[$($crate::suite::Case {
            path: concat!(module_path!(), "::", stringify!($case)),
            run: $case,
        }),*]
    };
}
pub use list;

/// Runs `work` on a thread of its own, which CubeCL gives a stream of its own.
pub fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join()).expect("the thread does not panic")
}

type Test = Box<dyn FnOnce(&Device) -> Result<()> + Send>;

/// The tests of one backend. If it has no device, each of them fails.
#[cfg_attr(not(target_pointer_width = "64"), expect(unused_variables))]
pub(crate) fn trials(backend: TestBackend, large: bool) -> Vec<Trial> {
    let device =
        Arc::new(LazyLock::new(move || backend.open().map_err(|error| format!("{error:#}"))));
    let on_device = |name: &str, run: Test| {
        let device = device.clone();
        trial(format!("{backend}::{name}"), move || {
            run(&(**device).clone().map_err(anyhow::Error::msg)?)
        })
    };
    let cases = cases::all().chain(programs::CASES).chain(foreign::cases_of(&backend.to_string()));
    let is_emulated_rocm = matches!(backend, TestBackend::RocmOnCpu);
    let cases = cases.chain(rocm_on_cpu::CASES.iter().filter(|_| is_emulated_rocm));
    #[cfg(target_pointer_width = "64")]
    let cases = cases.chain(cases::large::CASES.iter().filter(|_| large));
    let cases = cases.map(|case| on_device(case.name(), Box::new(case.run)));
    let vectors = vectors::built_in().map(|(name, json)| {
        on_device(&format!("vectors::{name}"), Box::new(|device| vectors::run(device, json)))
    });
    let table = table::all().map(|case| {
        on_device(case.name(), Box::new(|device| (case.run)(&table::core::Core::new(device)?)))
    });
    cases.chain(table).chain(vectors).collect()
}

/// The conformance suite
#[derive(Parser)]
struct TargetArgs {
    /// Add the cases that need a GPU with 48 GiB
    #[arg(long)]
    large: bool,
    #[command(flatten)]
    harness: Harness,
}

/// The `main` of the test target of the backend with this name.
pub fn test_backend(name: &str) -> ExitCode {
    let args = TargetArgs::parse();
    let backend = name.parse().expect("each test target names a backend");
    args.harness.run(trials(backend, args.large))
}

/// The `main` of the test target that compiles for every kind of GPU.
pub fn test_compilers() -> ExitCode {
    TargetArgs::parse().harness.run(offline::trials())
}
