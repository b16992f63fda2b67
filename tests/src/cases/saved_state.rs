//! State that was saved, or that is whole on the device, is never lost or mixed.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use cubestep::{
    AdamW, Buffer, Checkpoint, DType, Device, LoadOptions, LossScale, Optimizer, Options,
    Parameter, SaveOptions, ShareSet, TILE,
};

use super::checkpoints::edited;
use super::failures::spoil;
use super::model::{LENGTHS, Model, adamw_on, same_state};
use crate::compare::{equal, expect, refused, same_bits};
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    a_lent_master_never_replaces_weights,
    an_adopted_master_is_saved_as_its_weights_stand,
    an_empty_shards_step_count_does_not_matter,
    a_set_that_would_not_load_is_not_committed,
    an_open_checkpoint_outlives_a_save,
    any_loss_scale_saves_and_loads,
    the_longest_names_save_and_load,
    a_missing_setting_takes_its_default,
    a_save_follows_links_and_replaces_only_plain_files,
    state_outlives_a_failed_capture,
    settings_and_writes_outlive_a_failed_capture,
    a_run_outlives_a_failed_capture_that_it_had_no_part_in,
    a_callers_capture_can_allocate_large_buffers,
    an_empty_shard_with_no_arrays_has_no_say_in_the_count,
    recording_beside_a_reading_thread_succeeds,
    zero_renews_a_failed_slab,
    a_matrix_loads_transposed_on_request,
];

const NONE: &BTreeMap<String, String> = &BTreeMap::new();
const VALUES: [f32; 4] = [1.0, -2.0, 3.0, 4.0];

fn a_lent_master_never_replaces_weights(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let names = ["trained", "frozen"];
    let bf16 = || Buffer::from_f32(device, DType::Bf16, &VALUES);
    let mut lent = adamw_on(
        device,
        Options::new(),
        names.map(|name| Parameter::lent(name, 4).dtype(DType::Bf16)),
    )?;
    let weights = [bf16()?, bf16()?];
    lent.step_lent([Some((&weights[0], &bf16()?)), None])?;
    lent.save(&file, NONE)?;

    // The caller has set one weight since the step. The others still have their master copy.
    weights[0].slice(..1)?.write_f32(&[7.0])?;
    let mut adopted = adamw_on(
        device,
        Options::new(),
        [0, 1].map(|i| Parameter::adopted(names[i], &weights[i])),
    )?;
    adopted.load(&file)?;
    same_bits("the trained weights", &weights[0].read_f32()?, &[7.0, -2.0, 3.0, 4.0])?;
    same_bits("the frozen weights", &weights[1].read_f32()?, &VALUES)?;
    let master = [&[7.0], &lent.read("trained", "master_weights", 1..)?[..]].concat();
    same_bits("the master copy", &adopted.read("trained", "weights", ..)?, &master)?;

    // The first release did not mark a lent master, and wrote zeros for one that never had a gradient.
    let unmarked = edited(&fs::read(&file)?, "cubestep.checksums", "unchecked")?;
    let holder = r#",\"holder\":\"lent\""#;
    fs::write(&file, edited(&edited(&unmarked, holder, "")?, holder, "")?)?;
    adopted.load(&file)?;
    same_bits("the frozen weights", &adopted.read("frozen", "weights", ..)?, &VALUES)?;
    same_bits("the trained weights", &weights[0].read_f32()?, &VALUES)
}

fn an_adopted_master_is_saved_as_its_weights_stand(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let weights = Buffer::from_f32(device, DType::Bf16, &VALUES)?;
    let mut optimizer = adamw_on(device, Options::new(), [Parameter::adopted("w", &weights)])?;
    for values in [VALUES, [0.0; 4]] {
        weights.write_f32(&values)?;
        optimizer.save(&file, NONE)?;
        weights.write_f32(&[9.0; 4])?;
        optimizer.load(&file)?;
        same_bits("the weights", &weights.read_f32()?, &values)?;
    }
    Ok(())
}

