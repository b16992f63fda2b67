//! The async forms, and the calls that must never wait.

use std::task::{Context, Waker};

use anyhow::Result;
use cubestep::packed::{Attribute, Layout, Rows, Settings};
use cubestep::{
    Buffer, Checkpoint, DType, Device, LoadOptions, LossScale, MomentType, Optimizer, Options,
    PackedAdam, Parameter, Precision, SaveOptions, TILE,
};

use super::model::{adamw_on, same_state};
use crate::compare::{equal, same_bits};
use crate::data::uniform;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    a_run_resumes_from_bytes_through_the_async_forms,
    a_read_that_is_dropped_spoils_no_later_read,
    a_write_to_part_of_a_block_gives_the_bits_of_a_whole_write,
];

/// Runs a future that a multi-threaded executor would take.
fn finish<T>(future: impl Future<Output = T> + Send) -> T {
    #[cfg(target_family = "wasm")]
    return crate::browser::without_blocking(|| crate::browser::block_on(future));
    #[cfg(not(target_family = "wasm"))]
    cubecl::future::block_on(future)
}

fn in_8_bits(device: &Device, len: usize) -> Result<Optimizer> {
    let precision = Precision::new().moments(MomentType::Block8).f32_below(0);
    let options =
        Options::new().precision(precision).max_grad_norm(1.0).loss_scale(LossScale::Dynamic);
    adamw_on(device, options, [Parameter::owned("w", &uniform(0, len)).dtype(DType::Bf16)])
}

fn scene(device: &Device) -> Result<PackedAdam> {
    let attribute = Attribute::owned("a", 2, Layout::RowMajor, &[1.0, 2.0, 3.0, 4.0]);
    Ok(PackedAdam::new(device, &Settings::plain(0.5), 2, [attribute])?)
}

/// Steps, writes and densifications of every kind that needs more than a plain copy.
pub(crate) fn work_that_never_waits(device: &Device) -> Result<()> {
    Buffer::from_f32(device, DType::F16, &[1.0; 7])?.slice(1..5)?.write_f32(&[2.0; 4])?;
    let mut optimizer = in_8_bits(device, 5001)?;
    let grad = Buffer::zeros(device, 5001)?;
    optimizer.step([&grad])?;
    let recording = optimizer.record([&grad])?;
    optimizer.replay(&recording)?;
    ["weights", "exp_avg"]
        .into_iter()
        .try_for_each(|array| optimizer.write("w", array, 4001, &[0.5; 200]))?;
    optimizer.set_step_count("w", 3)?;
    optimizer.reset_state("w")?;

    let mut scene = scene(device)?;
    let rows = Buffer::from_slice(device, &[1u32, 0])?;
    scene.step([&grad.slice(..4)?], Some(&rows))?;
    scene.write("a", "exp_avg", &[0.0; 4])?;
    scene.reset_moments_where(.., &rows)?;
    scene.densify(&[Rows::All, Rows::Zeros(1)])?;
    Ok(scene.densify_assuming_in_range(&[Rows::Keep(&rows), Rows::Spawn(&rows)])?)
}

fn a_run_resumes_from_bytes_through_the_async_forms(device: &Device) -> Result<()> {
    const LEN: usize = 5001;
    let mut first = in_8_bits(device, LEN)?;
    let mut second = in_8_bits(device, LEN)?;
    let mut first_scene = scene(device)?;
    let mut second_scene = scene(device)?;
    let grad = Buffer::from_slice(device, &uniform(1, LEN))?;
    let (report, weights) = finish(async {
        first.step([&grad])?;
        let summary = first.summary()?;
        let report = first.report_async().await?;
        equal("the norm", summary.wait_async().await?.norm, report.norm)?;
        let bytes = first.to_bytes_async(&SaveOptions::new().compact()).await?;
        second.restore_async(&mut Checkpoint::from_bytes(&bytes)?, &LoadOptions::new()).await?;
        second.sync_async().await?;
        let counts = (second.step_count_async("w").await?, second.skipped_steps_async().await?);
        equal("the counts", counts, (1, 0))?;

        first_scene.step([&Buffer::filled(device, 4, 1.0f32)?], None)?;
        first_scene.densify_async(&[Rows::Keep(&Buffer::from_slice(device, &[1u32])?)]).await?;
        let bytes = first_scene.to_bytes_async(&SaveOptions::new()).await?;
        second_scene
            .restore_async(&mut Checkpoint::from_bytes(&bytes)?, &LoadOptions::new())
            .await?;
        crate::compare::close(
            "the scene",
            &second_scene.read_async("a", "weights").await?,
            &[2.5, 3.5],
            1e-6,
        )?;

        grad.sync_async().await?;
        device.sync_async().await?;
        same_bits("the gradient", &grad.read_async().await?, &grad.read_f32_async().await?)?;
        anyhow::Ok((report, second.read_async("w", "weights", ..).await?))
    })?;
    equal("the report", report, first.report()?)?;
    same_bits("the weights", &weights, &first.read("w", "weights", ..)?)?;
    same_state(&second, &first)
}

fn a_read_that_is_dropped_spoils_no_later_read(device: &Device) -> Result<()> {
    let optimizer = in_8_bits(device, 1)?;
    for seed in 0..8 {
        let dropped = Buffer::filled(device, 3000, 7.0f32)?;
        let values = uniform(seed, 3000);
        let _begun = Box::pin(dropped.read_async::<f32>())
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()));
        drop(optimizer.summary()?);
        same_bits("the next read", &Buffer::from_slice(device, &values)?.read()?, &values)?;
    }
    Ok(())
}

/// The device codes a partial write, and the host codes a whole one.
fn a_write_to_part_of_a_block_gives_the_bits_of_a_whole_write(device: &Device) -> Result<()> {
    const LEN: usize = TILE + 1300;
    let mut partial = in_8_bits(device, LEN)?;
    let mut whole = in_8_bits(device, LEN)?;
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..24 {
        let (array, is_signed) =
            if round % 2 == 0 { ("exp_avg", true) } else { ("exp_avg_sq", false) };
        let binades = [2, 20, 100][round % 3];
        let start = rng.usize(1..LEN);
        let number = |_| {
            // Powers of two are exact on the coarse grid.
            let fraction = if round % 8 < 2 { 1.0 } else { 1.0 + rng.f32() };
            let sign = [0.0, 1.0, 1.0, if is_signed { -1.0 } else { 1.0 }][rng.usize(..4)];
            sign * fraction * 2f32.powi(rng.i32(-binades..binades))
        };
        let values: Vec<_> = (start..LEN.min(start + 2000)).map(number).collect();
        let mut all = partial.read("w", array, ..)?;
        all[start..][..values.len()].copy_from_slice(&values);
        partial.write("w", array, start, &values)?;
        whole.write("w", array, 0, &all)?;
        let tiles = start / TILE * TILE..LEN.min((start + values.len()).next_multiple_of(TILE));
        same_bits(
            array,
            &partial.read("w", array, tiles.clone())?,
            &whole.read("w", array, tiles)?,
        )?;
    }
    Ok(())
}
