//! `cargo xtask wheel`.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{root, setup};

xflags::xflags! {
    /// Build the two wheels that `cubestep_torch.optim` needs.
    cmd wheel {
        /// The folder for the wheels. The default is target/wheels.
        optional --out out: PathBuf
        /// Cargo's profile. The default is release.
        optional --profile profile: String
    }
}

/// The folder with the programs of an environment that has maturin.
fn build_tools(shell: &Shell) -> Result<PathBuf> {
    let environment = setup::cache_dir()?.join("maturin");
    let programs = environment.join(if cfg!(windows) { "Scripts" } else { "bin" });
    if !setup::succeeds(shell.cmd(programs.join("maturin")).arg("--version")) {
        setup::program(shell, "python3", "python3")?;
        eprintln!("installing maturin in {}", environment.display());
        cmd!(shell, "python3 -m venv {environment}").quiet().run()?;
        // maturin puts the system's libraries that LLVM needs into the wheel, with patchelf.
        let maturin = if cfg!(target_os = "linux") { "maturin[patchelf]" } else { "maturin" };
        let pip = shell.cmd(programs.join("pip")).args(["install", "--quiet", "hatchling>=1.27"]);
        pip.arg(format!("{maturin}>=1.9.4,<2")).quiet().run()?;
    }
    Ok(programs)
}

pub fn run(shell: &Shell, args: Vec<OsString>) -> Result<()> {
    let flags = Wheel::from_vec(args).unwrap_or_else(|error| error.exit());
    let out = shell.create_dir(flags.out.unwrap_or(root().join("target/wheels")))?;
    let profile = flags.profile.unwrap_or("release".into());
    setup::llvm(shell)?;
    let programs = build_tools(shell)?;
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([programs.clone()].into_iter().chain(env::split_paths(&path)))?;

    // pip refuses to install two versions of one package.
    for old in shell.read_dir(&out)? {
        let name = old.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with("cubestep_") && name.ends_with(".whl") {
            shell.remove_path(&old)?;
        }
    }
    let _in_native = shell.push_dir(root().join("crates/cubestep-python"));
    let maturin = programs.join("maturin");
    cmd!(shell, "{maturin} build --locked --strip --profile {profile} --out {out}")
        .env("PATH", path)
        .quiet()
        .run()?;
    let _in_package = shell.push_dir(root().join("crates/cubestep/python"));
    let hatchling = programs.join("hatchling");
    cmd!(shell, "{hatchling} build --target wheel --directory {out}").quiet().run()?;
    println!("Install both with: pip install {}/*.whl", out.display());
    Ok(())
}
