//! The tests. A case starts ranks, and each of them does a job. A name is the promise that it checks.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use cubestep::Backend;
use cubestep_tests::suite::trial;
use libtest_mimic::Arguments;

use crate::model::refused;
use crate::{Rank, checkpoints, mpirun, steps};

/// What each rank does, with a folder that all of them see.
pub type Job = fn(&Rank, &Path) -> Result<()>;
pub type Case = fn(&Launcher) -> Result<()>;

macro_rules! list {
    ($($item:ident),* $(,)?) => { &[$((stringify!($item), $item)),*] };
}
pub(crate) use list;

pub fn job(name: &str) -> Result<Job> {
    let mut jobs = steps::JOBS.iter().chain(checkpoints::JOBS);
    Ok(jobs.find(|job| job.0 == name).with_context(|| format!("there is no job {name:?}"))?.1)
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

const CASES: &[(&str, Case)] = list![a_world_of_another_size_is_refused];

fn a_world_of_another_size_is_refused(launcher: &Launcher) -> Result<()> {
    refused(launcher.start(1, 2, "carry_on"), "the world's size is 1, not 2")?;
    refused(launcher.start(3, 2, "carry_on"), "the world's size is 3, not 2")?;
    // The job would have saved a checkpoint.
    ensure!(launcher.folder.path().read_dir()?.next().is_none(), "the job ran");
    Ok(())
}

pub fn run(backend: Backend, filter: Option<String>) -> Result<()> {
    let jobs = steps::JOBS.iter().flat_map(|&(name, _)| {
        [1, 2, 3].map(|ranks| {
            (
                format!("{name}::{ranks}"),
                Box::new(move |launcher: &Launcher| launcher.run(ranks, name))
                    as Box<dyn FnOnce(&Launcher) -> Result<()> + Send>,
            )
        })
    });
    let cases = CASES
        .iter()
        .chain(checkpoints::CASES)
        .map(|&(name, case)| (name.into(), Box::new(case) as _));
    let trials = jobs.chain(cases).map(|(name, case)| {
        trial(name, move || case(&Launcher { backend, folder: tempfile::tempdir()? }))
    });
    let arguments = Arguments { test_threads: Some(1), filter, ..Arguments::default() };
    let conclusion = libtest_mimic::run(&arguments, trials.collect());
    ensure!(!conclusion.has_failed() && conclusion.num_passed > 0, "not all tests passed");
    Ok(())
}
