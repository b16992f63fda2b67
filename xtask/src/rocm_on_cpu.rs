//! Sets up the backend `rocm-on-cpu`. `tests/rocm-on-cpu/README.md` shows its parts.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::build::target_dir;
use crate::{root, setup};

pub const NAME: &str = "rocm-on-cpu";

pub const IS_AVAILABLE: bool = cfg!(all(target_os = "linux", target_arch = "x86_64"));

/// The cards whose instructions the interpreter knows. The first is the default.
const CARDS: [&str; 3] = ["gfx942", "gfx1100", "gfx1201"];

/// AMD's own HIP, and the disassembler.
const PACKAGES: [&str; 2] = ["hip-runtime-amd=6.3.3", "llvm-tools=22"];

/// All that the backend needs, installed and built.
pub struct Emulator {
    hip: PathBuf,
    rocm_path: PathBuf,
}

/// The card that `--card` has chosen, if it is known, and if this backend is among `backends`.
pub fn card(chosen: Option<String>, backends: &[String]) -> Result<String> {
    let is_emulated = backends.iter().any(|name| name.eq_ignore_ascii_case(NAME));
    ensure!(is_emulated || chosen.is_none(), "--card is for the backend {NAME}");
    let card = chosen.unwrap_or(CARDS[0].into());
    ensure!(
        CARDS.contains(&&*card),
        "there is no card {card:?}; the cards are {}",
        CARDS.join(", ")
    );
    Ok(card)
}

impl Emulator {
    pub fn set_up(shell: &Shell) -> Result<Self> {
        ensure!(IS_AVAILABLE, "{NAME} needs Linux on x86-64");
        #[cfg(target_arch = "x86_64")]
        ensure!(is_x86_feature_detected!("avx2"), "{NAME} needs a processor with AVX2");
        setup::program(shell, "c++", "g++")?;
        let hip = setup::conda_environment(shell, "hip", &PACKAGES)?;

        let options =
            ["--release", "--package=cubestep-rocm-on-cpu", "--", "-Ctarget-cpu=x86-64-v3"];
        cmd!(shell, "cargo rustc {options...}").quiet().run()?;
        let interpreter = target_dir()?.join("release/libcubestep_rocm_on_cpu.so");
        let rocm_path = target_dir()?.join(NAME);
        let script = root().join("tests/rocm-on-cpu/assemble");
        cmd!(shell, "bash {script} {hip} {interpreter} {rocm_path}").quiet().run()?;
        Ok(Self { hip, rocm_path })
    }

    /// `command`, with the variables under which the backend `rocm` finds only this `card`.
    pub fn on_card(&self, card: &str, mut command: Command) -> Command {
        command.env("ROCM_PATH", &self.rocm_path).env_remove("HIP_PATH");
        // This HIP needs a later C++ library than the system's, which the program would load first.
        command.env("LD_PRELOAD", self.hip.join("lib/libstdc++.so.6"));
        command.env("CUBESTEP_OBJDUMP", self.hip.join("bin/llvm-objdump"));
        command.env("CUBESTEP_CARD", card);
        command
    }
}
