//! `cargo xtask bundle`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::build::{Build, target_dir};
use crate::{root, setup};

xflags::xflags! {
    /// Pack all that runs into an archive for a host with no Rust.
    cmd bundle {
        /// The archive. The default is cubestep-bundle.tar.xz in the target folder.
        optional --out out: PathBuf
    }
}

const MAX_BYTES: u64 = 60 << 20;
const NAME: &str = "cubestep-bundle";

/// Every backend of this system.
const FEATURES: &[&str] = if cfg!(target_os = "macos") {
    &["cpu", "metal", "foreign-cpu"]
} else {
    &["cpu", "cuda", "rocm", "metal", "vulkan", "foreign-cuda", "compile"]
};

/// What goes in beside the program, and its name there.
const CONTENTS: [(&str, &str); 11] = [
    ("tests/vectors", "vectors"),
    ("tests/torch_round_trip.py", ""),
    ("tests/trainer_round_trip.py", ""),
    ("benches/peers/torch_baseline.py", ""),
    ("benches/peers/muon_baseline.py", ""),
    ("benches/peers/symmetric_triton.py", ""),
    ("benches/peers/specialist_baseline.py", ""),
    ("crates/cubestep/python/cubestep_torch", ""),
    ("crates/cubestep/examples/digits/README.md", "DIGITS.md"),
    ("LICENSE-MIT", ""),
    ("LICENSE-APACHE", ""),
];

pub fn run(shell: &Shell, args: Vec<OsString>) -> Result<()> {
    let out = Bundle::from_vec(args).unwrap_or_else(|error| error.exit()).out;
    let out = out.unwrap_or(target_dir()?.join(NAME).with_extension("tar.xz"));
    setup::program(shell, "xz", "xz-utils")?;

    let stage = shell.create_temp_dir()?;
    let folder = shell.create_dir(stage.path().join(NAME))?;
    let program =
        Build::new(shell).core(FEATURES)?.profile("release").program("bench", "bundle")?;
    shell.copy_file(program, folder.join("cubestep"))?;
    for (source, name) in CONTENTS {
        let source = root().join(source);
        let target = folder.join(name);
        cmd!(shell, "cp -R {source} {target}").quiet().run()?;
    }
    let stage = stage.path();
    cmd!(shell, "tar -cJf {out} --exclude __pycache__ -C {stage} {NAME}")
        .env("XZ_OPT", "-T0 -2")
        .quiet()
        .run()?;

    let bytes = out.metadata()?.len();
    ensure!(bytes < MAX_BYTES, "{} has {bytes} bytes, and the limit is {MAX_BYTES}", out.display());
    println!("{} ({} MiB). Unpack it, and run {NAME}/cubestep --help", out.display(), bytes >> 20);
    Ok(())
}