/// An optimizer with the tiles `tiles` of a tensor of two, and with all of a bias or none of it.
fn shard(device: &Device, tiles: std::ops::Range<usize>, has_bias: bool) -> Result<Optimizer> {
    let big = Parameter::zeros("big", tiles.len() * TILE).range_of(tiles.start * TILE, 2 * TILE);
    let bias = if has_bias {
        Parameter::zeros("bias", 10)
    } else {
        Parameter::zeros("bias", 0).range_of(10, 10)
    };
    adamw_on(device, Options::new(), [big, bias])
}

fn an_empty_shards_step_count_does_not_matter(device: &Device) -> Result<()> {
    let big = Buffer::filled(device, TILE, 1.0f32)?;
    let bias = Buffer::filled(device, 10, 1.0f32)?;
    for holder in 0..2 {
        let folder = tempfile::tempdir()?;
        let set = ShareSet::new(folder.path(), 1, 2);
        for share in 0..2 {
            let mut own = shard(device, share..share + 1, share == holder)?;
            own.set_step_count("bias", if share == holder { 0 } else { 9 })?;
            own.step([Some(&big), (share == holder).then_some(&bias)])?;
            own.save_share(&set, share, NONE)?;
        }
        set.commit()?;
        for mut loaded in [shard(device, 0..2, true)?, shard(device, 1..2, false)?] {
            loaded.load(&folder)?;
            equal("the step count", loaded.step_count("bias")?, 1)?;
        }
    }
    Ok(())
}

fn a_set_that_would_not_load_is_not_committed(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let commit = |id, second: Optimizer| -> Result<_> {
        let set = ShareSet::new(folder.path(), id, 2);
        shard(device, 0..1, true)?.save_share(&set, 0, NONE)?;
        second.save_share(&set, 1, NONE)?;
        Ok(set.commit())
    };
    commit(0, shard(device, 1..2, false)?)??;
    let mut other_rate = shard(device, 1..2, false)?;
    other_rate.set_lr(Optimizer::DEFAULT_GROUP, 0.5)?;
    let mut further = shard(device, 1..2, false)?;
    further.add([Parameter::zeros("more", 1)])?;
    let tensors = [
        Parameter::lent("big", TILE).range_of(TILE, 2 * TILE),
        Parameter::lent("bias", 0).range_of(0, 10),
    ];
    let bad = [
        (
            shard(device, 0..1, false)?,
            "element 0 of the checkpoint's exp_avg of \"big\" is listed twice",
        ),
        (
            shard(device, 2..2, false)?,
            "element 4096 of the checkpoint's exp_avg of \"big\" is missing",
        ),
        (
            adamw_on(device, Options::new(), tensors)?,
            "element 4096 of the checkpoint's weights of \"big\" is missing",
        ),
        (other_rate, "unlike the shares before it, group \"default\""),
        (further, "the number of tensors is 3, not 2"),
    ];
    for (id, (second, message)) in (1..).zip(bad) {
        refused(commit(id, second)?, message)?;
        shard(device, 0..2, true)?.load(&folder)?;
    }

    let set = ShareSet::new(folder.path(), 9, 1);
    let damaged = folder.path().join("share-0.0000000000000009.safetensors");
    shard(device, 0..2, true)?.save_share(&set, 0, NONE)?;
    let mut bytes = std::fs::read(&damaged)?;
    bytes.last_mut().into_iter().for_each(|byte| *byte ^= 1);
    std::fs::write(&damaged, bytes)?;
    refused(set.commit(), "is damaged")?;
    Ok(shard(device, 0..2, true)?.load(&folder).map(drop)?)
}

/// Plain SGD on lent weights has no array whose length would show which shard is empty.
fn an_empty_shard_with_no_arrays_has_no_say_in_the_count(device: &Device) -> Result<()> {
    let shard = |len: usize, count| -> Result<_> {
        let mut optimizer = Optimizer::new(device, cubestep::Sgd::new(), Options::new())?;
        optimizer.add([Parameter::lent("w", len).range_of(0, 10)])?;
        optimizer.set_step_count("w", count)?;
        Ok(optimizer)
    };
    let folder = tempfile::tempdir()?;
    let mut whole = shard(10, 0)?;
    let set = ShareSet::new(folder.path(), 0, 2);
    shard(0, 9)?.save_share(&set, 0, NONE)?;
    shard(10, 1)?.save_share(&set, 1, NONE)?;
    set.commit()?;
    whole.load(&folder)?;
    equal("the step count", whole.step_count("w")?, 1)
}

