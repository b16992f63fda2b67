//! Builds for other systems: a browser, macOS and Windows.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::runner::{Runner, target_dir};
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
    let (conda, may_install) = (setup::cache_dir()?.join("rust"), setup::may_install());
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
    let (programs, path) = (conda.join("bin"), env::var_os("PATH").unwrap_or_default());
    let path = env::join_paths([programs.clone()].into_iter().chain(env::split_paths(&path)))?;
    Ok(shell.cmd(programs.join("cargo")).env("PATH", path).env_remove("CARGO"))
}

/// `cargo COMMAND` for `target`. All such builds share one profile, and so the host's share of the work.
fn cross<'a>(shell: &'a Shell, command: &str, target: &str) -> Result<Cmd<'a>> {
    Ok(cargo_for(shell, target)?.args([command, "--profile", "web", "--target", target]).quiet())
}

/// `cargo xtask cross`.
pub fn check(shell: &Shell) -> Result<()> {
    for (target, features) in CHECKED {
        cross(shell, "check", target)?
            .args(["--package", "cubestep", "--features", features])
            .run()?;
    }
    let lint = cross(shell, "clippy", WASM)?;
    Ok(lint.args(["--package", "cubestep-web", "--", "-D", "warnings"]).run()?)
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

/// Runs `web`, or `suite` or `vectors` in a browser.
pub fn run_in_browser(shell: &Shell, args: &[impl Into<OsString> + Clone]) -> Result<()> {
    let args: Vec<OsString> = args.iter().cloned().map(Into::into).collect();
    let is_page = args.first().context("there is no command")? == "web";
    let modules = target_dir()?.join(WASM).join("web");
    if !modules.exists() {
        eprintln!("The first build compiles CubeCL for WebAssembly, which takes some minutes.");
    }
    let module = if is_page { "page" } else { "suite" };
    cross(shell, "build", WASM)?.args(["--package", "cubestep-web", "--bin", module]).run()?;
    let mut options = vec!["--modules".into(), modules.into_os_string()];
    if !is_page {
        options.extend(["--chromium".into(), chromium(shell)?.into()]);
    }
    Runner::browser(shell)?.run(&[options, args].concat())
}
