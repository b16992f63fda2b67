//! Saves and loads that overlap, fail halfway or are killed lose nothing.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use cubestep::adapter::LoadOptionsExt;
use cubestep::{
    AdamW, Buffer, Checkpoint, Device, ErrorKind, Groups, LoadOptions, MomentType, Optimizer,
    Options, Parameter, Precision, RmsProp, Rule, SaveOptions, Sgd, ShareSet, TILE,
};

use super::checkpoints::edited;
use super::model::adamw_on;
use crate::compare::{equal, refused, relatively_close, same_bits};
use crate::data::uniform;
use crate::oracle::widen;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    two_commits_at_once_leave_one_whole_set,
    a_commit_fails_cleanly_if_another_has_deleted_its_shares,
    a_save_removes_abandoned_files_and_no_others,
    saves_to_one_folder_spare_each_others_files,
    half_a_load_is_neither_stepped_nor_saved,
    a_load_whose_future_is_dropped_is_unfinished,
    a_file_that_is_rewritten_in_place_never_loads_as_a_mix,
    no_flipped_bit_turns_the_checksums_off,
    a_damaged_step_count_is_found_in_a_share_with_no_arrays,
    moments_beside_a_spike_survive_a_load_or_a_write_into_8_bits,
    moments_without_a_spike_keep_the_fine_grid,
    an_average_is_never_dropped_silently_or_paired_with_other_weights,
    a_load_that_does_not_fit_names_its_option,
    another_librarys_file_is_recognised,
];

const NONE: &BTreeMap<String, String> = &BTreeMap::new();
const AVERAGE: &str = "average_weights";
/// Longer than the pieces in which a file is checked.
const LEN: usize = 50_000;

/// An optimizer with no state but its tensors `a` and `b`, whose weights are all `value`.
fn filled(device: &Device, value: f32) -> Result<Optimizer> {
    let values = vec![value; LEN];
    let mut optimizer = Optimizer::new(device, Sgd::new(), Options::new())?;
    optimizer.add(["a", "b"].map(|name| Parameter::owned(name, &values)))?;
    Ok(optimizer)
}

fn is_filled_with(optimizer: &Optimizer, value: f32) -> Result<()> {
    for name in ["a", "b"] {
        same_bits(name, &optimizer.read(name, "weights", ..)?, &vec![value; LEN])?;
    }
    Ok(())
}

fn restore(
    optimizer: &mut Optimizer,
    bytes: &[u8],
    options: LoadOptions,
) -> cubestep::Result<cubestep::checkpoint::Loaded> {
    optimizer.restore(&mut Checkpoint::from_bytes(bytes)?, &options)
}

fn names_in(folder: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    names.sort();
    Ok(names)
}

fn two_commits_at_once_leave_one_whole_set(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let jobs = [filled(device, 0.0)?, filled(device, 1.0)?];
    let mut loaded = filled(device, 9.0)?;
    for round in 0..30 {
        let sets = [0, 1].map(|job| ShareSet::new(folder.path(), 2 * round + job, 1));
        jobs[0].save_share(&sets[0], 0, NONE)?;
        jobs[1].save_share(&sets[1], 0, NONE)?;
        let barrier = Barrier::new(2);
        let commit = |set: &ShareSet| {
            barrier.wait();
            set.commit()
        };
        let outcomes = std::thread::scope(|scope| {
            let other = scope.spawn(|| commit(&sets[1]));
            [commit(&sets[0]), other.join().expect("a commit does not panic")]
        });
        loaded.load(&folder)?;
        let winner = loaded.read("a", "weights", ..1)?[0] as usize;
        ensure!(outcomes[winner].is_ok(), "the folder loads as a set whose commit failed");
        is_filled_with(&loaded, winner as f32)?;
    }
    Ok(())
}

fn a_commit_fails_cleanly_if_another_has_deleted_its_shares(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let slow = ShareSet::new(folder.path(), 1, 1);
    let quick = ShareSet::new(folder.path(), 2, 1);
    let mut optimizer = filled(device, 1.0)?;
    optimizer.save_share(&slow, 0, NONE)?;
    filled(device, 2.0)?.save_share(&quick, 0, NONE)?;
    quick.commit()?;
    refused(slow.commit(), "another job has since committed")?;
    optimizer.load(&folder)?;
    is_filled_with(&optimizer, 2.0)?;
    let left = names_in(folder.path())?.join(" ");
    equal("the files", &*left, "commit.lock index.json share-0.0000000000000002.safetensors")
}