/// Within the capture, neither the new rate's upload nor the fill runs.
fn settings_and_writes_outlive_a_failed_capture(device: &Device) -> Result<()> {
    let client = device.client();
    let grad = Buffer::filled(device, 4, 1.0f32)?;
    let mut optimizer = Optimizer::new(device, cubestep::Sgd::new().lr(1.0), Options::new())?;
    optimizer.add([Parameter::zeros("w", 4)])?;
    let captures = client.graph_prepare().is_ok() && client.is_capturing();
    optimizer.step([&grad])?;
    captures.then(|| client.start_capture()).transpose()?;
    optimizer.set_lr(Optimizer::DEFAULT_GROUP, 0.25)?;
    if captures {
        let _refused = (
            optimizer.step([&grad]),
            optimizer.set_step_count("w", 7),
            grad.fill(5.0f32),
            grad.read::<f32>(),
        );
        expect(client.stop_capture().is_err(), || "the capture succeeded".into())?;
    }
    optimizer.step([&grad])?;
    equal("the step count", optimizer.step_count("w")?, 2)?;
    equal("the weights", optimizer.read("w", "weights", ..)?, vec![-1.25; 4])
}

fn a_run_outlives_a_failed_capture_that_it_had_no_part_in(device: &Device) -> Result<()> {
    let client = device.client();
    let grad = Buffer::filled(device, 4, 1.0f32)?;
    let mut optimizer = Optimizer::new(device, cubestep::Sgd::new().lr(1.0), Options::new())?;
    optimizer.add([Parameter::zeros("w", 4)])?;
    optimizer.step([&grad])?;
    if client.graph_prepare().is_ok() && client.is_capturing() {
        client.start_capture()?;
        let _refused = cubestep::cubecl::future::block_on(client.sync());
        let has_failed = client.stop_capture().is_err();
        // Only on wgpu does a capture outlive a wait.
        expect(has_failed || client.name().starts_with("wgpu"), || "the capture succeeded".into())?;
    }
    optimizer.step([&grad])?;
    equal("the weights", optimizer.read("w", "weights", ..)?, vec![-2.0; 4])
}

fn a_callers_capture_can_allocate_large_buffers(device: &Device) -> Result<()> {
    let client = device.client();
    let out = Buffer::zeros(device, 1)?;
    let body = || -> Result<_> {
        cubestep::sumsq(&Buffer::filled(device, 1 << 20, 1.0f32)?, &out)?;
        Ok(Buffer::zeros(device, 1).map(drop)?)
    };
    let captures = client.graph_prepare().is_ok() && client.is_capturing();
    body()?;
    if captures {
        client.start_capture()?;
        let recorded = body();
        client.stop_capture()?;
        recorded?;
    }
    equal("the sum", out.read::<f32>()?, vec![1_048_576.0])
}

fn an_open_checkpoint_outlives_a_save(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("latest");
    let shares = folder.path().join("shares");
    let save = |number: u32| -> Result<()> {
        let mut optimizer =
            adamw_on(device, Options::new(), [Parameter::owned("w", &[number as f32; 4])])?;
        optimizer.set_step_count("w", number)?;
        optimizer.save(&file, NONE)?;
        let set = ShareSet::new(&shares, number.into(), 1);
        optimizer.save_share(&set, 0, NONE)?;
        Ok(set.commit()?)
    };
    save(1)?;
    let opened = [Checkpoint::open(&file)?, Checkpoint::open(&shares)?];
    save(2)?;
    for mut checkpoint in opened {
        let mut optimizer = adamw_on(device, Options::new(), [Parameter::zeros("w", 4)])?;
        optimizer.restore(&mut checkpoint, &LoadOptions::new())?;
        equal("the step count", optimizer.step_count("w")?, 1)?;
        same_bits("the weights", &optimizer.read("w", "weights", ..)?, &[1.0; 4])?;
    }
    Ok(())
}

