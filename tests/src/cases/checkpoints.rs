//! Saving and loading.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use cubestep::{Adam, AdamW, Buffer, Device, LossScale, Optimizer, Options, Parameter};
use safetensors::SafeTensors;
use serde_json::{Value, json};

use super::failures::spoil;
use super::model::{Model, default_settings, name, same_state, snapshot, spoiled};
use super::smallest;
use crate::compare::{equal, refused, same_bits};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    resuming_gives_the_bits_of_never_stopping,
    the_stored_file_of_version_1_opens,
    a_file_that_does_not_fit_changes_nothing,
    a_damaged_file_changes_nothing,
    a_failed_save_leaves_the_previous_file,
    any_name_and_metadata_survive,
];

const SIZES: [usize; 4] = [40_001, 0, 5, 4096];

fn options() -> Options {
    Options::new().max_grad_norm(1.0).loss_scale(LossScale::Dynamic)
}

fn no_metadata() -> BTreeMap<String, String> {
    BTreeMap::new()
}

fn resuming_gives_the_bits_of_never_stopping(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("first");
    let copy = folder.path().join("copy");
    let mut model = Model::new(device, options(), &SIZES)?;
    model.optimizer.set_lr(Optimizer::DEFAULT_GROUP, 0.1 / 3.0)?;
    let mut partial = model.grads(1);
    partial[2] = None;
    for grads in [model.grads(0), spoiled(model.grads(0), 0, f32::NAN), partial] {
        model.send(&grads)?;
    }
    model.optimizer.save(&path, &no_metadata())?;

    // By way of an optimizer with other settings, another order and other parts.
    let mut between = Optimizer::new(&smallest(device)?, AdamW::new(), options())?;
    between.add(SIZES.iter().enumerate().rev().map(|(i, &len)| Parameter::zeros(&name(i), len)))?;
    between.load(&path)?;
    between.save(&copy, &no_metadata())?;
    equal("the count of clean steps", &manifest(&copy)?["loss_scale"]["clean_steps"], &json!(1))?;

    let mut resumed = Model::new(device, options(), &SIZES)?;
    resumed.send(&model.grads(9))?;
    resumed.optimizer.load(&copy)?;
    for seed in 2..5 {
        model.send(&model.grads(seed))?;
        resumed.send(&model.grads(seed))?;
    }
    same_state(&resumed.optimizer, &model.optimizer)
}

/// The file's manifest, by the safetensors library alone.
fn manifest(path: &Path) -> Result<Value> {
    let (_, header) = SafeTensors::read_metadata(&fs::read(path)?)?;
    let metadata = header.metadata().as_ref().context("there is no metadata")?;
    Ok(serde_json::from_str(&metadata["cubestep.manifest"])?)
}

fn the_stored_file_of_version_1_opens(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, include_bytes!("../../checkpoints/optimizer-v1.safetensors"))?;
    let mut optimizer = Optimizer::new(device, AdamW::new(), options())?;
    optimizer.add_group("norms", Adam::new().amsgrad(true))?;
    let gain = Buffer::filled(device, 2, 9.0f32)?;
    optimizer.add([
        Parameter::adopted("norm.gain", &gain).group("norms"),
        Parameter::zeros("linear.weight", 3),
    ])?;

    equal("the metadata", optimizer.load(&file)?, [("epoch".into(), "3".into())].into())?;
    let linear = [1.0, -2.0, 0.5, 0.25, -0.5, 0.0, 0.0625, 0.25, 0.0, 7.0];
    let norm = [9.0, 9.0, 1.5, -1.0, 2.0, 1.0, 5.0];
    same_bits("the state", &snapshot(&optimizer)?, &[&linear[..], &norm, &[1024.0]].concat())?;
    same_bits("max_exp_avg_sq", &optimizer.read("norm.gain", "max_exp_avg_sq", ..)?, &[3.0, 1.0])?;
    let default = AdamW::new().lr(3e-4).betas((0.9, 0.95)).weight_decay(0.1);
    equal("the default group", optimizer.group(Optimizer::DEFAULT_GROUP)?, &default)?;
    equal(
        "the other group",
        optimizer.group("norms")?,
        &Adam::new().eps(1e-6).amsgrad(true).maximize(true),
    )
}

/// Loading `path` fails with `message`, and leaves the state and the settings.
fn refuses(optimizer: &mut Optimizer, path: &Path, message: &str) -> Result<()> {
    let settings =
        |optimizer: &Optimizer| optimizer.group::<AdamW>(Optimizer::DEFAULT_GROUP).ok().copied();
    let before = (snapshot(optimizer)?, settings(optimizer));
    refused(optimizer.load(path), message)?;
    same_bits("the state", &snapshot(optimizer)?, &before.0)?;
    equal("the settings", settings(optimizer), before.1)
}

fn saved(device: &Device, path: &Path) -> Result<Model> {
    let mut model = Model::new(device, options(), &[3, 5])?;
    model.send(&model.grads(0))?;
    model.optimizer.save(path, &no_metadata())?;
    Ok(model)
}