/// The names are those of a release that took no locks, so only age shows that a file is dead.
fn a_save_removes_abandoned_files_and_no_others(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let yesterday = SystemTime::now() - Duration::from_secs(24 * 60 * 60);
    File::create(folder.path().join(".cubestep-recent.tmp"))?;
    for name in [".cubestep-killed.tmp", ".cubestep-notes", "other.tmp"] {
        File::create(folder.path().join(name))?.set_modified(yesterday)?;
    }
    filled(device, 0.0)?.save(folder.path().join("state"), NONE)?;
    let left = names_in(folder.path())?.join(" ");
    equal("the files", &*left, ".cubestep-notes .cubestep-recent.tmp other.tmp state")
}

fn saves_to_one_folder_spare_each_others_files(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let save_often = || -> Result<()> {
        let optimizer = filled(device, 1.0)?;
        for _ in 0..30 {
            optimizer.save(folder.path().join("state"), NONE)?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(save_often);
        save_often()?;
        other.join().expect("a save does not panic")
    })?;
    equal("the files", names_in(folder.path())?, vec!["state".into()])
}

/// A reader that calls `fail` once it has given `left` bytes.
struct Flaky<'a> {
    bytes: Cursor<&'a [u8]>,
    left: &'a AtomicUsize,
    fail: fn() -> io::Error,
}

impl Read for Flaky<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.bytes.read(out)?;
        if self.left.fetch_sub(len, Ordering::Relaxed) < len {
            return Err((self.fail)());
        }
        Ok(len)
    }
}

impl Seek for Flaky<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.bytes.seek(to)
    }
}

/// Loads the `bytes` of [`filled`] from a reader that calls `fail` within the second tensor.
fn load_half(optimizer: &mut Optimizer, bytes: &[u8], fail: fn() -> io::Error) -> Result<()> {
    let left = AtomicUsize::new(usize::MAX);
    let mut checkpoint =
        Checkpoint::from_reader(Flaky { bytes: Cursor::new(bytes), left: &left, fail })?;
    checkpoint.verify()?;
    left.store(6 * LEN, Ordering::Relaxed);
    optimizer.restore(&mut checkpoint, &LoadOptions::new())?;
    Ok(())
}

fn half_a_load_is_neither_stepped_nor_saved(device: &Device) -> Result<()> {
    const MESSAGE: &str = "a load did not finish";
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("state");
    filled(device, 7.0)?.save(&path, NONE)?;
    let bytes = fs::read(&path)?;
    let mut optimizer = filled(device, 0.0)?;
    let grad = Buffer::zeros(device, LEN)?;
    let recording = optimizer.record([&grad, &grad])?;

    refused(load_half(&mut optimizer, &bytes, || io::Error::other("stale")), "stale")?;
    refused(optimizer.step([&grad, &grad]), MESSAGE)?;
    refused(optimizer.replay(&recording), MESSAGE)?;
    refused(optimizer.measure([&grad, &grad]), MESSAGE)?;
    refused(optimizer.apply([&grad, &grad], Default::default()), MESSAGE)?;
    refused(optimizer.save(&path, NONE), MESSAGE)?;
    refused(optimizer.save_share(&ShareSet::new(folder.path(), 1, 1), 0, NONE), MESSAGE)?;
    ensure!(fs::read(&path)? == bytes, "the good file has changed");

    // These loads succeed, and leave some of the mix.
    restore(&mut optimizer, &bytes, LoadOptions::new().keep_weights())?;
    refused(optimizer.to_bytes(&SaveOptions::new()), "tensor \"a\" may be a mix")?;
    let only_a = LoadOptions::new().allow_missing().allow_extra();
    restore(&mut optimizer, &bytes, only_a.rename(|name| name.replace('b', "c")))?;
    refused(optimizer.to_bytes(&SaveOptions::new()), "tensor \"b\" may be a mix")?;

    optimizer.load(&path)?;
    is_filled_with(&optimizer, 7.0)?;
    optimizer.replay(&recording)?;
    Ok(optimizer.save(&path, NONE)?)
}

