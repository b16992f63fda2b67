//! Checkpoints that release 0.1.0 wrote, which `tests/checkpoints/README.md` describes.
//!
//! What they must load as is read with the safetensors library, or is written out here.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cubestep::{AdamW, Buffer, DType, Device, LossScale, Optimizer, Options, Parameter, Sgd, TILE};
use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::choices::LEAST;
use super::pinned::{Digests, numbers};
use crate::compare::{equal, same_bits};
use crate::halves::rounded;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    master_weights_load_as_owned_adopted_and_lent,
    eight_bit_moments_load_as_they_were_and_as_f32,
    a_run_with_eight_bit_moments_resumes_with_the_same_bits,
    a_set_of_shares_loads_whole_and_as_other_shards,
    sgd_with_a_dampening_above_1_opens,
];

/// A file's path and its bytes. They are in the program, which may run where there is no checkout.
macro_rules! stored {
    ($path:literal) => {
        ($path, include_bytes!(concat!("../../checkpoints/", $path)))
    };
}
pub(super) use stored;

pub type File = (&'static str, &'static [u8]);

const MASTERS: File = stored!("masters-v1.safetensors");
const BLOCKS: File = stored!("blocks-v1.safetensors");
const DAMPENING: File = stored!("dampening-v1.safetensors");
const INDEX: File = stored!("shares-v1/index.json");
const SHARES: [File; 3] = [
    stored!("shares-v1/share-0.0123456789abcdef.safetensors"),
    stored!("shares-v1/share-1.0123456789abcdef.safetensors"),
    stored!("shares-v1/share-2.0123456789abcdef.safetensors"),
];

/// Writes `files` to a new folder. The path is that of a single file, or else of the folder.
pub fn on_disk(files: &[File]) -> Result<(TempDir, PathBuf)> {
    let folder = tempfile::tempdir()?;
    let mut path = folder.path().to_owned();
    for (name, bytes) in files {
        let copy = folder.path().join(Path::new(name).file_name().context("there is no name")?);
        fs::write(&copy, bytes)?;
        if files.len() == 1 {
            path = copy;
        }
    }
    Ok((folder, path))
}

/// Loads `files`, and checks the metadata that all of them were saved with.
fn load(optimizer: &mut Optimizer, files: &[File]) -> Result<()> {
    let (_folder, path) = on_disk(files)?;
    equal("the metadata", optimizer.load(path)?, [("release".into(), "0.1.0".into())].into())
}

/// The F32 entry `key` of each of `files`, end to end.
pub fn entry(files: &[File], key: &str) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    for (name, bytes) in files {
        let file = SafeTensors::deserialize(bytes)?;
        let view = file.tensor(key).with_context(|| format!("{key} of {name}"))?;
        values.extend(view.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
    }
    Ok(values)
}

/// The optimizer has these step counts, and its own elements of every array in `files`.
pub fn holds(optimizer: &Optimizer, files: &[File], steps: &[(&str, u32)]) -> Result<()> {
    for key in SafeTensors::deserialize(files[0].1)?.names() {
        let (tensor, array) = key.rsplit_once('/').context("a key has no slash")?;
        if array == "step" {
            let want = steps.iter().find(|(name, _)| *name == tensor).map(|(_, count)| *count);
            equal(key, Some(optimizer.step_count(tensor)?), want)?;
        } else {
            let part = optimizer.parts().iter().find(|part| part.name() == tensor);
            let range = part.with_context(|| format!("{tensor} has no part"))?.range();
            same_bits(key, &optimizer.read(tensor, array, ..)?, &entry(files, key)?[range])?;
        }
    }
    Ok(())
}

/// The dynamic loss scale is this. Its count of clean steps shows only in a checkpoint.
fn has_loss_scale(optimizer: &Optimizer, scale: f32, clean_steps: u32) -> Result<()> {
    same_bits("the loss scale", &optimizer.loss_scale().read()?, &[scale])?;
    let file = tempfile::NamedTempFile::new()?;
    optimizer.save(&file, &BTreeMap::new())?;
    let (_, header) = SafeTensors::read_metadata(&fs::read(&file)?)?;
    let metadata = header.metadata().as_ref().context("there is no metadata")?;
    let manifest: Value = serde_json::from_str(&metadata["cubestep.manifest"])?;
    equal("the clean steps", &manifest["loss_scale"]["clean_steps"], &json!(clean_steps))
}

fn dynamic() -> Options {
    Options::new().loss_scale(LossScale::Dynamic)
}

fn master_weights_load_as_owned_adopted_and_lent(device: &Device) -> Result<()> {
    let mut optimizer = Optimizer::new(device, AdamW::new(), dynamic())?;
    optimizer.add_group("no decay", AdamW::new())?;
    let adopted = Buffer::from_f32(device, DType::F16, &[9.0; 41])?;
    optimizer.add([
        Parameter::zeros("owned", 67).dtype(DType::Bf16),
        Parameter::adopted("adopted", &adopted).group("no decay"),
        Parameter::lent("lent", 29).dtype(DType::Bf16),
        Parameter::lent("idle", 5).dtype(DType::Bf16),
    ])?;
    load(&mut optimizer, &[MASTERS])?;

    holds(&optimizer, &[MASTERS], &[("owned", 3), ("adopted", 3), ("lent", 2), ("idle", 0)])?;
    for (key, buffer) in
        [("owned/weights", optimizer.weights("owned")?), ("adopted/master_weights", &adopted)]
    {
        let want = rounded(buffer.dtype(), &entry(&[MASTERS], key)?);
        same_bits(&format!("the rounding of {key}"), &buffer.read_f32()?, &want)?;
    }
    let rule = AdamW::new().lr(0.003).betas((0.8, 0.95)).eps(1e-6).weight_decay(0.1);
    equal("the default group", optimizer.group(Optimizer::DEFAULT_GROUP)?, &rule)?;
    equal("the other group", optimizer.group("no decay")?, &rule.weight_decay(0.0).maximize(true))?;
    has_loss_scale(&optimizer, 32_768.0, 2)
}