fn a_file_that_does_not_fit_changes_nothing(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    saved(device, file.path())?;
    let check = |rule: AdamW, second: &[Parameter], message: &str| {
        let mut optimizer = Optimizer::new(device, rule, options())?;
        if message.contains("other") {
            optimizer.add_group("other", rule)?;
        }
        optimizer.add([Parameter::zeros("t0", 3)].iter().chain(second).cloned())?;
        refuses(&mut optimizer, file.path(), message)
    };
    let rule = AdamW::new();
    let fits = Parameter::zeros("t1", 5);
    check(rule, &[], "load: the file's tensor \"t1\" is not expected")?;
    check(rule, &[fits.clone(), Parameter::zeros("t2", 1)], "the file's tensor \"t2\" is missing")?;
    check(
        rule,
        &[Parameter::zeros("t1", 6)],
        "tensor \"t1\" has 5 elements, the optimizer's has 6",
    )?;
    check(
        rule,
        &[Parameter::adopted("t1", &Buffer::zeros(device, 5)?)],
        "\"t1/weights\" is not expected",
    )?;
    check(rule, &[fits.clone().group("other")], "the file's group \"other\" is missing")?;
    check(rule.amsgrad(true), std::slice::from_ref(&fits), "the state of group \"default\"")?;

    let mut adam = Optimizer::new(device, Adam::new(), options())?;
    adam.add([Parameter::zeros("t0", 3), fits])?;
    refuses(
        &mut adam,
        file.path(),
        "the file's rule for group \"default\" is \"adamw\", not \"adam\"",
    )
}

/// `bytes` with `old` replaced by `new` in the header.
pub fn edited(bytes: &[u8], old: &str, new: &str) -> Result<Vec<u8>> {
    let (length, _) = SafeTensors::read_metadata(bytes)?;
    let header = str::from_utf8(&bytes[8..8 + length])?;
    anyhow::ensure!(header.contains(old), "the header has no {old}");
    let header = header.replacen(old, new, 1);
    Ok([&(header.len() as u64).to_le_bytes(), header.as_bytes(), &bytes[8 + length..]].concat())
}

fn a_damaged_file_changes_nothing(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    saved(device, file.path())?;
    let bytes = fs::read(&file)?;
    let mut optimizer = Model::new(device, options(), &[3, 5])?.optimizer;
    let mut negative_step = bytes.clone();
    negative_step[8 + SafeTensors::read_metadata(&bytes)?.0 + 15] = 0xff;
    let damaged = [
        (vec![], "it is truncated: it has 0 bytes"),
        (bytes[..40].to_vec(), "it is truncated"),
        (bytes[..bytes.len() - 1].to_vec(), "it is truncated"),
        ([&bytes[..], &[0]].concat(), "it has 1 bytes after its end"),
        (
            b"version https://git-lfs.github.com/spec/v1".to_vec(),
            "does not begin as a safetensors file",
        ),
        (
            edited(&bytes, r#"version":"1""#, r#"version":"3""#)?,
            "has format version 3, and this release reads up to 2",
        ),
        (edited(&bytes, "cubestep.version", "format")?, "its metadata has no \"cubestep.version\""),
        (
            edited(&bytes, "t1/exp_avg_sq", "t1/other")?,
            "the file's entry \"t1/exp_avg_sq\" is missing",
        ),
        (edited(&bytes, "F32", "I32")?, "is I32, not F32"),
        (edited(&bytes, r#"lr\":"#, r#"lr\":-"#)?, "lr is -0.01"),
        (
            edited(&bytes, "betas", "gammas")?,
            "the settings of group \"default\": unknown field `gammas`",
        ),
        (edited(&bytes, r#"{\"scale\":"#, r#"{\"scale\":-"#)?, "the file's loss scale"),
        (negative_step, "the step count of \"t1\" is -"),
    ];
    for (contents, message) in damaged {
        fs::write(&file, contents)?;
        refuses(&mut optimizer, file.path(), message)?;
    }
    refuses(&mut optimizer, &file.path().with_extension("absent"), ".absent\": No such file")
}

fn a_failed_save_leaves_the_previous_file(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    let mut model = saved(device, &path)?;
    let before = fs::read(&path)?;
    model.send(&model.grads(1))?;
    refused(
        model.optimizer.save(folder.path().join("absent/file"), &no_metadata()),
        "absent/file",
    )?;
    // The weights cannot be read, which the save finds only after it has written part of its file.
    spoil(model.optimizer.weights("t1")?);
    refused(model.optimizer.save(&path, &no_metadata()), "save: the device reported")?;
    equal("the file", fs::read(&path)?, before)?;
    equal("the number of files", fs::read_dir(&folder)?.count(), 1)
}

fn any_name_and_metadata_survive(device: &Device) -> Result<()> {
    let names = ["", "a", "a/step", "a/exp_avg", "__metadata__", "\"q\"\\\n\0", "häuser 重み"];
    let metadata = names
        .into_iter()
        .chain(["cubestep.version", "user.a"])
        .map(|key| (key.into(), format!("{key}!")));
    let metadata = metadata.collect();
    let file = tempfile::NamedTempFile::new()?;
    let build = |values: &[f32; 7]| -> Result<Optimizer> {
        let mut optimizer = Optimizer::new(device, default_settings(), Options::new())?;
        optimizer.add_group(names[5], AdamW::new())?;
        let tensors = names.iter().zip(values.chunks(1));
        optimizer
            .add(tensors.map(|(name, value)| Parameter::owned(name, value).group(names[5])))?;
        Ok(optimizer)
    };
    let first = build(&[1.0, 2.0, 3.0, f32::NAN, -0.0, f32::INFINITY, 1e-45])?;
    let mut second = build(&[0.0; 7])?;
    first.save(&file, &metadata)?;
    equal("the metadata", second.load(&file)?, metadata)?;
    same_state(&second, &first)
}
