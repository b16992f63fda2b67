//! Measuring and applying apart, shards, and state by range.

use anyhow::Result;
use cubestep::{
    Buffer, Device, LossScale, Measurement, Optimizer, Options, Parameter, ShareSet, TILE,
};

use super::model::{LENGTHS, Model, default_settings, norm, same_state, spoiled};
use super::smallest;
use crate::compare::{close, equal, refused, relatively_close, same_bits};
use crate::data::uniform;
use crate::oracle::clip_factor;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    measure_then_apply_is_a_step,
    shards_clip_and_skip_together,
    a_measurement_of_any_size_is_applied,
    state_is_read_and_written_by_range,
    shares_load_into_other_shards_once_committed,
];

fn measure_then_apply_is_a_step(device: &Device) -> Result<()> {
    let options = Options::new().max_grad_norm(1.0).loss_scale(LossScale::Dynamic);
    let mut whole = Model::new(device, options, &LENGTHS)?;
    let mut halves = Model::new(device, options, &LENGTHS)?;
    for (seed, last) in [(0, 1e7), (1, f32::NAN), (2, f32::INFINITY), (3, 1.0)] {
        let grads = spoiled(whole.grads(seed), 1, last);
        whole.send(&grads)?;
        let buffers = halves.upload(&grads)?;
        let measurement = halves.optimizer.measure(&buffers)?;
        halves.optimizer.apply(&buffers, measurement)?;
        same_state(&halves.optimizer, &whole.optimizer)?;
        let reports = [&halves, &whole].map(|model| format!("{:?}", model.optimizer.report()));
        equal("the report", &reports[0], &reports[1])?;
    }
    Ok(())
}

fn shards_clip_and_skip_together(device: &Device) -> Result<()> {
    let total = 3 * TILE + 77;
    let options = Options::new().max_grad_norm(1.0);
    let mut model = Model::new(device, options, &[total])?;
    let weights = uniform(0, total);
    let mut shards = Vec::new();
    for range in [0..TILE, TILE..TILE, TILE..total] {
        let mut optimizer = Optimizer::new(device, default_settings(), options)?;
        optimizer
            .add([Parameter::owned("t0", &weights[range.clone()]).range_of(range.start, total)])?;
        shards.push((range, optimizer));
    }
    for (seed, last) in [(0, 1.0), (1, f32::NAN), (2, 1.0)] {
        let grads = spoiled(model.grads(seed), 0, last);
        let grad = Buffer::from_slice(device, grads[0].as_deref().unwrap_or_default())?;
        let mut sum = Measurement::default();
        for (range, optimizer) in &mut shards {
            sum = sum.merge(optimizer.measure([&grad.slice(range.clone())?])?);
        }
        for (range, optimizer) in &mut shards {
            optimizer.apply([&grad.slice(range.clone())?], sum)?;
            equal("skipped", optimizer.report()?.skipped, last.is_nan())?;
        }
        if !last.is_nan() {
            model.expect(&grads, clip_factor(norm(&grads), 1.0));
        }
    }
    let want = &model.want[0].1;
    for (range, optimizer) in shards {
        close(
            "weights",
            &optimizer.read("t0", "weights", ..)?,
            &want.weights[range.clone()],
            5e-6,
        )?;
        close(
            "exp_avg",
            &optimizer.read("t0", "exp_avg", range.clone())?,
            &want.exp_avg[range],
            5e-6,
        )?;
        equal("the step count", optimizer.step_count("t0")?, 2)?;
    }
    Ok(())
}

fn a_measurement_of_any_size_is_applied(device: &Device) -> Result<()> {
    let mut model = Model::new(device, Options::new().skip_nonfinite(), &[])?;
    let none: [&Buffer; 0] = [];
    for norm in [0.0, 3e-30, 1e-15, 5.0, 2e18, 3e38] {
        model.optimizer.apply(none, Measurement(norm * norm))?;
        relatively_close("the norm", model.optimizer.report()?.norm.as_slice(), &[norm], 1e-6)?;
    }
    refused(model.optimizer.apply(none, Measurement(-1.0)), "apply: the measurement is -1")
}

fn state_is_read_and_written_by_range(device: &Device) -> Result<()> {
    let mut optimizer = Optimizer::new(&smallest(device)?, default_settings(), Options::new())?;
    optimizer.add([Parameter::zeros("w", 10 * TILE).range_of(TILE, 20 * TILE)])?;
    let values = uniform(1, 30_000);
    let start = TILE + 3;
    for array in ["weights", "exp_avg", "exp_avg_sq"] {
        same_bits(array, &optimizer.read("w", array, ..)?, &[0.0; 10 * TILE])?;
        optimizer.write("w", array, start, &values)?;
        let got = optimizer.read("w", array, start - 1..=start + values.len())?;
        same_bits(array, &got, &[&[0.0], &values[..], &[0.0]].concat())?;
    }
    refused(optimizer.read("w", "exp_avg", 0..5), "read: \"w\": 0..5 is not within 4096..45056")?;
    refused(optimizer.write("w", "exp_avg", usize::MAX, &[0.0]), "is not within")?;
    refused(optimizer.read("w", "momentum", ..), "array \"momentum\" of \"w\" is missing")?;
    refused(optimizer.read("v", "exp_avg", ..), "tensor \"v\" is missing")
}

fn shares_load_into_other_shards_once_committed(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let total = 3 * TILE + 77;
    let metadata = Default::default();
    let shard = |range: std::ops::Range<usize>, seed| -> Result<_> {
        let mut optimizer = Optimizer::new(device, default_settings(), Options::new())?;
        optimizer.add([Parameter::owned("w", &uniform(seed, total)[range.clone()])
            .range_of(range.start, total)])?;
        Ok(optimizer)
    };
    let set = ShareSet::new(folder.path(), 0xab, 2);
    let mut middle = shard(TILE..3 * TILE, 1)?;
    shard(0..2 * TILE, 0)?.save_share(&set, 0, &metadata)?;
    refused(set.commit(), "share-1.00000000000000ab.safetensors\": No such file")?;
    refused(middle.load(&folder), "index.json\": No such file")?;
    let first = folder.path().join("share-0.00000000000000ab.safetensors");
    refused(middle.load(first), "element 8192 of the checkpoint's exp_avg of \"w\" is missing")?;
    shard(2 * TILE..total, 0)?.save_share(&set, 1, &metadata)?;
    set.commit()?;
    let index = std::fs::read_to_string(folder.path().join("index.json"))?;
    equal("the index", &*index, r#"{"version":1,"set":"00000000000000ab","shares":2}"#)?;
    middle.load(&folder)?;
    refused(middle.save_share(&set, 0, &metadata), "set 00000000000000ab is listed twice")?;

    // Shares that overlap, and shares from different steps.
    let mut last = shard(TILE..total, 2)?;
    for (id, message) in [
        (1, "element 4096 of the checkpoint's exp_avg of \"w\" is listed twice"),
        (2, "the step count of \"w\" is 1, not 0"),
    ] {
        let set = ShareSet::new(folder.path(), id, 2);
        shard(0..2 * TILE, 2)?.save_share(&set, 0, &metadata)?;
        last.save_share(&set, 1, &metadata)?;
        refused(set.commit(), message)?;
        middle.load(&folder)?;
        last.set_step_count("w", 1)?;
    }
    same_bits("the weights", &middle.read("w", "weights", ..)?, &uniform(0, total)[TILE..3 * TILE])
}
