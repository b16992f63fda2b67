//! Runs the cases and the vectors as tests.

use std::sync::{Arc, LazyLock};

use anyhow::Result;
use cubestep::{Backend, Device};
use libtest_mimic::{Arguments, Failed, Trial};

use crate::{cases, offline, programs, vectors};

/// One promise, checked on any device.
pub(crate) struct Case {
    /// The path of the function.
    pub path: &'static str,
    pub run: fn(&Device) -> Result<()>,
}

impl Case {
    pub fn name(&self) -> &'static str {
        self.path.trim_start_matches("cubestep_tests::").trim_start_matches("cases::")
    }
}

/// Lists a file's cases. One that is left out is reported as dead code.
macro_rules! list {
    ($($case:ident),* $(,)?) => {
        &[$($crate::suite::Case {
            path: concat!(module_path!(), "::", stringify!($case)),
            run: $case,
        }),*]
    };
}
pub(crate) use list;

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
fn trials(backend: Backend, large: bool) -> Vec<Trial> {
    let device = Arc::new(LazyLock::new(move || Device::open(backend).map_err(Arc::new)));
    let on_device = |name: &str, run: Test| {
        let device = device.clone();
        trial(format!("{backend}::{name}"), move || run(&(**device).clone()?))
    };
    let cases = cases::all().chain(programs::CASES);
    let cases = cases.chain(cases::large::CASES.iter().filter(|_| large));
    let cases = cases.map(|case| on_device(case.name(), Box::new(case.run)));
    let vectors = vectors::built_in().map(|(name, json)| {
        on_device(&format!("vectors::{name}"), Box::new(|device| vectors::run(device, json)))
    });
    cases.chain(vectors).collect()
}

/// Which tests to run.
#[derive(Debug, clap::Args)]
pub struct Selection {
    /// Run the cases and the vectors on this backend
    #[arg(long)]
    backend: Vec<Backend>,
    /// Add the cases that need a GPU with 48 GiB
    #[arg(long)]
    large: bool,
    /// Compile the cases' kernels for every kind of GPU, with no device
    #[arg(long, required_unless_present = "backend")]
    compile: bool,
    /// Leave out the tests whose names contain this
    #[arg(long)]
    skip: Vec<String>,
    /// Run only the tests whose names contain this
    filter: Option<String>,
}

/// Runs the tests, and returns whether there were some and all passed.
pub fn run(selection: Selection) -> bool {
    let backends = selection.backend.iter();
    let mut tests: Vec<_> =
        backends.flat_map(|&backend| trials(backend, selection.large)).collect();
    if selection.compile {
        tests.extend(offline::trials());
    }
    let arguments = Arguments {
        // The CPU runtime's workers spin, and some cases measure the device's memory.
        test_threads: Some(1),
        filter: selection.filter,
        skip: selection.skip,
        ..Arguments::default()
    };
    let conclusion = libtest_mimic::run(&arguments, tests);
    !conclusion.has_failed() && conclusion.num_passed > 0
}
