//! `cargo xtask test`.

use std::ffi::OsString;
use std::process::Command;

use anyhow::Result;
use xshell::Shell;

use crate::build::{Build, Programs, check_backend, target_dir};
use crate::cross::{BROWSER, browser_command};
use crate::process::{run_in_turn, run_side_by_side};
use crate::rocm_on_cpu::{self, Emulator};
use crate::{ranks, root, setup};

xflags::xflags! {
    /// Test the core: its unit tests, its documentation, its examples and the conformance suite.
    cmd test {
        /// Test every other crate too. With no --backend, also every backend that needs no GPU.
        optional --all
        /// A backend to test. The default is cpu.
        repeated --backend backend: String
        /// The card of rocm-on-cpu: gfx942, gfx1100 or gfx1201.
        optional --card card: String
    }
}

/// The tests of a foreign device's own code. Its kernels are those of the other backends.
const FOREIGN_SAMPLE: [&str; 5] =
    ["::addresses::", "::buffers::", "::failures::", "::custom::", "::programs::adam_and_sgd"];

/// The tests that depend most on the order of arithmetic, and one of a failed buffer. The two that are skipped take
/// minutes.
const METAL_SAMPLE: [&str; 9] = [
    "a_failed_launch_is_never_read_as_data",
    "::vectors::",
    "::sumsq::",
    "::divide::",
    "::adam::",
    "::extremes::",
    "::programs::adam_and_sgd",
    "--skip=sumsq::more_blocks_than_one_axis",
    "--skip=sumsq::the_helper_splits",
];

/// All vectors, all cases that capture a graph, and a sample of the others.
const CDNA_SAMPLE: &[&str] = &[
    "::vectors::",
    "::rocm_on_cpu::",
    "capture",
    "callers_graph",
    "recording",
    "::adam::",
    "::addresses::",
    "::failures::",
    "::pinned::",
    "::muon::muon_in_f32",
    "::programs::adam_and_sgd",
];

/// These cards differ most in that Muon has matrix instructions there.
const RDNA_SAMPLE: &[&str] =
    &["::muon::muon_", "a_polynomial_with", "many_tiles", "::vectors::rule/muon", "::pinned::"];

const ROCM_SAMPLES: [(&str, &[&str]); 3] =
    [("gfx942", CDNA_SAMPLE), ("gfx1100", RDNA_SAMPLE), ("gfx1201", RDNA_SAMPLE)];

/// `rocm-on-cpu` runs AMD's code and `wgpu` runs WGSL, which these targets would only compile.
const COMPILER_SAMPLE: [&str; 2] = ["--skip=compile::gfx", "--skip=compile::wgsl"];

/// The CPU runs the programs of the other rules, whose kernels `wgpu` would take minutes to compile.
const WGPU_SAMPLE: [&str; 1] = ["--skip=::programs::the_other_rules"];

const BROWSER_SAMPLE: [&str; 3] = ["::vectors::", "::browser::", "::waiting::"];

pub fn run(shell: &Shell, args: Vec<OsString>) -> Result<()> {
    let flags = Test::from_vec(args).unwrap_or_else(|error| error.exit());
    let card = rocm_on_cpu::card(flags.card, &flags.backend)?;
    if flags.all && flags.backend.is_empty() {
        return everything_without_a_gpu(shell);
    }
    let mut backends: Vec<_> = flags.backend.iter().map(|name| name.to_lowercase()).collect();
    if backends.is_empty() {
        backends.push("cpu".into());
    }
    for backend in backends.iter().filter(|backend| *backend != BROWSER) {
        check_backend(backend)?;
    }
    for backend in &backends {
        if backend == BROWSER {
            run_in_turn(vec![browser_command(shell, "suite", &["--backend", BROWSER])?])?;
        } else if backend.contains('-') {
            // A backend of the tests alone runs no example.
            setup::backend(shell, backend)?;
            let build = Build::new(shell).core(&[backend])?;
            let mut suite = Command::new(build.program("test", &backend.replace('-', "_"))?);
            if backend == rocm_on_cpu::NAME {
                suite = Emulator::set_up(shell)?.on_card(&card, suite);
            }
            run_in_turn(vec![suite])?;
        } else {
            on_backend(shell, backend, flags.all, !flags.backend.is_empty())?;
        }
    }
    Ok(())
}

/// Tests the core on one backend, and with `has_adapters` each other crate that has that backend.
fn on_backend(shell: &Shell, backend: &str, has_adapters: bool, is_named: bool) -> Result<()> {
    setup::backend(shell, backend)?;
    let mut build = Build::new(shell).core(&[backend])?;
    let has_candle = has_adapters && backend == "cpu";
    let has_burn = has_adapters && ["wgpu", "cuda"].contains(&backend);
    if has_adapters {
        build = build.mpi(backend == "cuda")?;
    }
    if has_candle {
        build = build.candle(false)?.foreign();
    }
    if has_burn {
        // The program on Burn's page opens a wgpu device.
        setup::backend(shell, "wgpu")?;
        build = build.burn(backend == "cuda")?;
    }

    let tests = Tests(build.tests_and_examples()?);
    let mut commands = tests.units_and_documentation(&build);
    commands.extend(tests.examples(backend)?);
    // Training in every precision takes minutes, so the default run trains in only one.
    let precisions: &[_] =
        if is_named { &["--every-precision"] } else { &["--weights=bf16", "--moments=8bit"] };
    commands.push(tests.on(backend, "digits", precisions)?);
    commands.push(tests.target(backend, &[])?);
    if has_adapters {
        commands.extend(tests.mpi(backend)?);
    }
    if has_candle {
        commands.extend(tests.candle_and_foreign()?);
    }
    if has_burn {
        commands.extend(tests.burn(backend)?);
    }
    run_in_turn(commands)
}