/// A load need not pause on every backend, so an unwinding reader drops the future.
fn a_load_whose_future_is_dropped_is_unfinished(device: &Device) -> Result<()> {
    let bytes = filled(device, 7.0)?.to_bytes(&SaveOptions::new())?;
    let mut optimizer = filled(device, 0.0)?;
    let load = || load_half(&mut optimizer, &bytes, || resume_unwind(Box::new(())));
    ensure!(catch_unwind(AssertUnwindSafe(load)).is_err(), "the load was not interrupted");
    let error = optimizer.to_bytes(&SaveOptions::new()).err().context("the mix was saved")?;
    ensure!(matches!(error.kind(), ErrorKind::UnfinishedLoad { .. }), "the error is {error}");
    Ok(())
}

fn a_file_that_is_rewritten_in_place_never_loads_as_a_mix(device: &Device) -> Result<()> {
    const MESSAGE: &str = "it has changed since it was opened";
    let file = tempfile::NamedTempFile::new()?;
    let strict = LoadOptions::new();
    let bytes_of = |value: f32, has_checksums: bool| -> Result<Vec<u8>> {
        let options = SaveOptions::new().metadata("value", value.to_string());
        let bytes = filled(device, value)?.to_bytes(&options)?;
        if has_checksums { Ok(bytes) } else { edited(&bytes, "cubestep.checksums", "unchecked") }
    };
    for has_checksums in [true, false] {
        let old = bytes_of(1.0, has_checksums)?;
        let new = bytes_of(2.0, has_checksums)?;
        let mut optimizer = filled(device, 0.0)?;

        fs::write(&file, &old)?;
        let mut checkpoint = Checkpoint::open(&file)?;
        fs::write(&file, &new)?;
        let message = if has_checksums { "is damaged" } else { MESSAGE };
        refused(optimizer.restore(&mut checkpoint, &strict), message)?;

        fs::write(&file, &old)?;
        let mut checkpoint = Checkpoint::open(&file)?;
        checkpoint.verify()?;
        fs::write(&file, &new)?;
        refused(checkpoint.verify(), MESSAGE)?;

        // Only the last weight changes.
        fs::write(&file, &old)?;
        let mut checkpoint = Checkpoint::open(&file)?;
        optimizer.check_restore(&mut checkpoint, &strict)?;
        fs::write(&file, [&old[..old.len() - 4], &new[new.len() - 4..]].concat())?;
        refused(optimizer.restore(&mut checkpoint, &strict), MESSAGE)?;
        same_bits("the last weight", &optimizer.read("b", "weights", LEN - 1..)?, &[0.0])?;

        fs::write(&file, &new)?;
        optimizer.load(&file)?;
        is_filled_with(&optimizer, 2.0)?;
    }
    Ok(())
}