fn any_loss_scale_saves_and_loads(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let options = Options::new().loss_scale(LossScale::Dynamic);
    let mut optimizer = adamw_on(device, options, [Parameter::zeros("w", 4)])?;
    let top = 2f32.powi(24);
    let first = 65_536.0;
    for (written, loaded, stepped) in [
        (2.0 * top, 2.0 * top, top),
        (0.0, first, first),
        (f32::NAN, first, first),
        (-1.0, first, first),
    ] {
        optimizer.loss_scale().write(&[written])?;
        optimizer.save(&file, NONE)?;
        optimizer.step([&Buffer::filled(device, 4, 1.0f32)?])?;
        let report = optimizer.report()?;
        equal(
            "the scale and the skip",
            (report.loss_scale, report.skipped),
            (stepped, stepped == first),
        )?;
        optimizer.load(&file)?;
        same_bits("the loaded scale", &optimizer.loss_scale().read()?, &[loaded])?;
    }
    Ok(())
}

fn the_longest_names_save_and_load(device: &Device) -> Result<()> {
    // Each control character takes six bytes in a key, so the header passes the 100 MB of safetensors.
    let names = (0..3400).map(|index| format!("{index:\u{1}>1024}"));
    let mut optimizer =
        adamw_on(device, Options::new(), names.map(|name| Parameter::zeros(&name, 0)))?;
    let bytes = optimizer.to_bytes(&SaveOptions::new())?;
    anyhow::ensure!(bytes.len() > 100_000_000, "the file has only {} bytes", bytes.len());
    optimizer.restore(&mut Checkpoint::from_bytes(&bytes)?, &LoadOptions::new())?;
    Ok(())
}

