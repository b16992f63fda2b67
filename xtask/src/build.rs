//! What cargo builds for a command: which packages, with which backends, in which profile.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Cmd, Shell, cmd};

use crate::setup;

/// Each backend that runs on the host or on a GPU. Each is a feature of `cubestep-tests` too.
const BACKENDS: [&str; 10] = [
    "cpu",
    "cuda",
    "rocm",
    "metal",
    "vulkan",
    "wgpu",
    "metal-on-cpu",
    "rocm-on-cpu",
    "foreign-cpu",
    "foreign-cuda",
];

/// The features of `cubestep-tests` whose build needs no LLVM.
const WITHOUT_LLVM: [&str; 4] = ["metal", "vulkan", "wgpu", "metal-on-cpu"];

/// Cargo's target folder, in which this program lies too.
pub fn target_dir() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.ancestors().nth(2).context("there is no target folder")?.into())
}

pub fn check_backend(name: &str) -> Result<()> {
    let known = BACKENDS.join(", ");
    ensure!(
        BACKENDS.contains(&name),
        "there is no backend {name:?}; the backends are {known} and, for some commands, browser"
    );
    Ok(())
}

/// One build. Two commands share their build of CubeCL only if they agree in all of this.
pub struct Build<'a> {
    shell: &'a Shell,
    profile: &'static str,
    packages: Vec<&'static str>,
    features: Vec<String>,
    /// Whether to keep `cubestep`'s dev-dependency on itself from turning the CPU backend on.
    is_without_cpu: bool,
}

impl<'a> Build<'a> {
    /// A build of nothing yet, in the profile of the tests.
    pub fn new(shell: &'a Shell) -> Self {
        Self {
            shell,
            profile: "dev",
            packages: Vec::new(),
            features: Vec::new(),
            is_without_cpu: false,
        }
    }

    pub fn profile(self, profile: &'static str) -> Self {
        Self { profile, ..self }
    }

    /// Adds the library, its suite and its benchmark, with these features of `cubestep-tests`.
    pub fn core(mut self, features: &[&str]) -> Result<Self> {
        if !features.iter().all(|feature| WITHOUT_LLVM.contains(feature)) {
            setup::llvm(self.shell)?;
        }
        self.packages.extend(["cubestep", "cubestep-tests", "cubestep-bench"]);
        self.features.extend(features.iter().map(|feature| format!("cubestep-tests/{feature}")));
        self.is_without_cpu = !features.contains(&"cpu");
        Ok(self)
    }

    pub fn foreign(mut self) -> Self {
        self.packages.push("cubestep-foreign");
        self.features.push("cubestep-tests/foreign-cpu".into());
        self
    }

    /// Adds the sharded optimizer, whose tests always need the CPU backend.
    pub fn mpi(mut self, has_nccl: bool) -> Result<Self> {
        setup::llvm(self.shell)?;
        setup::mpi(self.shell)?;
        self.packages.push("cubestep-mpi");
        self.features.extend(has_nccl.then(|| "cubestep-mpi/nccl".into()));
        self.is_without_cpu = false;
        Ok(self)
    }

    /// Adds the candle adapter. For CUDA, candle needs a CUDA toolkit, and a build without CubeCL's
    /// own CUDA backend.
    pub fn candle(mut self, has_cuda: bool) -> Result<Self> {
        setup::llvm(self.shell)?;
        self.packages.push("cubestep-candle");
        self.features.extend(has_cuda.then(|| "cubestep-candle/cuda".into()));
        Ok(self)
    }

    /// Adds the Burn adapter, whose tests always have wgpu.
    pub fn burn(mut self, has_cuda: bool) -> Result<Self> {
        setup::mpi(self.shell)?;
        self.packages.push("cubestep-burn");
        self.features.push("cubestep-burn/mpi".into());
        if has_cuda {
            setup::llvm(self.shell)?;
            self.features.extend(["cubestep-burn/nccl".into(), "burn/autotune".into()]);
        }
        Ok(self)
    }

    /// `cargo COMMAND`, for this build.
    pub fn cargo(&self, command: &str) -> Cmd<'a> {
        let profile = self.profile;
        let features = self.features.join(",");
        let packages = self.packages.iter().map(|package| format!("--package={package}"));
        let cargo = cmd!(
            self.shell,
            "cargo {command} --profile={profile} {packages...} --no-default-features --features={features}"
        );
        if self.is_without_cpu {
            cargo.arg("--config=build.rustflags=['--cfg=cubestep_without_cpu']").quiet()
        } else {
            cargo.quiet()
        }
    }

    /// Builds one target, and returns its program. `kind` is `example`, `test` or `bench`.
    pub fn program(&self, kind: &str, name: &str) -> Result<PathBuf> {
        let programs = Programs::built_by(self.cargo("build").arg(format!("--{kind}={name}")))?;
        programs.path(name)
    }

    /// Builds every test and every example.
    pub fn tests_and_examples(&self) -> Result<Programs> {
        Programs::built_by(self.cargo("test").arg("--no-run"))
    }
}

/// The programs of a build.
#[derive(Default)]
pub struct Programs {
    by_target: HashMap<String, PathBuf>,
    pub unit_tests: Vec<PathBuf>,
}

impl Programs {
    fn built_by(cargo: Cmd) -> Result<Self> {
        let messages = cargo.arg("--message-format=json-render-diagnostics").read()?;
        let mut programs = Self::default();
        for line in messages.lines() {
            let message: Value = serde_json::from_str(line)?;
            let Some(path) = message["executable"].as_str() else { continue };
            if message["target"]["kind"][0] == "lib" {
                programs.unit_tests.push(path.into());
            } else if let Some(name) = message["target"]["name"].as_str() {
                programs.by_target.insert(name.into(), path.into());
            }
        }
        Ok(programs)
    }

    pub fn path(&self, name: &str) -> Result<PathBuf> {
        self.by_target
            .get(name)
            .cloned()
            .with_context(|| format!("cargo built no program {name:?}"))
    }
}