fn no_flipped_bit_turns_the_checksums_off(device: &Device) -> Result<()> {
    let mut optimizer = adamw_on(device, Options::new(), [Parameter::owned("w", &[1.0; 3])])?;
    let good = optimizer.to_bytes(&SaveOptions::new())?;
    let foreign = edited(&good, r#""cubestep.version""#, r#""format":"pt","cubestep.version""#)?;
    restore(&mut optimizer, &foreign, LoadOptions::new())?;

    let header_end = 8 + safetensors::SafeTensors::read_metadata(&good)?.0;
    let mut damaged = good.clone();
    *damaged.last_mut().context("the file is empty")? ^= 0x80;
    for bit in 0..8 * header_end {
        let mut bytes = damaged.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        let outcome = restore(&mut optimizer, &bytes, LoadOptions::new());
        ensure!(outcome.is_err(), "damage goes unseen once bit {bit} of the header is flipped");
    }
    Ok(())
}

fn a_damaged_step_count_is_found_in_a_share_with_no_arrays(device: &Device) -> Result<()> {
    let shard = |len: usize| -> Result<_> {
        let mut optimizer = Optimizer::new(device, Sgd::new(), Options::new())?;
        optimizer.add([Parameter::lent("w", len).range_of(0, 10)])?;
        Ok(optimizer)
    };
    let folder = tempfile::tempdir()?;
    let set = ShareSet::new(folder.path(), 0, 2);
    shard(0)?.save_share(&set, 0, NONE)?;
    shard(10)?.save_share(&set, 1, NONE)?;
    set.commit()?;
    let path = folder.path().join("share-1.0000000000000000.safetensors");
    let mut bytes = fs::read(&path)?;
    let count = bytes.len() - 8;
    bytes[count] ^= 4;
    fs::write(&path, bytes)?;
    refused(shard(10)?.load(&folder), "step of tensor \"w\" is damaged")
}

fn with_moments(
    device: &Device,
    rule: impl Rule,
    moments: MomentType,
    len: usize,
) -> Result<Optimizer> {
    let precision = Precision::new().moments(moments).f32_below(0);
    let mut optimizer = Optimizer::new(device, rule, Options::new().precision(precision))?;
    optimizer.add([Parameter::zeros("first", 5), Parameter::zeros("w", len)])?;
    Ok(optimizer)
}

fn moments_beside_a_spike_survive_a_load_or_a_write_into_8_bits(device: &Device) -> Result<()> {
    let len = 2 * TILE + 6;
    let spikes = [0, TILE + 1300, len - 1];
    let build = |moments| with_moments(device, AdamW::new(), moments, len);
    // The square of the last spike overflows.
    for spike in [1e6, -1e12, 1e21] {
        let mut grad = vec![1.0f32; len];
        for index in spikes {
            grad[index] = spike;
        }
        let mut wide = build(MomentType::F32)?;
        wide.step([None, Some(&Buffer::from_slice(device, &grad)?)])?;
        let mut want = widen(&wide.read("w", "exp_avg", ..)?);
        if spike == 1e21 {
            for index in spikes {
                want[index] = 0.0;
            }
        }
        // Half the spacing of the coarse grid.
        let check = |narrow: &Optimizer| {
            relatively_close("exp_avg", &narrow.read("w", "exp_avg", ..)?, &want, 0.2)
        };

        let mut loaded = build(MomentType::Block8)?;
        restore(&mut loaded, &wide.to_bytes(&SaveOptions::new())?, LoadOptions::new())?;
        check(&loaded).with_context(|| format!("a load beside {spike:e}"))?;
        for order in [["exp_avg", "exp_avg_sq"], ["exp_avg_sq", "exp_avg"]] {
            let mut written = build(MomentType::Block8)?;
            let values = [wide.read("w", order[0], ..)?, wide.read("w", order[1], ..)?];
            written.write_state("w", &[(order[0], &values[0]), (order[1], &values[1])])?;
            check(&written).with_context(|| format!("writes of {order:?} beside {spike:e}"))?;
        }
    }

    // RMSprop lists its second moment first, and only that moment shows this spike.
    let build = |moments| with_moments(device, RmsProp::new().momentum(0.9), moments, TILE);
    let mut wide = build(MomentType::F32)?;
    let mut momentum = [1.0; TILE];
    momentum[1] = 2f32.powi(-20);
    wide.write("w", "momentum_buffer", 0, &momentum)?;
    wide.write("w", "square_avg", 0, &[1e12])?;
    let mut loaded = build(MomentType::Block8)?;
    restore(&mut loaded, &wide.to_bytes(&SaveOptions::new())?, LoadOptions::new())?;
    same_bits("the momentum", &loaded.read("w", "momentum_buffer", ..)?, &momentum)
}

fn moments_without_a_spike_keep_the_fine_grid(device: &Device) -> Result<()> {
    // Longer than the pieces in which moments are coded.
    let len = 257 * TILE + 5;
    let build = |moments| with_moments(device, AdamW::new(), moments, len);
    let mut values: Vec<_> = uniform(0, len).iter().map(|value| 2.0 + value).collect();
    let mut want = widen(&values);
    // As in a step, a moment that happens to be near zero is dropped.
    values[1] = 1e-9;
    want[1] = 0.0;
    let mut wide = build(MomentType::F32)?;
    let mut written = build(MomentType::Block8)?;
    for optimizer in [&mut wide, &mut written] {
        optimizer.write("w", "exp_avg", 3, &values[3..])?;
        optimizer.write("w", "exp_avg", 0, &values[..3])?;
        optimizer.write("w", "exp_avg_sq", 0, &vec![4.0; len])?;
    }
    let mut loaded = build(MomentType::Block8)?;
    restore(&mut loaded, &wide.to_bytes(&SaveOptions::new())?, LoadOptions::new())?;
    for narrow in [written, loaded] {
        relatively_close("exp_avg", &narrow.read("w", "exp_avg", ..)?, &want, 0.0625)?;
    }
    Ok(())
}

fn an_average_is_never_dropped_silently_or_paired_with_other_weights(
    device: &Device,
) -> Result<()> {
    let averaging = |weight: f32| -> Result<_> {
        let groups = Groups::new(Sgd::new().lr(1.0)).average(Optimizer::DEFAULT_GROUP, 0.75);
        let mut optimizer = Optimizer::with_groups(device, &groups, Options::new())?;
        optimizer.add([Parameter::owned("w", &[weight])])?;
        optimizer.step([&Buffer::zeros(device, 1)?])?;
        Ok(optimizer)
    };
    let bytes = averaging(100.0)?.to_bytes(&SaveOptions::new())?;
    let dropped = vec!["w".to_owned()];

    let mut plain = Optimizer::new(device, Sgd::new(), Options::new())?;
    plain.add([Parameter::zeros("w", 1)])?;
    for options in [LoadOptions::new(), LoadOptions::new().keep_weights().allow_extra_tensors()] {
        refused(restore(&mut plain, &bytes, options), "this optimizer keeps none")?;
    }
    let loaded = restore(&mut plain, &bytes, LoadOptions::new().allow_extra())?;
    equal("the dropped averages", &loaded.dropped_averages, &dropped)?;

    let mut kept = averaging(2.0)?;
    let loaded = restore(&mut kept, &bytes, LoadOptions::new().keep_weights())?;
    equal("the dropped averages", &loaded.dropped_averages, &dropped)?;
    kept.step([&Buffer::filled(device, 1, -1.0f32)?])?;
    same_bits("the new average", &kept.read("w", AVERAGE, ..)?, &[3.0])?;

    let loaded = restore(&mut kept, &bytes, LoadOptions::new())?;
    equal("the number of dropped averages", loaded.dropped_averages.len(), 0)?;
    same_bits("the loaded average", &kept.read("w", AVERAGE, ..)?, &[100.0])
}

fn a_load_that_does_not_fit_names_its_option(device: &Device) -> Result<()> {
    let build = |tensors: &[Parameter]| -> Result<_> {
        let mut optimizer = adamw_on(device, Options::new(), [])?;
        optimizer.add(tensors.iter().cloned())?;
        Ok(optimizer)
    };
    let owned = Parameter::zeros("w", 2);
    let mut grouped = build(&[])?;
    grouped.add_group("decay0", AdamW::new())?;
    grouped.add([owned.clone().group("decay0")])?;
    let bytes = build(std::slice::from_ref(&owned))?.to_bytes(&SaveOptions::new())?;
    let strict = LoadOptions::new;
    let cases = [
        (build(&[owned, Parameter::zeros("bias", 1)])?, "allow_missing", strict().allow_missing()),
        (build(&[])?, "allow_extra", strict().allow_extra()),
        (build(&[Parameter::lent("w", 2)])?, "keep_weights", strict().keep_weights()),
        (grouped, "keep_settings", strict().keep_settings()),
    ];
    for (mut optimizer, option, options) in cases {
        let error = restore(&mut optimizer, &bytes, strict()).err().context("the load fits")?;
        let is_plain =
            matches!(error.kind(), ErrorKind::Missing { .. } | ErrorKind::Unexpected { .. });
        ensure!(is_plain, "the kind is {:?}", error.kind());
        refused(Err::<(), _>(error), &format!("`LoadOptions::{option}`"))?;
        restore(&mut optimizer, &bytes, options)?;
    }
    Ok(())
}

fn another_librarys_file_is_recognised(_: &Device) -> Result<()> {
    let zip = b"PK\x03\x04\0\0\x08\x08\0\0\0\0archive/data.pkl";
    let pickle = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    refused(Checkpoint::from_bytes(zip), "`cubestep-torch from-torch`")?;
    refused(Checkpoint::from_bytes(pickle), "`cubestep-torch from-torch`")?;
    let header = br#"{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}"#;
    let weights = [&(header.len() as u64).to_le_bytes()[..], header, &[0; 4]].concat();
    refused(Checkpoint::from_bytes(&weights), "it looks like a file of weights")
}
