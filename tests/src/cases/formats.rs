//! Checksums, shapes, the compact form, readers and writers, and the options of a load.

use std::fs;
use std::io::{Cursor, Seek, SeekFrom};

use anyhow::{Context, Result, ensure};
use cubestep::packed::{Attribute, Column, Layout, Settings};
use cubestep::{
    Adam, AdamW, Buffer, Checkpoint, DType, Device, LoadOptions, LossScale, Optimizer, Options,
    PackedAdam, Parameter, SaveOptions, ShareSet, TILE,
};
use safetensors::SafeTensors;

use super::choices::{CHOICES, LEAST, LENGTHS, PLAIN, for_each};
use super::model::{adamw_on, same_state, snapshot};
use super::smallest;
use crate::compare::{equal, expect, refused, same_bits};
use crate::data::uniform;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    a_flipped_bit_names_its_tensor_and_changes_nothing,
    another_shape_is_refused,
    a_compact_file_is_as_small_as_the_state_and_resumes_with_its_bits,
    a_compact_file_loads_as_the_portable_one_does,
    compact_shares_load_into_any_number_of_shards,
    a_checkpoint_can_lie_within_a_stream,
    a_checkpoint_is_listed_with_no_device,
    fine_tuning_loads_what_fits_and_reports_the_rest,
    a_load_can_leave_the_weights_alone,
    a_scene_gets_checksums_shapes_and_options,
    a_mutated_header_gives_an_error_or_the_right_state,
];

fn compact() -> SaveOptions {
    SaveOptions::new().compact()
}

fn load(optimizer: &mut Optimizer, bytes: &[u8]) -> cubestep::Result<cubestep::checkpoint::Loaded> {
    optimizer.restore(&mut Checkpoint::from_bytes(bytes)?, &LoadOptions::new())
}

fn a_flipped_bit_names_its_tensor_and_changes_nothing(device: &Device) -> Result<()> {
    let mut saved = LEAST.build(device, Options::new(), &[5, 9001])?;
    let mut other = LEAST.build(device, Options::new(), &[5, 9001])?;
    LEAST.train(&mut saved, 0..2)?;
    let before = snapshot(&other)?;
    for form in [SaveOptions::new(), compact()] {
        let bytes = saved.to_bytes(&form)?;
        let (length, header) = SafeTensors::read_metadata(&bytes)?;
        for (key, info) in header.tensors() {
            let (tensor, array) = key.split_once('/').context("a key has no slash")?;
            let mut damaged = bytes.clone();
            damaged[8
                + length
                + if array == "step" { info.data_offsets.0 } else { info.data_offsets.1 - 1 }] ^= 1;
            refused(
                load(&mut other, &damaged),
                &format!("{array} of tensor {tensor:?} is damaged"),
            )?;
            refused(Checkpoint::from_bytes(&damaged)?.verify(), "is damaged")?;
        }
    }
    same_bits("the state", &snapshot(&other)?, &before)
}

fn another_shape_is_refused(device: &Device) -> Result<()> {
    let build = |tensor| adamw_on(device, Options::new(), [tensor]);
    let flat = Parameter::zeros("w", 15);
    let bytes = build(flat.clone().shape(&[5, 3]))?.to_bytes(&SaveOptions::new())?;
    let message = "the shape of the file's tensor \"w\" is [5, 3], not [3, 5]";
    refused(load(&mut build(flat.clone().shape(&[3, 5]))?, &bytes), message)?;
    // A shape that only one side knows cannot differ.
    load(&mut build(flat.clone())?, &bytes)?;
    load(&mut build(flat.clone().shape(&[3, 5]))?, &build(flat)?.to_bytes(&SaveOptions::new())?)?;
    Ok(())
}

