//! The tests. A case starts ranks, and each of them does a job. A name is the promise that it checks.

use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use cubestep_tests::backend::TestBackend;
use cubestep_tests::compare::refused;
use cubestep_tests::harness::{Harness, trial};
use cubestep_tests::ranks::mpirun;
use cubestep_tests::suite::{self, list};

use crate::{Rank, checkpoints, handing_over, launching, steps, table};

/// What each rank does, with a folder that all of them see.
pub type Job = suite::Case<fn(&Rank, &Path) -> Result<()>>;
pub type Case = suite::Case<fn(&Launcher) -> Result<()>>;

pub fn do_job(name: &str, rank: &Rank, folder: &Path) -> Result<()> {
    if let Some(case) = cubestep_tests::table::all().find(|case| case.function() == name) {
        return (case.run)(&table::Sharded { rank, folder });
    }
    let mut jobs = [
        steps::JOBS,
        table::JOBS,
        checkpoints::JOBS,
        launching::JOBS,
        launching::JOBS_OF_CASES,
        handing_over::JOBS,
        handing_over::NCCL_JOBS,
        handing_over::FOREIGN_JOBS,
    ]
    .into_iter()
    .flatten();
    let job = jobs.find(|job| job.function() == name);
    (job.with_context(|| format!("there is no job {name:?}"))?.run)(rank, folder)
}

pub struct Launcher {
    pub backend: TestBackend,
    nccl: bool,
    pub folder: tempfile::TempDir,
}

impl Launcher {
    /// Runs `job` on `ranks` ranks. Ranks that hang are ended after five minutes, and that is a failure.
    pub fn run(&self, ranks: u32, job: &str) -> Result<()> {
        self.start(ranks, ranks, self.nccl, job)
    }

    /// The same, with ranks that expect a world of `expected`, and with NCCL or without.
    pub fn start(&self, ranks: u32, expected: u32, nccl: bool, job: &str) -> Result<()> {
        Self::finish(ranks, &mut self.command(ranks, expected, nccl, job)?)
    }

    /// [`run`](Self::run), with more variables in the ranks' environment.
    pub fn run_with(&self, ranks: u32, variables: &[(&str, &str)], job: &str) -> Result<()> {
        let mut command = self.command(ranks, ranks, self.nccl, job)?;
        Self::finish(ranks, command.envs(variables.iter().copied()))
    }

    fn command(&self, ranks: u32, expected: u32, nccl: bool, job: &str) -> Result<Command> {
        let mut args = vec![format!("--as-rank={expected}"), format!("--backend={}", self.backend)];
        args.extend(nccl.then(|| "--nccl".into()));
        args.extend([format!("--job={job}"), format!("--folder={}", self.folder.path().display())]);
        mpirun(ranks, &args)
    }

    fn finish(ranks: u32, command: &mut Command) -> Result<()> {
        let output =
            command.env("MPIEXEC_TIMEOUT", "300").output().context("mpirun did not start")?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{ranks} ranks ended with {}: {said}", output.status);
        Ok(())
    }
}

const CASES: &[Case] = list![a_world_of_another_size_is_refused];

fn a_world_of_another_size_is_refused(launcher: &Launcher) -> Result<()> {
    refused(launcher.start(1, 2, false, "carry_on"), "the world's size is 1, not 2")?;
    refused(launcher.start(3, 2, false, "carry_on"), "the world's size is 3, not 2")?;
    // The job would have saved a checkpoint.
    ensure!(launcher.folder.path().read_dir()?.next().is_none(), "the job ran");
    Ok(())
}

pub fn run(backend: TestBackend, nccl: bool, harness: Harness) -> ExitCode {
    let launcher = move || anyhow::Ok(Launcher { backend, nccl, folder: tempfile::tempdir()? });
    let is_foreign = nccl && matches!(backend, TestBackend::ForeignCuda);
    let lists = [
        (steps::JOBS, true),
        (table::JOBS, true),
        (launching::JOBS, true),
        (handing_over::JOBS, true),
        (handing_over::NCCL_JOBS, nccl),
        (handing_over::FOREIGN_JOBS, is_foreign),
    ];
    let jobs = lists
        .into_iter()
        .filter(|list| list.1)
        .flat_map(|list| list.0)
        .map(Job::function)
        .flat_map(|name| {
            [1, 2, 3].map(|ranks| {
                trial(format!("{name}::{ranks}"), move || launcher()?.run(ranks, name))
            })
        });
    let cases = CASES
        .iter()
        .chain(launching::CASES)
        .chain(checkpoints::CASES)
        .chain(checkpoints::NCCL_CASES.iter().filter(|_| nccl));
    let cases = cases.map(|case| trial(case.function().into(), move || (case.run)(&launcher()?)));
    let table = cubestep_tests::table::all().map(|case| {
        trial(format!("table::{}", case.function()), move || launcher()?.run(2, case.function()))
    });
    harness.run(jobs.chain(cases).chain(table).collect())
}