fn a_missing_setting_takes_its_default(device: &Device) -> Result<()> {
    let mut optimizer = adamw_on(device, Options::new(), [Parameter::zeros("w", 4)])?;
    let old = edited(&optimizer.to_bytes(&SaveOptions::new())?, "cubestep.checksums", "unchecked")?;
    let decay = r#",\"weight_decay\":0.0"#;
    let with_further_key = format!(r#"{decay},\"foreach\":true"#);
    for (new, want) in [("", AdamW::new()), (&with_further_key, AdamW::new().weight_decay(0.0))] {
        optimizer.restore(
            &mut Checkpoint::from_bytes(&edited(&old, decay, new)?)?,
            &LoadOptions::new(),
        )?;
        equal("the settings", optimizer.group(Optimizer::DEFAULT_GROUP)?, &want)?;
    }
    Ok(())
}

fn a_save_follows_links_and_replaces_only_plain_files(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let optimizer = adamw_on(device, Options::new(), [])?;
    let at = |name: &str| folder.path().join(name);
    fs::create_dir(at("volume"))?;
    refused(optimizer.save(at("volume"), NONE), "it is not a plain file")?;
    #[cfg(unix)]
    {
        use std::os::unix::fs::symlink;
        symlink("target", at("volume/inner"))?;
        symlink("volume/inner", at("latest"))?;
        optimizer.save(at("latest"), NONE)?;
        anyhow::ensure!(
            at("latest").is_symlink() && at("volume/target").is_file(),
            "a link was replaced"
        );
        symlink("circle", at("circle"))?;
        refused(optimizer.save(at("circle"), NONE), "too many symbolic links")?;
        let _socket = std::os::unix::net::UnixListener::bind(at("socket"))?;
        refused(optimizer.save(at("socket"), NONE), "it is not a plain file")?;
        refused(Checkpoint::open(at("socket")), "it is not a plain file")?;
    }
    Ok(())
}

fn state_outlives_a_failed_capture(device: &Device) -> Result<()> {
    let options = Options::new().max_grad_norm(1.0);
    let mut model = Model::new(device, options, &LENGTHS)?;
    let mut plain = Model::new(device, options, &LENGTHS)?;
    let client = device.client();
    let other = Buffer::zeros(device, 1)?;
    let grads = model.upload(&model.grads(0))?;
    model.optimizer.step(&grads)?;

    // The caller records a graph of its own round the step, and a transfer spoils it.
    let captures = client.graph_prepare().is_ok() && client.is_capturing();
    equal("whether the device captures", captures, super::has_graphs(device))?;
    model.optimizer.step(&grads)?;
    if captures {
        client.start_capture()?;
        model.optimizer.step(&grads)?;
        let _refused = (other.write(&[1.0f32]), other.read::<f32>());
        expect(client.stop_capture().is_err(), || "the capture succeeded".into())?;
    }

    (0..2).try_for_each(|_| plain.optimizer.step(&grads))?;
    equal(
        "the checkpoint",
        model.optimizer.to_bytes(&SaveOptions::new())?
            == plain.optimizer.to_bytes(&SaveOptions::new())?,
        true,
    )?;
    model.optimizer.step(&grads)?;
    plain.optimizer.step(&grads)?;
    same_state(&model.optimizer, &plain.optimizer)
}

fn recording_beside_a_reading_thread_succeeds(device: &Device) -> Result<()> {
    let mut model = Model::new(device, Options::new().max_grad_norm(1.0), &LENGTHS)?;
    let grads = model.upload(&model.grads(0))?;
    let ones = Buffer::filled(device, 1 << 16, 1.0f32)?;
    std::thread::scope(|scope| {
        let reader = scope
            .spawn(|| (0..300).try_for_each(|_| same_bits("a read", &ones.read()?[..1], &[1.0])));
        (0..30).try_for_each(|_| model.optimizer.record(&grads).map(drop))?;
        reader.join().expect("the reader does not panic")
    })?;
    model.check()
}

fn zero_renews_a_failed_slab(device: &Device) -> Result<()> {
    let mut model = Model::new(device, Options::new(), &[3, 5])?;
    let mut slab = model.optimizer.gradient_slab()?;
    spoil(&slab.views()[0]);
    refused(model.optimizer.step(slab.views()), "the device reported")?;
    // A fill of some elements says nothing of the others.
    refused(slab.views()[0].fill(0.0f32), "the device reported")?;
    slab.zero()?;
    let grads = model.grads(0);
    slab.add(&model.upload(&grads)?)?;
    model.optimizer.step(slab.added())?;
    model.expect(&grads, 1.0);
    model.check()
}

fn a_matrix_loads_transposed_on_request(device: &Device) -> Result<()> {
    let rows = 3;
    let columns = TILE / 2 + 1;
    let values: Vec<_> = (0..rows * columns).map(|index| index as f32).collect();
    let both = |shape: [usize; 2]| {
        [
            Parameter::owned("wide", &values).shape(&shape),
            Parameter::owned("square", &VALUES).shape(&[2, 2]),
        ]
    };
    let mut saved = adamw_on(device, Options::new(), both([rows, columns]))?;
    saved.write("wide", "exp_avg", 0, &values)?;
    let bytes = saved.to_bytes(&SaveOptions::new())?;
    let load = |optimizer: &mut Optimizer, options| {
        optimizer.restore(&mut Checkpoint::from_bytes(&bytes)?, &options)
    };

    let mut optimizer = adamw_on(device, Options::new(), both([columns, rows]))?;
    refused(load(&mut optimizer, LoadOptions::new()), "the shape of")?;
    load(&mut optimizer, LoadOptions::new().transpose(|_| true))?;
    let want: Vec<_> = (0..columns)
        .flat_map(|column| (0..rows).map(move |row| (row * columns + column) as f32))
        .collect();
    for array in ["weights", "exp_avg"] {
        same_bits(array, &optimizer.read("wide", array, ..)?, &want)?;
    }
    same_bits("the square", &optimizer.read("square", "weights", ..)?, &[1.0, 3.0, -2.0, 4.0])?;

    let transposing = LoadOptions::new().allow_extra().transpose(|_| true);
    let mut shapeless = adamw_on(device, Options::new(), [Parameter::zeros("square", 4)])?;
    refused(load(&mut shapeless, transposing.clone()), "lacks a shape")?;
    let shard = Parameter::zeros("wide", TILE).range_of(0, values.len()).shape(&[columns, rows]);
    refused(load(&mut adamw_on(device, Options::new(), [shard])?, transposing), "a shard")
}