fn a_compact_file_is_as_small_as_the_state_and_resumes_with_its_bits(
    device: &Device,
) -> Result<()> {
    let lengths = [&LENGTHS[..], &[300 * TILE + 1]].concat();
    for_each(|choice| {
        let mut straight = choice.build(device, Options::new(), &lengths)?;
        let mut resumed = choice.build(device, Options::new(), &lengths)?;
        choice.train(&mut straight, 0..1)?;
        let bytes = straight.to_bytes(&compact())?;
        let ratio = bytes.len() as f64 / straight.footprint().total() as f64;
        ensure!((0.98..1.02).contains(&ratio), "the file is {ratio} times the state");
        load(&mut resumed, &bytes)?;
        choice.train(&mut straight, 1..2)?;
        choice.train(&mut resumed, 1..2)?;
        same_state(&resumed, &straight)
    })
}

fn a_compact_file_loads_as_the_portable_one_does(device: &Device) -> Result<()> {
    let small = smallest(device)?;
    let lengths = [9 * TILE + 5, 3];
    for_each(|from| {
        let mut saved = from.build(device, Options::new(), &lengths)?;
        from.train(&mut saved, 0..2)?;
        let files = [saved.to_bytes(&SaveOptions::new())?, saved.to_bytes(&compact())?];
        for to in CHOICES.into_iter().chain([PLAIN]) {
            let mut want = to.build(device, Options::new(), &lengths)?;
            let mut got = to.build(&small, Options::new(), &lengths)?;
            load(&mut want, &files[0])?;
            load(&mut got, &files[1])?;
            same_state(&got, &want).with_context(|| format!("into {to:?}"))?;
        }
        // The file does not depend on how the device cuts the tensors.
        let mut in_parts = from.build(&small, Options::new(), &lengths)?;
        load(&mut in_parts, &files[1])?;
        equal("whether the files are the same", in_parts.to_bytes(&compact())? == files[1], true)
    })
}

fn compact_shares_load_into_any_number_of_shards(device: &Device) -> Result<()> {
    let total = 5 * TILE + 77;
    for_each(|choice| {
        let shard = |range: std::ops::Range<usize>| -> Result<_> {
            let mut optimizer = choice.empty(device, Options::new())?;
            let values = &uniform(0, total)[range.clone()];
            optimizer.add([Parameter::owned("t0", values)
                .dtype(choice.weights)
                .range_of(range.start, total)])?;
            Ok(optimizer)
        };
        let folder = tempfile::tempdir()?;
        let mut whole = shard(0..total)?;
        let set = ShareSet::new(folder.path(), 1, 3);
        choice.train(&mut whole, 0..2)?;
        for (share, range) in
            [0..2 * TILE, 2 * TILE..2 * TILE, 2 * TILE..total].into_iter().enumerate()
        {
            let mut own = shard(range)?;
            choice.train(&mut own, 0..2)?;
            // The shares of a set need not have one form.
            own.save_share_with(
                &set,
                share,
                &if share == 0 { SaveOptions::new() } else { compact() },
            )?;
        }
        set.commit()?;
        [0..total, TILE..3 * TILE, 5 * TILE..total].into_iter().try_for_each(|range| {
            let mut own = shard(range.clone())?;
            own.load(&folder)?;
            ["weights", "exp_avg", "exp_avg_sq"].into_iter().try_for_each(|array| {
                same_bits(
                    array,
                    &own.read("t0", array, ..)?,
                    &whole.read("t0", array, range.clone())?,
                )
            })
        })
    })
}

fn a_checkpoint_can_lie_within_a_stream(device: &Device) -> Result<()> {
    let mut saved = PLAIN.build(device, Options::new(), &[5])?;
    let mut loaded = PLAIN.build(device, Options::new(), &[5])?;
    PLAIN.train(&mut saved, 0..1)?;
    let mut stream = Cursor::new(b"odd".to_vec());
    stream.seek(SeekFrom::End(0))?;
    saved.save_to(&mut stream, &SaveOptions::new())?;
    ensure!(stream.position() == stream.get_ref().len() as u64, "the writer is not at its end");
    stream.set_position(3);
    loaded.restore(&mut Checkpoint::from_reader(&mut stream)?, &LoadOptions::new())?;
    same_state(&loaded, &saved)?;

    refused(saved.save_to(Cursor::new([0; 100]), &SaveOptions::new()), "save: \"the writer\"")?;
    let file = tempfile::NamedTempFile::new()?;
    refused(
        saved.save_to(fs::File::options().append(true).open(&file)?, &SaveOptions::new()),
        "it appends",
    )
}

