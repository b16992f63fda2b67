//! Changing the set of splats, and saving it.

use std::collections::BTreeMap;

use anyhow::Result;
use cubestep::packed::{Attribute, Column, Layout, Rows, Settings};
use cubestep::{AdamW, Buffer, Device, Optimizer, Options, PackedAdam};

use super::scene::{ARRAYS, MIXED, Scene};
use super::smallest;
use crate::compare::{equal, refused, same_bits};
use crate::oracle::Packed;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    rows_are_kept_reordered_cloned_and_appended,
    a_scene_can_be_emptied_and_refilled,
    an_index_out_of_range_changes_nothing,
    resetting_a_column_leaves_the_others,
    a_densified_scene_resumes_with_the_same_bits,
    a_scene_refuses_a_file_that_does_not_fit,
    the_stored_file_of_version_1_opens,
];

/// Keeps and clones rows all over the scene, in the optimizer and in the oracle.
fn densify(scene: &mut Scene, device: &Device) -> Result<()> {
    let rows = scene.want.len() as u32;
    let (kept, parents): (Vec<_>, Vec<_>) =
        ((0..rows).rev().step_by(2).chain([0, 0]).collect(), (0..rows).step_by(3).collect());
    let numbers = Buffer::from_slice(device, &[&kept[..], &parents].concat())?;
    let first = numbers.slice(..kept.len())?;
    let second = numbers.slice(kept.len()..)?;
    scene.adam.densify(&[Rows::Keep(&first), Rows::Zeros(3), Rows::Spawn(&second), Rows::All])?;

    let old = std::mem::take(&mut scene.want);
    scene.want.extend(kept.iter().map(|&row| old[row as usize].clone()));
    scene.want.extend(vec![vec![[0.0; 3]; scene.columns.len()]; 3]);
    scene.want.extend(
        parents
            .iter()
            .map(|&row| old[row as usize].iter().map(|element| [element[0], 0.0, 0.0]).collect()),
    );
    scene.want.extend(old);
    equal("the number of rows", scene.adam.rows(), scene.want.len())
}

fn rows_are_kept_reordered_cloned_and_appended(device: &Device) -> Result<()> {
    // On the smallest device, rows move between buffers, and the scene grows into more of them.
    for (device, rows, adopted) in [(device.clone(), 700, true), (smallest(device)?, 4000, false)] {
        let mut callers = Vec::new();
        let mut scene = Scene::new(&device, Packed::DEFAULT, &MIXED, rows, |(weights, count)| {
            let buffers = adopted.then(|| {
                anyhow::Ok([
                    Buffer::from_slice(&device, weights)?,
                    Buffer::zeros(&device, 2 * count)?,
                ])
            });
            let buffers = buffers.transpose()?;
            callers.extend(buffers.iter().flatten().cloned());
            Ok(buffers)
        })?;
        scene.steps(2)?;
        let old = || callers.iter().map(Buffer::read).collect::<cubestep::Result<Vec<Vec<f32>>>>();
        let before = old()?.concat();
        densify(&mut scene, &device)?;
        scene.check()?;
        scene.steps(1)?;
        scene.check()?;
        same_bits("the old buffers", &old()?.concat(), &before)?;
    }
    Ok(())
}

fn a_scene_can_be_emptied_and_refilled(device: &Device) -> Result<()> {
    let mut scene = Scene::owned(device, &MIXED, 9)?;
    scene.steps(1)?;
    scene.adam.densify(&[])?;
    scene.adam.densify(&[
        Rows::All,
        Rows::Keep(&Buffer::from_slice::<u32>(device, &[])?),
        Rows::Zeros(4),
    ])?;
    scene.want = vec![vec![[0.0; 3]; 11]; 4];
    scene.steps(1)?;
    scene.check()
}

fn an_index_out_of_range_changes_nothing(device: &Device) -> Result<()> {
    let mut scene = Scene::owned(device, &MIXED, 9)?;
    scene.steps(1)?;
    let before = scene.snapshot()?;
    let numbers = Buffer::from_slice(device, &[8u32, 9])?;
    refused(
        scene.adam.densify(&[Rows::All, Rows::Spawn(&numbers)]),
        "densify: item 1 of the list of rows is 9.0, but must be below 9",
    )?;
    refused(
        scene.adam.densify(&[Rows::Keep(&Buffer::zeros(device, 2)?)]),
        "the list of rows holds f32, not u32",
    )?;
    refused(scene.adam.densify(&[Rows::All, Rows::Zeros(usize::MAX)]), "the number of rows is")?;
    refused(scene.adam.reset_moments(11..12), "11..12 is not within 0..11")?;
    same_bits("the scene", &scene.snapshot()?, &before)
}

