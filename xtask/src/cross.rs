//! Builds for other systems: a browser, macOS and Windows.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::build::target_dir;
use crate::setup;

/// A backend of the tests alone, which runs no example.
pub const BROWSER: &str = "browser";

const WASM: &str = "wasm32-unknown-unknown";
/// Each system that is only type-checked, with its features.
const CHECKED: [(&str, &str); 2] =
    [("aarch64-apple-darwin", "metal"), ("x86_64-pc-windows-msvc", "wgpu,vulkan")];

/// conda-forge's first Rust with a library for WebAssembly. Its libraries work with no other compiler.
const CONDA_RUST: &str = "1.96.0";

/// A cargo that can build for `target`: the user's own if rustup can add the target, or else conda-forge's.
fn cargo_for<'a>(shell: &'a Shell, target: &str) -> Result<Cmd<'a>> {
    let library = cmd!(shell, "rustc --print target-libdir --target {target}").quiet().read()?;
    let conda = setup::cache_dir()?.join("rust");
    let may_install = setup::may_install();
    let has_conda = conda.join("lib/rustlib").join(target).exists();
    if Path::new(&library).exists()
        || (!has_conda && may_install && setup::succeeds(cmd!(shell, "rustup target add {target}")))
    {
        return Ok(cmd!(shell, "cargo"));
    }
    if !has_conda {
        ensure!(
            may_install && setup::succeeds(cmd!(shell, "micromamba --version")),
            "Rust's library for {target} is missing. Install it with:\n\n    rustup target add {target}"
        );
        eprintln!(
            "rustup cannot add {target}, so conda-forge's Rust is installed in {}",
            conda.display()
        );
        let host = cmd!(shell, "rustc --print host-tuple").quiet().read()?;
        let targets = [&*host, WASM].into_iter().chain(CHECKED.map(|(target, _)| target));
        let libraries = targets.map(|target| format!("rust-std-{target}={CONDA_RUST}"));
        let create = cmd!(
            shell,
            "micromamba create --quiet --yes --no-deps --channel conda-forge --prefix {conda}"
        );
        create.arg(format!("rust={CONDA_RUST}")).args(libraries).quiet().run()?;
    }
    let programs = conda.join("bin");
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([programs.clone()].into_iter().chain(env::split_paths(&path)))?;
    Ok(shell.cmd(programs.join("cargo")).env("PATH", path).env_remove("CARGO"))
}

/// The target folder of the builds for other systems. In a folder apart, they do not wait for the host's.
fn cross_dir() -> Result<PathBuf> {
    Ok(target_dir()?.join("cross"))
}

/// `cargo COMMAND` for `target`.
fn cross<'a>(shell: &'a Shell, command: &str, target: &str) -> Result<Cmd<'a>> {
    let cargo = cargo_for(shell, target)?.args([command, "--target", target]);
    Ok(cargo.arg("--target-dir").arg(cross_dir()?).quiet())
}

/// `cargo xtask cross`.
pub fn check(shell: &Shell) -> Result<()> {
    for (target, features) in CHECKED {
        cross(shell, "check", target)?
            .args(["--package", "cubestep", "--features", features])
            .run()?;
    }
    // This has the path for candle's Metal device. As on docs.rs, CubeCL then looks for no LLVM of the target's.
    let candle = cross(shell, "check", CHECKED[0].0)?.env("DOCS_RS", "1");
    candle.args(["--package", "cubestep-candle"]).run()?;
    let lint = cross(shell, "clippy", WASM)?;
    Ok(lint
        .args(["--package=cubestep-web", "--bin=page", "--bin=suite", "--", "-Dwarnings"])
        .run()?)
}

/// The program in `CHROMIUM`, or else Chromium or Chrome from the PATH, which is installed if need be.
fn chromium(shell: &Shell) -> Result<PathBuf> {
    let names = ["chromium", "chromium-browser", "google-chrome"];
    let found = || {
        names
            .into_iter()
            .find(|name| setup::succeeds(cmd!(shell, "{name} --version")))
            .map(Into::into)
    };
    match env::var_os("CHROMIUM").or_else(found) {
        Some(program) => Ok(program.into()),
        None => setup::program(shell, "chromium", "chromium").map(|()| "chromium".into()),
    }
}

/// Builds what `command` needs, and returns the call of the host's program. `command` is `web`, or
/// `suite` or `vectors` in a browser.
pub fn browser_command(
    shell: &Shell,
    command: &str,
    args: &[impl AsRef<OsStr>],
) -> Result<Command> {
    let module = if command == "web" { "page" } else { "suite" };
    cross(shell, "build", WASM)?.args(["--package", "cubestep-web", "--bin", module]).run()?;
    cmd!(shell, "cargo build --package cubestep-web --bin host").quiet().run()?;

    let mut host = Command::new(target_dir()?.join("debug/host"));
    host.arg("--modules").arg(cross_dir()?.join(WASM).join("debug"));
    if command != "web" {
        host.arg("--chromium").arg(chromium(shell)?);
    }
    host.arg(command).args(args);
    Ok(host)
}