/// A body in the default group and a head in its own, after one step.
fn pretrained(device: &Device) -> Result<Optimizer> {
    let mut optimizer = Optimizer::new(
        device,
        AdamW::new().lr(0.5),
        Options::new().loss_scale(LossScale::Dynamic),
    )?;
    optimizer.add_group("heads", Adam::new())?;
    optimizer.add([
        Parameter::owned("body", &[1.0; 6]).shape(&[2, 3]),
        Parameter::zeros("old head", 2).group("heads"),
    ])?;
    optimizer.step([Some(&Buffer::filled(device, 6, 65_536.0f32)?), None])?;
    Ok(optimizer)
}

fn a_checkpoint_is_listed_with_no_device(device: &Device) -> Result<()> {
    let bytes = pretrained(device)?.to_bytes(&compact().metadata("epoch", "3"))?;
    let checkpoint = Checkpoint::from_bytes(&bytes)?;
    let tensors = checkpoint.tensors().iter().map(|tensor| {
        (&*tensor.name, &*tensor.group, tensor.len, tensor.shape.clone(), tensor.step)
    });
    equal(
        "the tensors",
        tensors.collect(),
        vec![("body", "default", 6, Some(vec![2, 3]), 1), ("old head", "heads", 2, None, 0)],
    )?;
    equal(
        "the arrays",
        checkpoint.tensors()[0].arrays.join(" "),
        "exp_avg exp_avg_sq weights".into(),
    )?;
    let groups = checkpoint.groups().iter().map(|group| (&*group.name, &*group.rule));
    equal("the groups", groups.collect(), vec![("default", "adamw"), ("heads", "adam")])?;
    equal(
        "the settings",
        serde_json::from_str(&checkpoint.groups()[0].settings)?,
        AdamW::new().lr(0.5),
    )?;
    equal(
        "the version and the epoch",
        (checkpoint.version(), &*checkpoint.metadata()["epoch"]),
        (2, "3"),
    )
}

fn fine_tuning_loads_what_fits_and_reports_the_rest(device: &Device) -> Result<()> {
    let source = pretrained(device)?;
    let bytes = source.to_bytes(&SaveOptions::new())?;
    let mut checkpoint = Checkpoint::from_bytes(&bytes)?;
    let mut tuned = adamw_on(
        device,
        Options::new(),
        [Parameter::zeros("model.body", 6), Parameter::owned("head", &[7.0])],
    )?;
    tuned.add_group("unused", Adam::new())?;
    tuned.set_step_count("head", 5)?;

    let renamed = LoadOptions::new().rename(|name| format!("model.{name}"));
    refused(
        tuned.restore(&mut checkpoint, &renamed.clone().allow_extra()),
        "the file's tensor \"head\" is missing",
    )?;
    refused(
        tuned.restore(&mut checkpoint, &renamed.clone().allow_missing()),
        "the file's group \"heads\" is not expected",
    )?;
    let lenient = renamed.allow_missing().allow_extra();
    refused(
        tuned.restore(&mut checkpoint, &lenient.clone().rename(|_| "head".into())),
        "after renaming",
    )?;
    let as_head = lenient.clone().keep_settings().rename(|name| name.replace("old head", "two"));
    refused(
        adamw_on(device, Options::new(), [Parameter::zeros("two", 2)])?
            .restore(&mut checkpoint, &as_head),
        "is \"adam\", not \"adamw\"",
    )?;

    for (options, lr) in [(lenient.clone().keep_settings(), 1e-3), (lenient, 0.5)] {
        let loaded = tuned.restore(&mut checkpoint, &options)?;
        equal(
            "what differs",
            (loaded.missing, loaded.extra),
            (vec!["head".into()], vec!["old head".into()]),
        )?;
        equal("the rate", tuned.lr(Optimizer::DEFAULT_GROUP)?, lr)?;
        same_bits(
            "the body",
            &tuned.read("model.body", "exp_avg", ..)?,
            &source.read("body", "exp_avg", ..)?,
        )?;
        same_bits("the head", &tuned.read("head", "weights", ..)?, &[7.0])?;
        equal(
            "the step counts",
            (tuned.step_count("model.body")?, tuned.step_count("head")?),
            (1, 5),
        )?;
    }
    Ok(())
}