/// All that a machine with no GPU can run, from one build.
fn everything_without_a_gpu(shell: &Shell) -> Result<()> {
    let is_linux = cfg!(target_os = "linux");
    // With `vulkan` on, Burn would choose SPIR-V, which a software driver cannot be trusted with.
    let mut features = vec!["cpu", "wgpu", "foreign-cpu"];
    if is_linux {
        features.extend(["metal-on-cpu", "rocm-on-cpu", "compile"]);
    }
    for feature in &features {
        setup::backend(shell, feature)?;
    }
    let emulator = rocm_on_cpu::IS_AVAILABLE.then(|| Emulator::set_up(shell)).transpose()?;
    let build = Build::new(shell).core(&features)?.foreign();
    let build = build.mpi(is_linux)?.candle(false)?.burn(false)?;
    let tests = Tests(build.tests_and_examples()?);

    // The CPU backend needs every core.
    let mut on_cpu = tests.units_and_documentation(&build);
    on_cpu.extend(tests.examples("cpu")?);
    on_cpu.push(tests.on("cpu", "digits", &["--weights=bf16", "--moments=8bit"])?);
    on_cpu.push(tests.target("cpu", &[])?);
    on_cpu.extend(through_the_bundle(&build)?);
    on_cpu.extend(tests.mpi("cpu")?);
    on_cpu.extend(tests.candle_and_foreign()?);
    run_in_turn(on_cpu)?;

    // The others spend most of their time compiling kernels, on one core. The longest go first.
    let mut others = vec![tests.target("wgpu", &WGPU_SAMPLE)?];
    if is_linux {
        others.push(tests.target("compile", &COMPILER_SAMPLE)?);
    }
    others.extend(tests.burn("wgpu")?);
    if let Some(emulator) = emulator {
        for (card, sample) in ROCM_SAMPLES {
            others.push(emulator.on_card(card, tests.target("rocm_on_cpu", sample)?));
        }
    }
    if is_linux {
        others.push(tests.target("metal_on_cpu", &METAL_SAMPLE)?);
    }
    let in_browser = [&["--backend", BROWSER][..], &BROWSER_SAMPLE].concat();
    others.push(browser_command(shell, "suite", &in_browser)?);
    others.extend(tests.examples("wgpu")?);
    let fitting = ["--weights=bf16", "--rounding=split", "--state-on-host"];
    others.push(tests.on("wgpu", "digits", &fitting)?);
    run_side_by_side(others)
}

/// The bundle's program is also the only one here with the command line of `cargo xtask vectors`.
fn through_the_bundle(build: &Build) -> Result<[Command; 2]> {
    let bundle = build.program("bench", "bundle")?;
    let mut example = Command::new(&bundle);
    example.args(["example", "--backend=cpu", "resume"]);
    let mut vectors = Command::new(&bundle);
    vectors.args(["vectors", "--backend=cpu"]).arg(root().join("tests/vectors/divide"));
    Ok([example, vectors])
}

/// The commands that test a build.
struct Tests(Programs);

impl Tests {
    fn units_and_documentation(&self, build: &Build) -> Vec<Command> {
        let documentation = build.cargo("test").arg("--doc").into();
        self.0.unit_tests.iter().map(Command::new).chain([documentation]).collect()
    }

    /// A test target, of which some test must run.
    fn target(&self, name: &str, args: &[&str]) -> Result<Command> {
        let mut command = Command::new(self.0.path(name)?);
        command.arg("--require-tests").args(args);
        Ok(command)
    }

    /// A program that takes a backend.
    fn on(&self, backend: &str, name: &str, args: &[&str]) -> Result<Command> {
        let mut command = Command::new(self.0.path(name)?);
        command.args(["--backend", backend]).args(args);
        Ok(command)
    }

    fn on_two_ranks(&self, backend: &str, name: &str, args: &[&str]) -> Result<Command> {
        let args = [&["--backend", backend], args].concat();
        Ok(ranks::mpirun_program(2, &self.0.path(name)?, &args))
    }

    /// The core's examples that need no file. Each checks its own result.
    fn examples(&self, backend: &str) -> Result<Vec<Command>> {
        let mut splat = self.on(backend, "splat", &["--out"])?;
        splat.arg(target_dir()?.join("splat.png"));
        let names = ["digits", "resume", "lion", "gated_delta"];
        names.into_iter().map(|name| self.on(backend, name, &[])).chain([Ok(splat)]).collect()
    }

    fn mpi(&self, backend: &str) -> Result<[Command; 2]> {
        Ok([
            self.on_two_ranks(backend, "mpi_digits", &[])?,
            self.target("mpi", &["--backend", backend])?,
        ])
    }

    fn candle_and_foreign(&self) -> Result<[Command; 4]> {
        Ok([
            self.target("wrapping", &[])?,
            self.target("foreign_cpu", &FOREIGN_SAMPLE)?,
            self.on("cpu", "candle_digits", &[])?,
            self.target("candle", &[])?,
        ])
    }

    fn burn(&self, backend: &str) -> Result<[Command; 5]> {
        let options = ["--tiny", "--steps=60", "--optimizer=graph", "--optimizer=f32_8bit"];
        let mut transformer = self.on(backend, "burn_transformer", &options)?;
        transformer.arg(root().join("LICENSE-APACHE"));
        transformer.arg("--plot").arg(target_dir()?.join("loss.svg"));
        Ok([
            self.target("burn", &["--backend", backend])?,
            transformer,
            self.on(backend, "burn_digits", &[])?,
            self.on(backend, "burn_mixed", &[])?,
            self.on_two_ranks(backend, "burn_sharded", &["--steps=40"])?,
        ])
    }
}
