//! `cargo xtask test`.

use std::ffi::OsString;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::cross::{BROWSER, run_in_browser};
use crate::root;
use crate::runner::{BURN_LIGHT, CORE, METAL_ON_CPU, Runner, target_dir};

xflags::xflags! {
    /// Run all tests.
    cmd test {
        /// A backend to test. With none: cpu, wgpu, and on Linux the compilers of every GPU and a sample on metal-on-cpu.
        repeated --backend backend: String
    }
}

/// The examples that need no file.
const EXAMPLES: [&str; 3] = ["resume", "lion", "gated_delta"];

/// The packages with unit tests or documentation tests, apart from Burn's.
const LIBRARIES: [&str; 5] =
    ["-pcubestep", "-pcubestep-candle", "-pcubestep-foreign", "-pcubestep-mpi", "-pcubestep-tests"];

/// The tests of a foreign device's own code. Its kernels are those of the other backends.
const FOREIGN_SAMPLE: [&str; 5] =
    ["::foreign::", "::buffers::", "::failures::", "::custom::", "::programs::adam_and_sgd"];

/// The tests that depend most on the order of arithmetic.
const METAL_SAMPLE: [&str; 6] = [
    "::vectors::",
    "::sumsq::",
    "::divide::",
    "::adam::",
    "::extremes::",
    "::programs::adam_and_sgd",
];

/// Each takes minutes: two cases of very many cubes on Metal's source, and all of AMD's targets but one.
const SKIPPED: [&str; 4] = [
    "--skip=sumsq::more_blocks_than_one_axis",
    "--skip=sumsq::the_helper_splits",
    "--skip=compile::gfx90a",
    "--skip=compile::gfx1100",
];

pub fn run(shell: &Shell, args: Vec<OsString>) -> Result<()> {
    let mut backends = Test::from_vec(args).unwrap_or_else(|error| error.exit()).backend;
    let is_default = backends.is_empty();
    if is_default {
        backends = vec!["cpu".into(), "wgpu".into()];
    }

    if backends.extract_if(.., |backend| backend == BROWSER).count() > 0 {
        run_in_browser(shell, &["suite", "--backend", BROWSER])?;
    }
    if backends.is_empty() {
        return Ok(());
    }
    let runner = Runner::core(shell)?;
    if backends.extract_if(.., |backend| backend == METAL_ON_CPU).count() > 0 {
        runner.run(&["suite", "--backend", METAL_ON_CPU])?;
    }
    let Some(first) = backends.first().map(String::as_str) else { return Ok(()) };
    let mpi = Runner::mpi(shell)?;
    let nccl = cfg!(target_os = "linux").then_some("--features=cubestep-mpi/nccl");
    // One at a time, since the CPU runtime's workers spin.
    let unit_and_doc = cmd!(shell, "cargo test {CORE...} {LIBRARIES...} {nccl...}");
    unit_and_doc.env("RUST_TEST_THREADS", "1").run()?;
    for backend in &backends {
        runner.run(&["demo", "--backend", backend])?;
        EXAMPLES
            .iter()
            .try_for_each(|name| runner.run(&["example", name, "--backend", backend]))?;
        let picture = target_dir()?.join("splat.png");
        runner.run(&[
            "example",
            "splat",
            "--backend",
            backend,
            "--out",
            &picture.to_string_lossy(),
        ])?;
    }
    // These take minutes on a software GPU, and the suite tests their kernels on each backend.
    // Every precision takes minutes on the CPU too, so the default run trains in only one.
    if is_default {
        runner.run(&["demo", "--weights=bf16", "--moments=8bit", "--backend", first])?;
    } else {
        runner.run(&["example", "precisions", "--backend", first])?;
    }
    mpi.run(&["demo", "--ranks", "2", "--backend", first])?;
    mpi.run(&["suite", "--backend", first])?;
    if backends.iter().any(|backend| backend == "cpu") {
        runner.run(&[&["suite", "--backend", "foreign-cpu"][..], &FOREIGN_SAMPLE].concat())?;
        let candle = Runner::candle(shell, &["cpu"])?;
        candle.run(&["example", "candle_digits"])?;
        candle.run(&["suite"])?;
    }
    // A process for each, since CubeCL's thread for a device keeps polling after the device's last use.
    let suites = |backends: &[String]| {
        backends.iter().try_for_each(|backend| {
            runner.run(&["suite", "--backend", backend])?;
            if ["wgpu", "cuda"].contains(&backend.as_str()) { burn(shell, backend) } else { Ok(()) }
        })
    };
    if !(is_default && cfg!(target_os = "linux")) {
        return suites(&backends);
    }
    // The CPU backend needs every core. The others spend most of their time compiling, on one.
    let (cpu, wgpu) = backends.split_at(1);
    suites(cpu)?;
    let with_no_device = ["suite", "--compile", "--backend", METAL_ON_CPU, "compile::"];
    runner.run_beside(&[&with_no_device[..], &METAL_SAMPLE, &SKIPPED].concat(), || suites(wgpu))
}

/// The Burn adapter's tests and examples.
fn burn(shell: &Shell, backend: &str) -> Result<()> {
    let runner = Runner::burn(shell, &[backend])?;
    if backend == "wgpu" {
        cmd!(shell, "cargo test --doc --profile {BURN_LIGHT} --package cubestep-burn --package cubestep-burn-runner --features cubestep-burn-runner/fusion").run()?;
    }
    let (text, plot) = (root().join("LICENSE-APACHE"), target_dir()?.join("loss.svg"));
    let (text, plot) = (text.to_string_lossy(), plot.to_string_lossy());
    runner.run(&["--backend", backend, "example", "burn_digits"])?;
    runner.run(&["--backend", backend, "example", "burn_mixed"])?;
    runner.run(&["--backend", backend, "example", "burn_sharded", "--steps=40"])?;
    runner.run(&[
        "--backend",
        backend,
        "example",
        "burn_transformer",
        &text,
        "--tiny",
        "--steps=60",
        "--optimizer=graph",
        "--optimizer=f32_8bit",
        "--plot",
        &plot,
    ])?;
    runner.run(&["--backend", backend, "suite"])
}
