//! Checkpoints that ranks write, and that other numbers of ranks read.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cubestep::{Buffer, DType, LoadOptions, SaveOptions};
use cubestep_mpi::{Error, Tensor, Transport};
use cubestep_tests::compare::{close, equal, refused};
use cubestep_tests::oracle::widen;

use crate::Rank;
use crate::model::{Pair, TENSORS, config, grads, options, plain, step_plain, upload};
use crate::suite::{Case, Job, Launcher};
use cubestep_tests::suite::list;

pub const CASES: &[Case] = list![
    a_run_goes_on_with_any_number_of_ranks,
    a_missing_or_stale_share_is_refused_by_name,
    a_killed_save_leaves_the_previous_set,
    ranks_load_one_compact_save_or_none,
    ranks_rename_and_transpose_alike_or_load_nothing,
    a_rank_that_never_calls_ends_the_job_and_leaves_the_last_save,
];

pub const NCCL_CASES: &[Case] = list![a_run_moves_between_the_transports];

pub const JOBS: &[Job] =
    list![carry_on, load_damaged, save_until_killed, load_one_save, load_mapped, wait_for_the_last];

/// The metadata: for each step so far, the number of ranks that took it.
fn history(ranks: &str) -> BTreeMap<String, String> {
    [("ranks".into(), ranks.into())].into()
}

/// Gives `plain` the steps of `history`.
fn replay(plain: &mut cubestep::Optimizer, history: &str) -> Result<()> {
    (0..).zip(history.bytes()).try_for_each(|(step, ranks)| {
        step_plain(plain, usize::from(ranks - b'0'), |rank| grads(step, rank)).map(drop)
    })
}

/// Loads a plain optimizer's file or else the folder's set, takes two steps, and saves.
fn carry_on(rank: &Rank, folder: &Path) -> Result<()> {
    let mut pair = Pair::new(rank, options(), DType::F32)?;
    let set = folder.join("set");
    let file = folder.join("plain");
    let mut past = String::new();
    if let Some(path) = [&file, &set].into_iter().find(|path| path.exists()) {
        past = pair.sharded.load(path)?["ranks"].clone();
    }
    replay(&mut pair.plain, &past)?;
    pair.check(1e-5)?;
    pair.train(past.len() as u64..past.len() as u64 + 2)?;
    pair.check(1e-5)?;
    Ok(pair.sharded.save(set, &history(&(past + &rank.count.to_string().repeat(2))))?)
}

/// The folder's set loads in a plain optimizer, as one that took the steps of its history.
fn load_plainly(launcher: &Launcher) -> Result<(cubestep::Optimizer, String)> {
    let device = launcher.backend.open()?;
    let mut got = plain(&device, options(), DType::F32)?;
    let mut want = plain(&device, options(), DType::F32)?;
    let past = got.load(launcher.folder.path().join("set"))?["ranks"].clone();
    replay(&mut want, &past)?;
    for (name, ..) in TENSORS {
        for array in ["weights", "exp_avg", "exp_avg_sq"] {
            close(array, &got.read(name, array, ..)?, &widen(&want.read(name, array, ..)?), 1e-5)?;
        }
        equal("the step count", got.step_count(name)? as usize, past.len())?;
    }
    Ok((got, past))
}

/// The files in the set's folder whose names begin with `prefix`.
fn files(folder: &Path, prefix: &str) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder.join("set"))?.collect::<Result<Vec<_>, _>>()?;
    let named =
        entries.iter().filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    Ok(named.map(|entry| entry.path()).collect())
}

fn a_run_goes_on_with_any_number_of_ranks(launcher: &Launcher) -> Result<()> {
    [2, 3, 1, 2].into_iter().try_for_each(|ranks| launcher.run(ranks, "carry_on"))?;
    let (plain, past) = load_plainly(launcher)?;
    plain.save(launcher.folder.path().join("plain"), &history(&past))?;
    launcher.run(3, "carry_on")?;
    equal("the history", &*load_plainly(launcher)?.1, "2233112233")?;
    equal("the number of shares that are kept", files(launcher.folder.path(), "share-")?.len(), 3)
}

