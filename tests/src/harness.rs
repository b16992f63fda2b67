//! The command line of a test target whose tests are listed at run time.

use std::process::ExitCode;

use anyhow::Result;
use libtest_mimic::{Arguments, Failed, Trial};

/// The options of Cargo's own harness, with any number of filters.
#[derive(Debug, clap::Args)]
pub struct Harness {
    #[command(flatten)]
    arguments: Arguments,
    /// Also run the tests whose names contain one of these
    #[arg(value_name = "MORE_FILTERS")]
    more_filters: Vec<String>,
    /// Fail if no test runs, or if a filter matches no test
    #[arg(long)]
    require_tests: bool,
}

impl Harness {
    /// The same harness, for which it is a failure if no test matches.
    pub fn requiring_tests(self) -> Self {
        Self { require_tests: true, ..self }
    }

    /// Runs the tests that match, one at a time.
    pub fn run(self, mut tests: Vec<Trial>) -> ExitCode {
        let Self { mut arguments, more_filters, require_tests } = self;
        let filters: Vec<_> = arguments.filter.take().into_iter().chain(more_filters).collect();
        let matches = |name: &str, filter: &str| {
            if arguments.exact { name == filter } else { name.contains(filter) }
        };
        let is_idle = |filter: &&String| !tests.iter().any(|test| matches(test.name(), filter));
        if require_tests && let Some(filter) = filters.iter().find(is_idle) {
            eprintln!("error: no test matches {filter:?}");
            return ExitCode::FAILURE;
        }
        if !filters.is_empty() {
            tests.retain(|test| filters.iter().any(|filter| matches(test.name(), filter)));
        }
        // The CPU backend's workers spin, and some cases measure the device's memory.
        arguments.test_threads = Some(1);
        let conclusion = libtest_mimic::run(&arguments, tests);
        if require_tests && !arguments.list && conclusion.num_passed + conclusion.num_failed == 0 {
            eprintln!("error: no test matches");
            return ExitCode::FAILURE;
        }
        conclusion.exit_code()
    }
}

/// A test that fails with `run`'s error.
pub fn trial(name: String, run: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, || run().map_err(|error| Failed::from(format!("{error:#}"))))
}

/// Prints a program's error, if it has one, with its causes and no backtrace.
pub fn exit_code(outcome: Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
