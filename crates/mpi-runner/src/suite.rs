//! The tests. A case starts ranks, and each of them does a job. A name is the promise that it checks.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use cubestep::Backend;
use cubestep_tests::suite::{self, list, run_trials, trial};

use crate::model::refused;
use crate::{Rank, checkpoints, mpirun, steps};

/// What each rank does, with a folder that all of them see.
pub type Job = suite::Case<fn(&Rank, &Path) -> Result<()>>;
pub type Case = suite::Case<fn(&Launcher) -> Result<()>>;

pub fn job(name: &str) -> Result<fn(&Rank, &Path) -> Result<()>> {
    let mut jobs = steps::JOBS.iter().chain(checkpoints::JOBS);
    Ok(jobs
        .find(|job| job.function() == name)
        .with_context(|| format!("there is no job {name:?}"))?
        .run)
}

pub struct Launcher {
    pub backend: Backend,
    pub folder: tempfile::TempDir,
}

impl Launcher {
    /// Runs `job` on `ranks` ranks. Ranks that hang are ended after five minutes, and that is a failure.
    pub fn run(&self, ranks: u32, job: &str) -> Result<()> {
        self.start(ranks, ranks, job)
    }

    /// The same, with ranks that expect a world of `expected`.
    fn start(&self, ranks: u32, expected: u32, job: &str) -> Result<()> {
        let mut command = mpirun(ranks, expected)?;
        command.env("MPIEXEC_TIMEOUT", "300").args([
            "--backend",
            &self.backend.to_string(),
            "job",
            job,
        ]);
        let output = command.arg(self.folder.path()).output().context("mpirun did not start")?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{ranks} ranks ended with {}: {said}", output.status);
        Ok(())
    }
}

const CASES: &[Case] = list![a_world_of_another_size_is_refused];

fn a_world_of_another_size_is_refused(launcher: &Launcher) -> Result<()> {
    refused(launcher.start(1, 2, "carry_on"), "the world's size is 1, not 2")?;
    refused(launcher.start(3, 2, "carry_on"), "the world's size is 3, not 2")?;
    // The job would have saved a checkpoint.
    ensure!(launcher.folder.path().read_dir()?.next().is_none(), "the job ran");
    Ok(())
}

pub fn run(backend: Backend, filter: Option<String>) -> Result<()> {
    let launcher = move || anyhow::Ok(Launcher { backend, folder: tempfile::tempdir()? });
    let jobs = steps::JOBS.iter().map(Job::function).flat_map(|name| {
        [1, 2, 3]
            .map(|ranks| trial(format!("{name}::{ranks}"), move || launcher()?.run(ranks, name)))
    });
    let cases = CASES.iter().chain(checkpoints::CASES);
    let cases = cases.map(|case| trial(case.function().into(), move || (case.run)(&launcher()?)));
    ensure!(run_trials(jobs.chain(cases).collect(), filter, Vec::new()), "not all tests passed");
    Ok(())
}
