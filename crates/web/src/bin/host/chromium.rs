//! Headless Chromium, on the page that runs the tests.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;
use tiny_http::Response;

use crate::site::{Site, header};

const FLAGS: [&str; 9] = [
    "--headless",
    "--enable-unsafe-webgpu",
    // A software GPU can take long over one kernel.
    "--disable-gpu-watchdog",
    // Or else a few crashes would turn WebGPU off for all later tests.
    "--disable-gpu-process-crash-limit",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

/// The longest that one job may take.
const PATIENCE: Duration = Duration::from_secs(900);

pub struct Chromium {
    site: Site,
    process: Child,
    profile: TempDir,
}

impl Chromium {
    pub fn open(program: &Path, module: &Path) -> Result<Self> {
        let site = Site::open(module, 0)?;
        let profile = tempfile::tempdir()?;
        let mut command = Command::new(program);
        command.args(FLAGS).arg(format!("--user-data-dir={}", profile.path().display()));
        // Chromium does not start as root with its sandbox on.
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::uid(&profile.path().metadata()?) == 0 {
            command.arg("--no-sandbox");
        }
        let log = std::fs::File::create(profile.path().join("log"))?;
        let process =
            command.arg(site.url() + "suite.html").stdout(Stdio::null()).stderr(log).spawn();
        Ok(Self {
            site,
            process: process.with_context(|| format!("{} did not start", program.display()))?,
            profile,
        })
    }

    /// Has the page do `job`, which `crates/web/src/bin/suite.rs` describes, and returns its answer.
    pub fn run(&mut self, job: &str, input: &[u8]) -> Result<String> {
        let start = Instant::now();
        let mut is_sent = false;
        while start.elapsed() < PATIENCE {
            if let Some(status) = self.process.try_wait()? {
                bail!(
                    "Chromium ended with {status}:\n{}",
                    std::fs::read_to_string(self.profile.path().join("log"))?
                );
            }
            let Some(mut request) = self.site.server.recv_timeout(Duration::from_secs(1))? else {
                continue;
            };
            match request.url() {
                "/next" => {
                    ensure!(!std::mem::replace(&mut is_sent, true), "the page gave no answer");
                    request.respond(Response::from_data(input).with_header(header("job", job)))?;
                }
                verdict @ ("/passed" | "/failed") => {
                    let passed = verdict == "/passed";
                    let answer = std::io::read_to_string(request.as_reader())?;
                    request.respond(Response::empty(204))?;
                    ensure!(passed, answer);
                    return Ok(answer);
                }
                _ => self.site.serve(request)?,
            }
        }
        // A late answer would be taken for that of the next job.
        self.process.kill()?;
        bail!("the page gave no answer in {PATIENCE:?}")
    }
}

impl Drop for Chromium {
    fn drop(&mut self) {
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}
