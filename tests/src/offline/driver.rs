//! Drives the cases through one target's compiler.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::mpsc;

use anyhow::{Context, Result, anyhow, ensure};
use cubecl::CubeKernel;
use include_dir::{Dir, include_dir};

use super::idle::Idle;
use super::targets::Target;
use super::{ON_PURPOSE, open};
use crate::cases;
use crate::compare::COMPILE_ONLY;

static KERNEL_SOURCES: Dir = include_dir!("$CARGO_MANIFEST_DIR/../kernels/src");

/// The text of each file in `folder`, and in the folders below it.
fn sources(folder: &'static Dir) -> Vec<&'static str> {
    let own = folder.files().filter_map(|file| file.contents_utf8());
    own.chain(folder.dirs().flat_map(sources)).collect()
}

/// The name of each function that the kernels crate can launch.
fn entry_points() -> impl Iterator<Item = &'static str> {
    sources(&KERNEL_SOURCES)
        .into_iter()
        .flat_map(|source| source.split("#[cube(launch").skip(1))
        .filter_map(|item| item.split_once("fn ")?.1.split(['<', '(']).next())
}

/// The function's name, from the path of the type that `#[cube]` generates in a module of that name.
fn function_of(kernel: &dyn CubeKernel) -> &'static str {
    let path = kernel.name().split('<').next().unwrap_or_default();
    path.rsplit("::").nth(1).unwrap_or(path)
}

pub fn compile_all(target: Target) -> Result<()> {
    let (report, reports) = mpsc::channel();
    let on_compile = move |kernel: &dyn CubeKernel| {
        let function = function_of(kernel);
        let identity = kernel.id().to_string();
        let compile = || (target.compile)(function, &identity, cubecl::define_kernel(kernel)?);
        let outcome = catch_unwind(AssertUnwindSafe(compile));
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("the compiler panicked")));
        let for_device = outcome.as_ref().copied().map_err(|error| format!("{error:#}").into());
        // The receiver is gone only once the test has ended.
        let _ = report.send((function, outcome.context(identity)));
        for_device
    };
    let device =
        open(target.profile, Idle { on_compile: Box::new(on_compile), ..Idle::default() })?;

    let large = cases::large::CASES.iter().filter(|_| target.profile.wide);
    COMPILE_ONLY.store(true, Ordering::Relaxed);
    let mut panicked = Vec::new();
    // These cases open mock devices of their own, and CubeCL's thread for each would poll until the end.
    let cases = cases::all().filter(|case| !case.name().starts_with("resources::"));
    for case in cases.chain(large) {
        // A case may well return an error on this device's zeros, and the check below notices a kernel
        // that is lost so. A panic is a fault of the case or of the library.
        if catch_unwind(AssertUnwindSafe(|| (case.run)(&device))).is_err() {
            panicked.push(case.name());
        }
    }
    COMPILE_ONLY.store(false, Ordering::Relaxed);
    device.client().flush()?;

    let mut compiled = Vec::new();
    for (function, outcome) in reports.try_iter() {
        match outcome {
            Err(error) if !format!("{error:#}").contains(ON_PURPOSE) => return Err(error),
            _ => compiled.push(function),
        }
    }
    print!("{} variants ", compiled.len());
    ensure!(panicked.is_empty(), "these cases panicked: {}", panicked.join(", "));
    ensure!(entry_points().next().is_some(), "no kernel was found in the sources");
    // Only a browser needs `copy_words`.
    let is_needed = |function: &&str| match *function {
        "copy_words" => false,
        // No mock device captures a graph.
        "mention" => false,
        // No mock device pins memory.
        "raise" | "wait_for" => false,
        // No target is a CPU.
        "multiply_on_threads" => false,
        "multiply_on_cores" | "iterate_in_cubes" => target.profile.has_matrix_cores,
        "multiply_with_copies" | "prepare_signals" | "iterate_on_hopper" => {
            target.profile.is_hopper
        }
        _ => true,
    };
    for function in entry_points().filter(is_needed) {
        ensure!(compiled.contains(&function), "no case launches `{function}`");
    }
    Ok(())
}
