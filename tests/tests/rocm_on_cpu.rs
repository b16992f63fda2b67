//! The conformance suite on the backend `rocm-on-cpu`.

use std::process::{Command, ExitCode};

fn main() -> std::io::Result<ExitCode> {
    if cubestep_tests::rocm_on_cpu::is_set_up() {
        return Ok(cubestep_tests::suite::test_backend("rocm-on-cpu"));
    }
    // A process must begin with HIP's libraries, which `cargo xtask` installs and names.
    let status = Command::new(env!("CARGO"))
        .args(["xtask", "suite", "--backend", "rocm-on-cpu"])
        .args(std::env::args_os().skip(1))
        .status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