/// The length of each tensor in [`BLOCKS`].
const BLOCKS_LEN: usize = 1101;

fn load_blocks(device: &Device, options: Options, dtype: DType) -> Result<Optimizer> {
    let mut optimizer = Optimizer::new(device, AdamW::new(), options)?;
    optimizer.add_group("sgd", Sgd::new().momentum(0.9))?;
    optimizer.add([
        Parameter::zeros("by adamw", BLOCKS_LEN).dtype(dtype),
        Parameter::zeros("by sgd", BLOCKS_LEN).dtype(dtype).group("sgd"),
    ])?;
    load(&mut optimizer, &[BLOCKS])?;
    Ok(optimizer)
}

/// The options of the run that wrote [`BLOCKS`].
fn eight_bits() -> Options {
    Options::new().seed(7).precision(LEAST.precision())
}

fn eight_bit_moments_load_as_they_were_and_as_f32(device: &Device) -> Result<()> {
    for (options, dtype) in [(eight_bits(), DType::Bf16), (Options::new(), DType::F32)] {
        let optimizer = load_blocks(device, options, dtype)?;
        holds(&optimizer, &[BLOCKS], &[("by adamw", 4), ("by sgd", 3)])?;
        let rule = AdamW::new().lr(0.01).betas((0.5, 0.75)).weight_decay(0.0);
        equal("the default group", optimizer.group(Optimizer::DEFAULT_GROUP)?, &rule)?;
        equal("the other group", optimizer.group("sgd")?, &Sgd::new().lr(0.25).momentum(0.5))?;
    }
    Ok(())
}

/// The digests are those of the run that wrote the file, which went on without loading it. AdamW's weights
/// are left out, since the last bits of its quotient differ between backends.
fn a_run_with_eight_bit_moments_resumes_with_the_same_bits(device: &Device) -> Result<()> {
    let mut optimizer = load_blocks(device, eight_bits(), DType::Bf16)?;
    for seed in 10..13 {
        let grad = Buffer::from_slice(device, &numbers(seed, BLOCKS_LEN, -10, 10))?;
        optimizer.step([&grad, &grad])?;
    }
    let mut digests = Digests::default();
    for (tensor, array) in [
        ("by adamw", "exp_avg"),
        ("by adamw", "exp_avg_sq"),
        ("by sgd", "momentum_buffer"),
        ("by sgd", "weights"),
    ] {
        digests.add(array, &optimizer.read(tensor, array, ..)?);
    }
    digests.are(&[
        0x2054_82e2_5b19_3c9a,
        0xed85_48f3_0463_ed84,
        0x42c4_d137_34e9_2799,
        0x25ba_e141_7d2e_6c18,
    ])
}

fn a_set_of_shares_loads_whole_and_as_other_shards(device: &Device) -> Result<()> {
    let total = TILE + 37;
    for range in [0..total, 0..TILE, TILE..total] {
        let mut optimizer = Optimizer::new(device, AdamW::new(), dynamic())?;
        optimizer.add([
            Parameter::zeros("bias", 11),
            Parameter::zeros("weight", range.len()).range_of(range.start, total),
        ])?;
        load(&mut optimizer, &[&SHARES[..], &[INDEX]].concat())?;
        holds(&optimizer, &SHARES, &[("weight", 3), ("bias", 2)])?;
        let rule = AdamW::new().lr(0.02).betas((0.85, 0.98)).eps(1e-7).weight_decay(0.05);
        equal("the group", optimizer.group(Optimizer::DEFAULT_GROUP)?, &rule)?;
        has_loss_scale(&optimizer, 65_536.0, 3)?;
    }
    Ok(())
}

fn sgd_with_a_dampening_above_1_opens(device: &Device) -> Result<()> {
    let mut optimizer = Optimizer::new(device, Sgd::new().momentum(0.9), Options::new())?;
    optimizer.add([Parameter::zeros("w", 3)])?;
    load(&mut optimizer, &[DAMPENING])?;
    holds(&optimizer, &[DAMPENING], &[("w", 2)])?;
    let rule = Sgd::new().lr(0.25).momentum(0.5).dampening(1.5);
    equal("the group", optimizer.group(Optimizer::DEFAULT_GROUP)?, &rule)?;

    // The file has weights of [0.625, -1.5, 1.5] and a momentum of [-0.5, 2, -8].
    optimizer.step([&Buffer::from_slice(device, &[1.0f32, -2.0, 4.0])?])?;
    same_bits("the momentum", &optimizer.read("w", "momentum_buffer", ..)?, &[-0.75, 2.0, -6.0])?;
    same_bits("the weights", &optimizer.read("w", "weights", ..)?, &[0.8125, -2.0, 3.0])
}