fn a_load_can_leave_the_weights_alone(device: &Device) -> Result<()> {
    let adopted = Buffer::from_f32(device, DType::Bf16, &[0.0; 2])?;
    let tensors = [Parameter::zeros("w", 2).dtype(DType::Bf16), Parameter::adopted("w", &adopted)];
    for (from, to) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let mut saved = adamw_on(device, Options::new(), [tensors[from].clone()])?;
        saved.step([&Buffer::filled(device, 2, 1.0f32)?])?;
        let bytes = saved.to_bytes(&compact())?;
        let mut loaded = adamw_on(device, Options::new(), [tensors[to].clone()])?;
        loaded.write("w", "weights", 0, &[3.001, 4.0])?;
        loaded.restore(&mut Checkpoint::from_bytes(&bytes)?, &LoadOptions::new().keep_weights())?;
        same_bits("the weights", &loaded.read("w", "weights", ..)?, &[3.001, 4.0])?;
        same_bits("the state", &loaded.read("w", "exp_avg", ..)?, &[0.1; 2])?;
    }
    Ok(())
}

fn a_scene_gets_checksums_shapes_and_options(device: &Device) -> Result<()> {
    let scene = |lr, attributes: &[(&str, usize)], rows| -> Result<_> {
        let values = uniform(rows as u64, 6 * rows);
        let attributes = attributes.iter().map(|&(name, width)| {
            Attribute::owned(name, width, Layout::RowMajor, &values[..rows * width])
        });
        Ok(PackedAdam::new(
            device,
            &Settings::new().columns(0..1, Column::new().lr(lr)),
            rows,
            attributes,
        )?)
    };
    let mut saved = scene(0.5, &[("xyz", 3), ("alpha", 1)], 4)?;
    saved.step(&[Buffer::filled(device, 12, 1.0f32)?, Buffer::zeros(device, 4)?], None)?;
    let mut bytes = saved.to_bytes(&compact())?;
    let mut checkpoint = Checkpoint::from_bytes(&bytes)?;
    equal("the shape", checkpoint.tensors()[0].shape.clone(), Some(vec![4, 3]))?;

    let options = LoadOptions::new()
        .keep_settings()
        .allow_extra()
        .allow_missing()
        .rename(|name| name.replace("xyz", "means"));
    refused(
        scene(0.1, &[("means", 2), ("new", 1)], 6)?.restore(&mut checkpoint, &options),
        "is [4, 3], not [6, 2]",
    )?;
    let mut tuned = scene(0.1, &[("means", 3), ("new", 1)], 4)?;
    let loaded = tuned.restore(&mut checkpoint, &options)?;
    equal(
        "what differs",
        (loaded.missing, loaded.extra),
        (vec!["new".into()], vec!["alpha".into()]),
    )?;
    equal("the rate and the count", (tuned.columns()[0].lr, tuned.step_count()), (0.1, 1))?;
    same_bits("the state", &tuned.read("means", "exp_avg")?, &saved.read("xyz", "exp_avg")?)?;

    drop(checkpoint);
    *bytes.last_mut().context("the file is empty")? ^= 1;
    refused(
        saved.restore(&mut Checkpoint::from_bytes(&bytes)?, &LoadOptions::new()),
        "exp_avg_sq of tensor \"alpha\" is damaged",
    )
}

