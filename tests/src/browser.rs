//! The suite inside a browser.
//!
//! The cases make blocking calls, which the library refuses in a browser. So the page runs each test on a stack that
//! WebAssembly's promise integration can suspend, and lends the library an executor that suspends it. Each blocking
//! call then runs its async form.

#![allow(deprecated, reason = "wasm-bindgen marks promise integration as experimental")]

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use anyhow::{Context as _, Result, ensure};
use cubestep::cubecl::{self, prelude::*};
use cubestep::custom::{Launch, Output};
use cubestep::{
    AdamW, Backend, Buffer, Device, ErrorKind, Optimizer, Options, Parameter, SaveOptions,
};
use wasm_bindgen::prelude::wasm_bindgen;

use crate::compare::{equal, refused};
use crate::suite::{Case, list};
use crate::{cases, programs, vectors};

/// How the names of those cases begin that need files or threads, which a page lacks.
const NEED_A_HOST: &[&str] = &[
    "buffers::buffers_work_in_order_from_other_threads",
    "checkpoints::",
    "densify::a_densified_scene_resumes_with_the_same_bits",
    "densify::a_scene_refuses_a_file_that_does_not_fit",
    "densify::the_stored_file_of_version_1_opens",
    "durability::",
    "formats::a_checkpoint_can_lie_within_a_stream",
    "formats::a_mutated_header_gives_an_error_or_the_right_state",
    "formats::compact_shares_load_into_any_number_of_shards",
    "optimizer::optimizers_on_two_threads_do_not_disturb_each_other",
    "precision::checkpoints_move_between_precisions",
    "precision::each_choice_replays_and_resumes_to_the_bit",
    "precision::the_master_of_the_callers_weights_is_saved",
    "programs::",
    "recording::a_summary_that_is_read_late_is_of_its_own_step",
    "recording::replay_gives_the_bits_of_plain_steps",
    "refusals::one_bad_gradient_refuses_the_whole_step",
    "rules::a_checkpoint_of_one_rule_is_refused_by_another",
    "rules::a_rule_that_does_not_compile_leaves_every_group_as_it_was",
    "rules::a_users_rule_gets_groups_clipping_skipping_graphs_and_checkpoints",
    "saved_state::a_lent_master_never_replaces_weights",
    "saved_state::a_save_follows_links_and_replaces_only_plain_files",
    "saved_state::a_set_that_would_not_load_is_not_committed",
    "saved_state::an_adopted_master_is_saved_as_its_weights_stand",
    "saved_state::an_empty_shard",
    "saved_state::an_open_checkpoint_outlives_a_save",
    "saved_state::any_loss_scale_saves_and_loads",
    "saved_state::recording_beside_a_reading_thread_succeeds",
    "sharding::shares_load_into_other_shards_once_committed",
    "stored::",
    "stored_compact::bf16_moments_and_master_copies_load_as_their_twin",
    "stored_compact::compact_shares_load_as_their_twin",
    "stored_compact::eight_bit_codes_on_both_grids_load_as_their_twin",
];

const CASES: &[Case] = list![
    a_blocking_call_is_an_error_and_changes_nothing,
    no_step_write_or_densification_waits,
    a_kernel_that_the_browser_refuses_is_an_error,
];

#[wasm_bindgen(inline_js = "
    let resolve, isWoken = false;
    export function wake() { isWoken = true; resolve?.(); }
    export async function sleep() {
        if (!isWoken) await new Promise((own) => resolve = own);
        isWoken = false;
    }
")]
extern "C" {
    fn wake();
    #[wasm_bindgen(suspending)]
    fn sleep();
}

struct Sleeper;

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        wake();
    }
}

pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    let waker = Waker::from(Arc::new(Sleeper));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => sleep(),
        }
    }
}

/// Runs `work` with the library as users have it.
pub(crate) fn without_blocking<T>(work: impl FnOnce() -> T) -> T {
    let executor = cubestep::adapter::set_executor(None);
    let output = work();
    cubestep::adapter::set_executor(executor);
    output
}

