//! The conformance suite in headless Chromium.

use std::process::{Command, ExitCode};

/// The suite must first be built for WebAssembly, which `cargo xtask` does.
fn main() -> std::io::Result<ExitCode> {
    let status = Command::new(env!("CARGO"))
        .args(["xtask", "suite", "--backend", "browser"])
        .args(std::env::args_os().skip(1))
        .status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
