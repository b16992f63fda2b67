//! Builds and calls the program that does the work.

use std::ffi::OsStr;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, bail};
use xshell::{Shell, cmd};

use crate::setup;

/// The runner ended with this exit code.
#[derive(Debug)]
pub struct Failed(pub u8);

impl std::fmt::Display for Failed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the runner ended with code {}", self.0)
    }
}

impl std::error::Error for Failed {}

/// A runner that has been built.
pub struct Runner<'a> {
    shell: &'a Shell,
    pub path: PathBuf,
}

/// What selects the runner with every backend of this system. Each other selection would build
/// CubeCL again. candle turns on features of crates that CubeCL uses, so its runner is always selected, if seldom built.
pub const CORE: [&str; 5] = [
    "--release",
    "--package=cubestep-runner",
    "--package=cubestep-candle-runner",
    "--features",
    if cfg!(target_os = "macos") { "cubestep-runner/macos" } else { "cubestep-runner/linux" },
];

/// What turns NCCL on in the sharded optimizer's runner, where the system has it.
pub const NCCL: Option<&str> =
    if cfg!(target_os = "linux") { Some("--features=cubestep-mpi-runner/nccl") } else { None };

/// Cargo's target folder, in which this program lies too.
pub fn target_dir() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.ancestors().nth(2).context("there is no target folder")?.into())
}

pub const BURN_LIGHT: &str = "burn-light";

/// A backend of the tests alone, which runs no example.
pub const METAL_ON_CPU: &str = "metal-on-cpu";

/// Whether `word` is one of `args`, or the value of one, as in `--backend=wgpu`.
pub fn mentions(args: &[impl AsRef<OsStr>], word: &str) -> bool {
    args.iter().any(|arg| arg.as_ref().to_string_lossy().rsplit('=').next() == Some(word))
}

impl<'a> Runner<'a> {
    pub fn core(shell: &'a Shell) -> Result<Self> {
        Self::with_every_backend(shell, "cubestep-runner")
    }

    /// The demo alone. The runner's package is selected but not built, so that both share one build of CubeCL.
    pub fn demo(shell: &'a Shell) -> Result<Self> {
        Self::with_every_backend(shell, "cubestep-demo")
    }

    fn with_every_backend(shell: &'a Shell, program: &str) -> Result<Self> {
        setup::llvm(shell)?;
        let folder = target_dir()?.join("release");
        if !folder.exists() {
            eprintln!("The first build compiles CubeCL, which takes some minutes.");
        }
        cmd!(shell, "cargo build {CORE...} --package cubestep-examples --bin {program}")
            .quiet()
            .run()?;
        Ok(Self { shell, path: folder.join(program) })
    }

    /// The sharded optimizer's runner. It is built beside the core one, whose features it so shares.
    pub fn mpi(shell: &'a Shell) -> Result<Self> {
        setup::llvm(shell)?;
        setup::mpi(shell)?;
        let (program, nccl) = ("cubestep-mpi-runner", NCCL);
        cmd!(shell, "cargo build {CORE...} --package {program} {nccl...} --bin {program}")
            .quiet()
            .run()?;
        Ok(Self { shell, path: target_dir()?.join("release").join(program) })
    }

    /// The candle adapter's runner, for `args`. On CUDA, candle needs a CUDA toolkit to build.
    pub fn candle(shell: &'a Shell, args: &[impl AsRef<OsStr>]) -> Result<Self> {
        let program = "cubestep-candle-runner";
        if !mentions(args, "cuda") {
            return Self::with_every_backend(shell, program);
        }
        setup::llvm(shell)?;
        // Without CubeCL's own CUDA backend, which beside candle's would need NCCL to link.
        cmd!(shell, "cargo build --release --package {program} --features cuda").quiet().run()?;
        Ok(Self { shell, path: target_dir()?.join("release").join(program) })
    }

    /// The host's side of what runs in a browser.
    pub fn browser(shell: &'a Shell) -> Result<Self> {
        cmd!(shell, "cargo build --package cubestep-browser-runner").quiet().run()?;
        Ok(Self { shell, path: target_dir()?.join("debug/cubestep-browser-runner") })
    }

    /// The Burn adapter's runner, for `args`. For tests on wgpu it is not optimised, which takes
    /// a third of the time to build. Fusion is always on, as it is for Burn's users.
    pub fn burn(shell: &'a Shell, args: &[impl AsRef<OsStr>]) -> Result<Self> {
        let cuda = mentions(args, "cuda");
        let fast = cuda
            || mentions(args, "bench")
            || (mentions(args, "burn_transformer") && !mentions(args, "--tiny"));
        let (profile, features) = match (fast, cuda) {
            (false, _) => (BURN_LIGHT, "fusion"),
            (true, false) => ("burn", "fusion"),
            (true, true) => ("burn", "fusion,cuda"),
        };
        if cuda { setup::llvm(shell) } else { setup::vulkan_driver(shell) }?;
        setup::mpi(shell)?;
        let path = target_dir()?.join(profile).join("cubestep-burn-runner");
        if !path.exists() {
            eprintln!("The first build compiles Burn, which takes 5 to 30 minutes on two cores.");
        }
        cmd!(
            shell,
            "cargo build --profile {profile} --package cubestep-burn-runner --features={features}"
        )
        .quiet()
        .run()?;
        Ok(Self { shell, path })
    }

    /// The call with `args`, once the machine has what that call needs.
    fn command(&self, args: &[impl AsRef<OsStr>]) -> Result<Command> {
        if mentions(args, "wgpu") {
            setup::vulkan_driver(self.shell)?;
        }
        if mentions(args, METAL_ON_CPU) {
            setup::program(self.shell, "clang++", "clang")?;
        }
        if mentions(args, "--compile") {
            setup::program(self.shell, "spirv-val", "spirv-tools")?;
        }
        let mut command = Command::new(&self.path);
        command.args(args);
        Ok(command)
    }

    pub fn run(&self, args: &[impl AsRef<OsStr>]) -> Result<()> {
        outcome(self.command(args)?.status()?)
    }

    /// Runs with `args` while `work` goes on, and prints the runner's output when both have ended.
    pub fn run_beside(&self, args: &[&str], work: impl FnOnce() -> Result<()>) -> Result<()> {
        let child = self.command(args)?.stdout(Stdio::piped()).spawn()?;
        let (of_work, output) = (work(), child.wait_with_output()?);
        std::io::stdout().write_all(&output.stdout)?;
        of_work.and(outcome(output.status))
    }
}

fn outcome(status: ExitStatus) -> Result<()> {
    match status.code() {
        Some(0) => Ok(()),
        Some(code) => Err(Failed(code as u8).into()),
        None => bail!("the runner ended with {status}"),
    }
}
