//! Stored checkpoints of version 2, which `tests/checkpoints/README.md` describes.
//!
//! Each has a twin of version 1, saved from the same optimizer, whose f32 entries say what it must load as.

use anyhow::Result;
use cubestep::packed::{Attribute, Layout, Settings};
use cubestep::{
    AdamW, Buffer, Checkpoint, DType, Device, LoadOptions, MomentType, Optimizer, Options,
    PackedAdam, Parameter, Precision, Rounding, Sgd, TILE,
};

use super::choices::LEAST;
use super::stored::{File, entry, holds, on_disk, stored};
use crate::compare::{equal, same_bits};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    eight_bit_codes_on_both_grids_load_as_their_twin,
    bf16_moments_and_master_copies_load_as_their_twin,
    compact_shares_load_as_their_twin,
    a_compact_scene_loads_as_its_twin,
];

fn load(optimizer: &mut Optimizer, files: &[File]) -> Result<()> {
    let (_folder, path) = on_disk(files)?;
    let mut checkpoint = Checkpoint::open(path)?;
    equal("the version", checkpoint.version(), 2)?;
    Ok(optimizer.restore(&mut checkpoint, &LoadOptions::new()).map(drop)?)
}

/// The precision and the type of weights that a file was saved with, and then f32.
fn as_saved_and_as_f32(precision: Precision, dtype: DType) -> [(Options, DType); 2] {
    [(Options::new().precision(precision), dtype), (Options::new(), DType::F32)]
}

fn eight_bit_codes_on_both_grids_load_as_their_twin(device: &Device) -> Result<()> {
    for (options, dtype) in as_saved_and_as_f32(LEAST.precision(), DType::Bf16) {
        let mut optimizer = Optimizer::new(device, AdamW::new(), options)?;
        optimizer.add_group("sgd", Sgd::new().momentum(0.9))?;
        optimizer.add([
            Parameter::zeros("by adamw", 1101).dtype(dtype).shape(&[3, 367]),
            Parameter::zeros("by sgd", 35).dtype(dtype).shape(&[5, 7]).group("sgd"),
        ])?;
        load(&mut optimizer, &[stored!("blocks-v2.safetensors")])?;
        holds(
            &optimizer,
            &[stored!("blocks-v2-twin.safetensors")],
            &[("by adamw", 3), ("by sgd", 3)],
        )?;
    }
    Ok(())
}

fn bf16_moments_and_master_copies_load_as_their_twin(device: &Device) -> Result<()> {
    let precision =
        Precision::new().moments(MomentType::Bf16).rounding(Rounding::MasterWeights).f32_below(0);
    for (options, dtype) in as_saved_and_as_f32(precision, DType::Bf16) {
        let mut optimizer = Optimizer::new(device, AdamW::new().amsgrad(true), options)?;
        let adopted = Buffer::from_f32(device, DType::F16, &[9.0; 41])?;
        optimizer.add([
            Parameter::zeros("owned", 67).dtype(dtype),
            Parameter::adopted("adopted", &adopted),
        ])?;
        load(&mut optimizer, &[stored!("masters-v2.safetensors")])?;
        holds(
            &optimizer,
            &[stored!("masters-v2-twin.safetensors")],
            &[("owned", 3), ("adopted", 3)],
        )?;
    }
    Ok(())
}

fn compact_shares_load_as_their_twin(device: &Device) -> Result<()> {
    const SET: [File; 3] = [
        stored!("shares-v2/index.json"),
        stored!("shares-v2/share-0.0000000000000002.safetensors"),
        stored!("shares-v2/share-1.0000000000000002.safetensors"),
    ];
    const TWINS: [File; 2] = [
        stored!("shares-v2-twin/share-0.0000000000000002.safetensors"),
        stored!("shares-v2-twin/share-1.0000000000000002.safetensors"),
    ];
    let total = TILE + 37;
    for (options, dtype) in as_saved_and_as_f32(LEAST.precision(), DType::F16) {
        for range in [0..total, TILE..total] {
            let mut optimizer = Optimizer::new(device, AdamW::new(), options)?;
            optimizer.add([Parameter::zeros("weight", range.len())
                .range_of(range.start, total)
                .dtype(dtype)])?;
            load(&mut optimizer, &SET)?;
            holds(&optimizer, &TWINS, &[("weight", 3)])?;
        }
    }
    Ok(())
}

fn a_compact_scene_loads_as_its_twin(device: &Device) -> Result<()> {
    let attributes = [
        Attribute::owned("xyz", 3, Layout::RowMajor, &[0.0; 12]),
        Attribute::owned("alpha", 1, Layout::RowMajor, &[0.0; 4]),
    ];
    let mut scene = PackedAdam::new(device, &Settings::new(), 4, attributes)?;
    let (_, bytes): File = stored!("packed-v2.safetensors");
    scene.restore(&mut Checkpoint::from_bytes(bytes)?, &LoadOptions::new())?;
    for name in ["xyz", "alpha"] {
        for array in ["weights", "exp_avg", "exp_avg_sq"] {
            let key = format!("{name}/{array}");
            same_bits(
                &key,
                &scene.read(name, array)?,
                &entry(&[stored!("packed-v2-twin.safetensors")], &key)?,
            )?;
        }
    }
    equal("the rate and the count", (scene.columns()[0].lr, scene.step_count()), (0.5, 1))
}