/// `bytes` with one seeded change among their first `reach`.
fn mutated(rng: &mut fastrand::Rng, bytes: &[u8], reach: usize) -> Vec<u8> {
    const NUMBERS: [&str; 6] = ["0", "-1", "4097", "1e400", "4294967296", "18446744073709551615"];
    let mut bytes = bytes.to_vec();
    let at = rng.usize(..reach);
    let before = bytes.len();
    match rng.u8(..6) {
        0 | 1 => bytes[at] ^= 1 << rng.u8(..8),
        2 => bytes.truncate(rng.usize(..before)),
        3 => drop(bytes.drain(at..reach.min(at + rng.usize(1..40)))),
        4 => bytes.copy_within(at..reach.min(at + 12), rng.usize(..reach - 12)),
        _ => {
            let start = (at..reach).find(|&index| bytes[index].is_ascii_digit()).unwrap_or(at);
            let end = (start..reach).find(|&index| !bytes[index].is_ascii_digit()).unwrap_or(reach);
            bytes.splice(start..end, NUMBERS[rng.usize(..NUMBERS.len())].bytes());
        }
    }
    // A header that has changed its length mostly says so, so that the mutation gets past that check.
    if reach < before && bytes.len() >= 8 && bytes.len() != before && rng.u8(..4) > 0 {
        let length = (reach - 8 + bytes.len()).wrapping_sub(before) as u64;
        bytes[..8].copy_from_slice(&length.to_le_bytes());
    }
    bytes
}

fn a_mutated_header_gives_an_error_or_the_right_state(device: &Device) -> Result<()> {
    let options = Options::new().loss_scale(LossScale::Dynamic);
    let mut saved = LEAST.build(device, options, &[1030, 0, 3])?;
    let mut loaded = LEAST.build(device, options, &[1030, 0, 3])?;
    LEAST.train(&mut saved, 0..2)?;
    let folder = tempfile::tempdir()?;
    let mut rng = fastrand::Rng::with_seed(0);
    let form = compact().metadata("epoch", "3");
    // Two headers can give a block the same numbers, so states are compared in f32.
    let plain = SaveOptions::new().metadata("epoch", "3");
    let blank = loaded.to_bytes(&form)?;
    let want = saved.to_bytes(&plain)?;
    let set = ShareSet::new(folder.path(), 7, 1);
    saved.save_share_with(&set, 0, &form)?;
    set.commit()?;

    let mut judge =
        |outcome: &dyn Fn(&mut Optimizer) -> cubestep::Result<cubestep::checkpoint::Loaded>,
         shown: &[u8]|
         -> Result<bool> {
            let Ok(found) = outcome(&mut loaded) else { return Ok(false) };
            let is_right = loaded.to_bytes(&plain)? == want
                && found.metadata == [("epoch".into(), "3".into())].into();
            expect(is_right, || {
                format!(
                    "this loaded as another state: {}",
                    String::from_utf8_lossy(&shown[..shown.len().min(2000)])
                )
            })?;
            load(&mut loaded, &blank)?;
            Ok(true)
        };
    let mut refusals = 0;
    for file in [want.clone(), saved.to_bytes(&form)?] {
        let reach = 8 + SafeTensors::read_metadata(&file)?.0;
        for _ in 0..4000 {
            let bytes = mutated(&mut rng, &file, reach);
            refusals += usize::from(!judge(&|optimizer| load(optimizer, &bytes), &bytes)?);
        }
    }
    let path = folder.path().join("index.json");
    let strict = LoadOptions::new();
    let index = fs::read(&path)?;
    for _ in 0..300 {
        let bytes = mutated(&mut rng, &index, index.len());
        fs::write(&path, &bytes)?;
        refusals += usize::from(!judge(
            &|optimizer| optimizer.restore(&mut Checkpoint::open(&folder)?, &strict),
            &bytes,
        )?);
    }
    ensure!(refusals > 7000, "only {refusals} mutations were refused");
    equal("whether the refusals left the optimizer alone", loaded.to_bytes(&form)? == blank, true)
}