/// Every rank refuses the set with the message in the folder, and keeps what it had.
fn load_damaged(rank: &Rank, folder: &Path) -> Result<()> {
    let mut pair = Pair::new(rank, options(), DType::F32)?;
    refused(pair.sharded.load(folder.join("set")), &fs::read_to_string(folder.join("message"))?)?;
    pair.check(0.0)
}

fn a_missing_or_stale_share_is_refused_by_name(launcher: &Launcher) -> Result<()> {
    let folder = launcher.folder.path();
    let share = || files(folder, "share-1.")?.pop().context("there is no share 1");
    launcher.run(2, "carry_on")?;
    let old = fs::read(share()?)?;
    launcher.run(2, "carry_on")?;
    let share = share()?;
    let refused_with = |cause: &str| {
        let message = format!("{share:?}{cause}");
        refused(load_plainly(launcher), &message)?;
        fs::write(folder.join("message"), message)?;
        launcher.run(3, "load_damaged")
    };
    fs::write(&share, old)?;
    refused_with(" is not a usable checkpoint: it is stale")?;
    fs::remove_file(&share)?;
    refused_with(": No such file")
}

fn load_one_save(rank: &Rank, folder: &Path) -> Result<()> {
    let mut pair = Pair::new(rank, options(), DType::F32)?;
    let saves = ["first", "second"].map(|name| folder.join(name));
    pair.sharded.save_with(&saves[0], &SaveOptions::new().compact())?;
    pair.train(0..1)?;
    pair.sharded.save_with(&saves[1], &SaveOptions::new().compact())?;
    refused(pair.sharded.load(&saves[rank.own % 2]), "the checkpoint with fingerprint")?;
    pair.check(1e-5)?;
    pair.sharded.load(&saves[0])?;
    equal("the step count", pair.sharded.local().step_count(TENSORS[0].0)?, 0)?;
    pair.sharded.restore(&saves[1], &LoadOptions::new().keep_settings())?;
    pair.check(1e-5)
}

fn ranks_load_one_compact_save_or_none(launcher: &Launcher) -> Result<()> {
    launcher.run(2, "load_one_save")
}

/// The two matrices have one square shape, so every mapping fits each rank alone.
fn load_mapped(rank: &Rank, folder: &Path) -> Result<()> {
    const SAVED: [[f32; 4]; 2] = [[1.0, 2.0, 3.0, 4.0], [5.0, 6.0, 7.0, 8.0]];
    let [left, right] = SAVED.map(|values| Buffer::from_slice(&rank.device, &values));
    let weights = [left?, right?];
    let set = folder.join("set");
    let tensors = ["left", "right"].into_iter().zip(&weights);
    let tensors = tensors.map(|(name, weights)| Tensor::new(name, weights).shape(&[2, 2]));
    let mut sharded = config(rank, options()).init(&rank.world, &rank.device, tensors)?;
    sharded.save(&set, &BTreeMap::new())?;
    let read = || anyhow::Ok([weights[0].read_f32()?, weights[1].read_f32()?].concat());

    let mapping = |swaps: bool, transposes: bool| {
        let rename =
            move |name: &str| if (name == "left") == swaps { "right" } else { "left" }.into();
        LoadOptions::new().rename(rename).transpose(move |name| transposes && name == "right")
    };
    let is_second = rank.own == 1;
    refused(sharded.restore(&set, &mapping(is_second, false)), "stored \"left\" as \"right\"")?;
    refused(sharded.restore(&set, &mapping(false, is_second)), "stored \"right\" transposed")?;
    equal("the weights", read()?, SAVED.concat())?;
    sharded.restore(&set, &mapping(true, true))?;
    equal("the weights", read()?, vec![5.0, 6.0, 7.0, 8.0, 1.0, 3.0, 2.0, 4.0])?;

    // Ranks may differ on a tensor that none of them loads, and `transpose` is not asked about it.
    let ignored = LoadOptions::new().allow_extra().allow_missing();
    let own = rank.own;
    let layouts = BTreeMap::from([("left", false), ("right", false)]);
    let rename = move |name: &str| if name == "left" { own.to_string() } else { name.into() };
    sharded.restore(&set, &ignored.rename(rename).transpose(move |name| layouts[name]))?;
    equal("the weights", read()?, [SAVED[1], SAVED[1]].concat())
}