fn resetting_a_column_leaves_the_others(device: &Device) -> Result<()> {
    let mut scene = Scene::owned(&smallest(device)?, &MIXED, 5000)?;
    for columns in [3..4, 1..2, 5..8] {
        scene.steps(1)?;
        scene.adam.reset_moments(columns.clone())?;
        scene
            .want
            .iter_mut()
            .flat_map(|row| &mut row[columns.clone()])
            .for_each(|element| element[1..].fill(0.0));
        scene.check()?;
    }
    Ok(())
}

fn a_densified_scene_resumes_with_the_same_bits(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let metadata = BTreeMap::from([("camera".into(), "7".into())]);
    let mut scene = Scene::new(
        device,
        Packed { eps: 1e-15, huge: f64::INFINITY, ..Packed::DEFAULT },
        &MIXED,
        2000,
        |_| Ok(None),
    )?;
    scene.steps(2)?;
    densify(&mut scene, device)?;
    scene.adam.set_lr(0..3, 0.1 / 3.0)?;
    scene.adam.save(&file, &metadata)?;

    // By way of a scene with no rows, in another order, other layouts and other buffers.
    let others = MIXED
        .iter()
        .rev()
        .map(|&(name, columns, _)| Attribute::owned(name, columns, Layout::ColumnMajor, &[]));
    let mut between = PackedAdam::new(&smallest(device)?, &Settings::new(), 0, others)?;
    equal("the metadata", &between.load(&file)?, &metadata)?;
    between.save(&file, &metadata)?;

    let mut resumed = Scene::owned(device, &MIXED, 3)?;
    resumed.adam.load(&file)?;
    (resumed.want, resumed.steps) = (scene.want.clone(), scene.steps);
    scene.steps(2)?;
    resumed.steps(2)?;
    same_bits("the scene", &resumed.snapshot()?, &scene.snapshot()?)
}

fn a_scene_refuses_a_file_that_does_not_fit(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let adopting = |rows| {
        Scene::new(device, Packed::DEFAULT, &MIXED, rows, |(weights, count)| {
            Ok(Some([Buffer::from_slice(device, weights)?, Buffer::zeros(device, 2 * count)?]))
        })
    };
    let mut saved = adopting(9)?;
    saved.steps(1)?;
    saved.adam.save(&file, &BTreeMap::new())?;
    for (mut scene, message) in [
        (adopting(8)?, "the file's tensor \"position\" has 27 elements, the optimizer's has 24"),
        (Scene::owned(device, &MIXED[..3], 9)?, "the file's tensor \"colour\" is not expected"),
    ] {
        refused(scene.adam.load(&file), message)?;
        scene.check()?;
    }
    let mut optimizer = Optimizer::new(device, AdamW::new(), Options::new())?;
    refused(optimizer.load(&file), "is \"packed_adam\", not \"adamw\"")?;

    // The caller's own pairs are filled in place.
    let mut fitting = adopting(9)?;
    let pairs = fitting.adam.moments("scale")?.clone();
    fitting.adam.load(&file)?;
    same_bits("the pairs", &pairs.read()?, &saved.adam.moments("scale")?.read()?)
}

fn the_stored_file_of_version_1_opens(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, include_bytes!("../../checkpoints/packed-v1.safetensors"))?;
    let mut adam = PackedAdam::new(
        device,
        &Settings::new(),
        0,
        [Attribute::owned("xy", 2, Layout::ColumnMajor, &[])],
    )?;
    adam.load(&file)?;
    let columns = [Column::new().lr(0.5), Column::new().grad_clip(None).min(Some(0.0)).max(None)];
    equal("the scene", (adam.rows(), adam.step_count(), adam.columns()), (3, 40, &columns[..]))?;
    for (array, scale) in ARRAYS.into_iter().zip([1.0, -0.5, 0.25]) {
        same_bits(
            array,
            &adam.read("xy", array)?,
            &[1.0, 3.0, 5.0, 2.0, 4.0, 6.0].map(|x| x * scale),
        )?;
    }
    Ok(())
}