fn all() -> impl Iterator<Item = &'static Case> {
    cases::all().chain(programs::CASES).chain(CASES)
}

/// The name of each test, and whether a page can run it.
pub fn tests() -> Vec<(String, bool)> {
    let can_run = |name: &str| !NEED_A_HOST.iter().any(|start| name.starts_with(start));
    let cases = all().map(|case| (case.name().into(), can_run(case.name())));
    cases.chain(vectors::built_in().map(|(name, _)| (format!("vectors::{name}"), true))).collect()
}

fn open() -> Result<Device> {
    cubestep::adapter::set_executor(Some(|future: Pin<&mut dyn Future<Output = ()>>| {
        block_on(future)
    }));
    Ok(block_on(Device::open_async(Backend::Wgpu))?)
}

/// Runs one of [`tests`].
pub fn run_test(name: &str) -> Result<()> {
    match vectors::built_in().find(|(own, _)| name.strip_prefix("vectors::") == Some(own)) {
        Some((_, contents)) => run_vector(contents),
        None => {
            (all().find(|case| case.name() == name).context("there is no such test")?.run)(&open()?)
        }
    }
}

/// Runs the vector whose file holds `contents`.
pub fn run_vector(contents: &[u8]) -> Result<()> {
    vectors::run(&open()?, contents)
}

fn a_blocking_call_is_an_error_and_changes_nothing(device: &Device) -> Result<()> {
    let mut optimizer = Optimizer::new(device, AdamW::new(), Options::new())?;
    optimizer.add([Parameter::zeros("w", 1)])?;
    let buffer = Buffer::zeros(device, 1)?;
    let options = SaveOptions::new();
    let before = optimizer.to_bytes(&options)?;
    optimizer.step([&buffer])?;
    let mut checkpoint = cubestep::Checkpoint::from_bytes(&before)?;
    let outcomes = without_blocking(|| {
        [
            Device::best().err(),
            Device::open(Backend::Wgpu).err(),
            device.sync().err(),
            buffer.read::<f32>().err(),
            optimizer.report().err(),
            optimizer.summary().and_then(|summary| summary.wait()).err(),
            optimizer.to_bytes(&options).err(),
            optimizer.save_with("file", &options).err(),
            optimizer.restore(&mut checkpoint, &cubestep::LoadOptions::new()).err(),
            cubestep::sumsq_run(device, &[1.0f32], 1).err(),
        ]
    });
    for (index, error) in outcomes.iter().enumerate() {
        let is_typed =
            error.as_ref().is_some_and(|error| matches!(error.kind(), ErrorKind::WouldBlock));
        ensure!(is_typed, "call {index} gave {error:?}");
    }
    refused(optimizer.load("file"), "file")?;
    equal("the step count", optimizer.step_count("w")?, 1)
}

fn no_step_write_or_densification_waits(device: &Device) -> Result<()> {
    without_blocking(|| cases::waiting::work_that_never_waits(device))?;
    Ok(device.sync()?)
}

/// CubeCL compiles it, but WGSL allows no barrier that only some units reach.
#[cube(launch)]
fn diverge(out: &mut Output<f32>) {
    if UNIT_POS == 0 {
        sync_cube();
    }
    out.write(ABSOLUTE_POS, 1.0);
}

/// It leaves the device unusable, so the page must be loaded again.
fn a_kernel_that_the_browser_refuses_is_an_error(device: &Device) -> Result<()> {
    let out = Buffer::zeros(device, 2)?;
    let mut launch = Launch::new(device, "diverge", [1; 3], [2, 1, 1])?;
    let argument = launch.output("out", &out, 2)?;
    launch.run(|client, cubes, units| diverge::launch(client, cubes, units, argument))?;
    refused(out.read::<f32>(), "the browser refused some work")?;
    refused(out.fill(0.0f32), "the browser refused some work")
}

/// Whether a test has left the device unusable.
pub fn is_spoiled() -> bool {
    open().is_ok_and(|device| device.sync().is_err())
}