fn ranks_rename_and_transpose_alike_or_load_nothing(launcher: &Launcher) -> Result<()> {
    launcher.run(2, "load_mapped")
}

/// The last rank dies in its second save, as soon as the first has written its own share.
fn save_until_killed(rank: &Rank, folder: &Path) -> Result<()> {
    carry_on(rank, folder)?;
    let mut pair = Pair::new(rank, options(), DType::F32)?;
    pair.train(0..1)?;
    let mut metadata = history("2");
    if rank.own + 1 == rank.count {
        // A header so long that this rank is still writing then.
        metadata.insert("ballast".into(), "\n".repeat(40 << 20));
        let folder = folder.to_owned();
        std::thread::spawn(move || {
            while files(&folder, "share-0.").map_or(true, |shares| shares.len() < 2) {
                std::thread::yield_now();
            }
            std::process::abort();
        });
    }
    Ok(pair.sharded.save(folder.join("set"), &metadata)?)
}

fn a_killed_save_leaves_the_previous_set(launcher: &Launcher) -> Result<()> {
    ensure!(launcher.run(2, "save_until_killed").is_err(), "the ranks were not killed");
    let folder = launcher.folder.path();
    equal("the shares of both sets", files(folder, "share-")?.len(), 3)?;
    equal("the history", &*load_plainly(launcher)?.1, "22")?;
    launcher.run(1, "carry_on")?;
    equal("the shares after the next save", files(folder, "share-")?.len(), 1)
}

fn a_run_moves_between_the_transports(launcher: &Launcher) -> Result<()> {
    for (ranks, nccl) in [(2, true), (3, false), (3, true)] {
        launcher.start(ranks, ranks, nccl, "carry_on")?;
    }
    equal("the history", &*load_plainly(launcher)?.1, "223333")
}

/// The last rank stops after a save. The others end as a program does that returns the error from `main`.
fn wait_for_the_last(rank: &Rank, folder: &Path) -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(4);
    carry_on(rank, folder)?;
    let mut pair =
        Pair::with(rank, config(rank, options()).timeout(TIMEOUT), options(), DType::F32)?;
    if rank.own + 1 == rank.count {
        std::thread::sleep(100 * TIMEOUT);
    }
    let given = upload(&rank.device, &grads(0, rank.own))?;
    pair.sharded.hand_over(TENSORS.iter().map(|tensor| tensor.0).zip(given.iter().flatten()))?;
    // NCCL's kernels, which wait for the last rank, must end by themselves.
    if rank.transport != Transport::Host {
        let _ = cubestep_foreign::cudarc::driver::CudaContext::new(0)?.synchronize();
    }
    for outcome in [pair.sharded.queue_step(), pair.sharded.save(folder.join("set"), &history("0"))]
    {
        ensure!(matches!(outcome, Err(Error::Timeout(TIMEOUT))), "the outcome is {outcome:?}");
    }
    Ok(())
}

fn a_rank_that_never_calls_ends_the_job_and_leaves_the_last_save(
    launcher: &Launcher,
) -> Result<()> {
    refused(launcher.run(2, "wait_for_the_last"), "within the timeout, so the job is aborted")?;
    equal("the history", &*load_plainly(launcher)?.1, "22")
}
