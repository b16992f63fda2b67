//! Runs the cases and the vectors as tests.

use std::sync::{Arc, LazyLock};

use anyhow::Result;
use cubestep::Device;
use libtest_mimic::{Arguments, Failed, Trial};

use crate::backend::TestBackend;
use crate::{cases, foreign, offline, programs, table, vectors};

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

/// A test that fails with `run`'s error.
pub fn trial(name: String, run: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, || run().map_err(|error| Failed::from(format!("{error:#}"))))
}

/// Runs `work` on a thread of its own, which CubeCL gives a stream of its own.
pub fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join()).expect("the thread does not panic")
}

type Test = Box<dyn FnOnce(&Device) -> Result<()> + Send>;

/// The tests of one backend. If it has no device, each of them fails.
#[cfg_attr(not(target_pointer_width = "64"), expect(unused_variables))]
fn trials(backend: TestBackend, large: bool) -> Vec<Trial> {
    let device =
        Arc::new(LazyLock::new(move || backend.open().map_err(|error| format!("{error:#}"))));
    let on_device = |name: &str, run: Test| {
        let device = device.clone();
        trial(format!("{backend}::{name}"), move || {
            run(&(**device).clone().map_err(anyhow::Error::msg)?)
        })
    };
    let cases = cases::all().chain(programs::CASES).chain(foreign::cases_of(&backend.to_string()));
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

/// Which tests to run.
#[derive(Debug, clap::Args)]
pub struct Selection {
    /// Run the cases and the vectors on this backend
    #[arg(long)]
    backend: Vec<TestBackend>,
    /// Add the cases that need a GPU with 48 GiB
    #[arg(long)]
    large: bool,
    /// Compile the cases' kernels for every kind of GPU, with no device
    #[arg(long, required_unless_present = "backend")]
    compile: bool,
    /// Leave out the tests whose names contain this
    #[arg(long)]
    skip: Vec<String>,
    /// Run only the tests whose names contain one of these
    filter: Vec<String>,
}

/// Runs the tests, and returns whether there were some and all passed.
pub fn run(selection: Selection) -> bool {
    let backends = selection.backend.iter();
    let mut tests: Vec<_> =
        backends.flat_map(|&backend| trials(backend, selection.large)).collect();
    if selection.compile {
        tests.extend(offline::trials());
    }
    let Selection { filter, skip, .. } = selection;
    tests.retain(|test| filter.is_empty() || filter.iter().any(|part| test.name().contains(part)));
    run_trials(tests, None, skip)
}

/// Runs the `tests` whose names contain `filter` and nothing of `skip`, and returns whether there were some and
/// all passed.
pub fn run_trials(tests: Vec<Trial>, filter: Option<String>, skip: Vec<String>) -> bool {
    // The CPU runtime's workers spin, and some cases measure the device's memory.
    let arguments = Arguments { test_threads: Some(1), filter, skip, ..Arguments::default() };
    let conclusion = libtest_mimic::run(&arguments, tests);
    !conclusion.has_failed() && conclusion.num_passed > 0
}
