//! The exponential average of the weights.

use anyhow::Result;
use cubestep::{
    Buffer, Checkpoint, DType, Device, Gradients, Groups, LoadOptions, Optimizer, Options,
    Parameter, SaveOptions, Sgd,
};

use super::{Fence, Fenced};
use crate::compare::{close, equal, expect, refused, same_bits};
use crate::data::uniform;
use crate::halves::rounded;
use crate::oracle::widen;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    the_average_follows_the_steps_that_are_taken_and_swaps_to_the_bit,
    a_checkpoint_never_loses_an_average_unasked,
    an_idle_tensors_average_is_that_of_pytorchs_averaged_model,
    written_weights_do_not_change_the_average_of_earlier_steps,
    an_idle_tensor_may_be_overwritten_wherever_it_is_held,
    a_decay_near_1_does_not_stall,
    dropping_a_swapped_optimizer_puts_the_weights_back,
    weights_that_are_written_while_swapped_stay,
    the_averages_can_become_the_weights,
];

const GROUP: &str = Optimizer::DEFAULT_GROUP;
const AVERAGE: &str = "average_weights";

fn averaging(device: &Device, options: Options) -> cubestep::Result<Optimizer> {
    Optimizer::with_groups(device, &Groups::new(Sgd::new().lr(0.5)).average(GROUP, 0.75), options)
}

fn the_average_follows_the_steps_that_are_taken_and_swaps_to_the_bit(
    device: &Device,
) -> Result<()> {
    const LEN: usize = 9001;
    for dtype in [DType::F32, DType::Bf16] {
        // The first weight is exactly 0 after the first step, and its average must still have started.
        let mut start = rounded(dtype, &uniform(1, LEN));
        start[0] = 0.0;
        let weights = Fenced::of(device, dtype, Fence::Finite, &start, 3)?;
        let mut optimizer = averaging(device, Options::new().skip_nonfinite())?;
        optimizer.add([Parameter::adopted("w", &weights.view)])?;
        optimizer.swap_in_average()?;
        same_bits("the weights before a step", &weights.read()?, &start)?;
        optimizer.swap_out_average()?;

        let grad = Buffer::zeros(device, LEN)?;
        let mut want = None::<Vec<f64>>;
        let recording = optimizer.record([&grad])?;
        for (step, decay) in [(0, 0.75), (1, 0.75), (2, 0.75), (3, 0.5)] {
            let mut values = uniform(10 + step, LEN);
            values[0] = [0.0, 1.0, f32::NAN, 1.0][step as usize];
            grad.write(&values)?;
            optimizer.set_average(GROUP, decay)?;
            optimizer.replay(&recording)?;
            let new = widen(&optimizer.read("w", "weights", ..)?);
            let average = want.get_or_insert_with(|| new.clone());
            for (average, new) in average.iter_mut().zip(new).filter(|_| step != 2) {
                *average = decay * *average + (1.0 - decay) * new;
            }
            close("the average", &optimizer.read("w", AVERAGE, ..)?, average, 1e-6)?;
        }

        let before = optimizer.to_bytes(&SaveOptions::new())?;
        let average = optimizer.read("w", AVERAGE, ..)?;
        let trained = weights.read()?;
        let copy = Fenced::of(device, dtype, Fence::Finite, &start, 2)?;
        optimizer.write_average("w", &copy.view)?;
        same_bits("the copy", &copy.read()?, &rounded(dtype, &average))?;
        optimizer.swap_in_average()?;
        same_bits("the swapped weights", &weights.read()?, &rounded(dtype, &average))?;
        refused(optimizer.step([&grad]), "swapped in")?;
        refused(optimizer.replay(&recording), "swapped in")?;
        refused(optimizer.to_bytes(&SaveOptions::new()), "swapped in")?;
        refused(optimizer.swap_in_average(), "swapped in")?;
        optimizer.swap_out_average()?;
        same_bits("the weights", &weights.read()?, &trained)?;
        equal(
            "whether all is as before",
            optimizer.to_bytes(&SaveOptions::new())? == before,
            true,
        )?;
        refused(optimizer.swap_out_average(), "is missing")?;
        refused(optimizer.write_average("w", &weights.view), "overlaps")?;
    }
    Ok(())
}

fn written_weights_do_not_change_the_average_of_earlier_steps(device: &Device) -> Result<()> {
    const LEN: usize = 5000;
    /// Only a master copy holds this much of a bf16 weight from 1 on.
    const FRACTION: f32 = 1.0 / 1024.0 + 1.0 / 1_048_576.0;
    for dtype in [DType::F32, DType::Bf16] {
        let mut optimizer = averaging(device, Options::new())?;
        let start = [9.0 + FRACTION; LEN];
        let tensors = ["busy", "idle", "never"];
        optimizer.add(tensors.map(|name| Parameter::owned(name, &start).dtype(dtype)))?;
        let grad = Buffer::filled(device, LEN, 8.0f32)?;
        // But for the fraction, the weights of `idle` go to 5 and to 1, and stay there.
        // Its average goes to 5, 4 and 3.25.
        optimizer.step([Some(&grad), Some(&grad), None])?;
        optimizer.step([Some(&grad), Some(&grad), None])?;
        optimizer.step([Some(&grad), None, None])?;
        let copy = Buffer::zeros(device, LEN)?;
        optimizer.write_average("idle", &copy)?;
        close("the copy", &copy.read()?, &[f64::from(3.25 + FRACTION); LEN], 1e-6)?;
        for name in ["idle", "never"] {
            optimizer.write(name, "weights", 0, &[64.0; LEN / 2])?;
            optimizer.write(name, "weights", LEN / 2, &[64.0; LEN / 2])?;
        }
        optimizer.step([Some(&grad), None, None])?;

        for (name, before) in [("idle", 3.25 + FRACTION), ("never", 9.0 + FRACTION)] {
            let want = [0.75 * f64::from(before) + 0.25 * 64.0; LEN];
            close(name, &optimizer.read(name, AVERAGE, ..)?, &want, 1e-6)?;
        }
    }
    Ok(())
}

fn an_idle_tensor_may_be_overwritten_wherever_it_is_held(device: &Device) -> Result<()> {
    const LEN: usize = 4099;
    for (dtype, is_recorded) in [(DType::F32, false), (DType::Bf16, false), (DType::F32, true)] {
        let fenced = |offset| Fenced::of(device, dtype, Fence::Finite, &[8.0; LEN], offset);
        let (adopted, lent) = (fenced(1)?, fenced(0)?);
        let mut optimizer = averaging(device, Options::new().skip_nonfinite())?;
        optimizer.add([
            Parameter::zeros("busy", 1),
            Parameter::owned("owned", &[8.0; LEN]).dtype(dtype),
            Parameter::adopted("adopted", &adopted.view),
            Parameter::lent("lent", LEN).dtype(dtype),
        ])?;
        let owned = optimizer.weights("owned")?.clone();
        let grad = Buffer::zeros(device, 1)?;
        let mut grads = Gradients::new();
        grads.insert("busy", &grad).insert_idle("lent", &lent.view);
        let recording = is_recorded.then(|| optimizer.record(&grads)).transpose()?;

        // The second step is skipped, so the average goes to 8, 10 and 15.5.
        for (busy, next) in [(1.0, 1000.0), (f32::NAN, 16.0), (1.0, 32.0), (1.0, 64.0)] {
            grad.write(&[busy])?;
            match &recording {
                Some(recording) => optimizer.replay(recording)?,
                None => optimizer.step(&grads)?,
            }
            for weights in [&owned, &adopted.view, &lent.view] {
                weights.write_f32(&[next; LEN])?;
            }
        }
        for name in ["owned", "adopted", "lent"] {
            same_bits(name, &optimizer.read(name, AVERAGE, ..)?, &[15.5; LEN])?;
            equal("its steps", optimizer.step_count(name)?, 0)?;
        }
        equal("the measured tensors", optimizer.report()?.tensor_norms.len(), 1)?;
        same_bits("the weights", &[adopted.read()?, lent.read()?].concat(), &[64.0; 2 * LEN])?;
        refused(optimizer.step(grads.insert_idle("lent", &lent.view) as &_), "\"lent\"")?;
    }
    Ok(())
}

fn a_checkpoint_never_loses_an_average_unasked(device: &Device) -> Result<()> {
    let mut plain = Optimizer::new(device, Sgd::new(), Options::new())?;
    let [mut saved, mut loaded] =
        [averaging(device, Options::new())?, averaging(device, Options::new())?];
    for optimizer in [&mut plain, &mut saved, &mut loaded] {
        optimizer.add([Parameter::owned("w", &[1.0, 2.0])])?;
    }
    refused(plain.set_average(GROUP, 0.9), "an average for group \"default\", which has \"w\"")?;
    refused(plain.swap_in_average(), "a tensor with an average is missing")?;
    refused(saved.set_average(GROUP, 1.5), "decay is 1.5")?;
    saved.write("w", AVERAGE, 0, &[3.0, 4.0])?;
    let with = saved.to_bytes(&SaveOptions::new())?;
    let without = plain.to_bytes(&SaveOptions::new())?;
    let load = |optimizer: &mut Optimizer, bytes: &[u8], options| {
        optimizer.restore(&mut Checkpoint::from_bytes(bytes)?, &options)
    };

    load(&mut loaded, &with, LoadOptions::new())?;
    same_bits("the loaded average", &loaded.read("w", AVERAGE, ..)?, &[3.0, 4.0])?;
    load(&mut loaded, &with, LoadOptions::new().keep_weights())?;
    same_bits("the average of other weights", &loaded.read("w", AVERAGE, ..)?, &[0.0; 2])?;
    load(&mut loaded, &with, LoadOptions::new().keep_weights().take_averages())?;
    same_bits("the average that is taken", &loaded.read("w", AVERAGE, ..)?, &[3.0, 4.0])?;
    load(&mut loaded, &without, LoadOptions::new())?;
    same_bits("the average that starts again", &loaded.read("w", AVERAGE, ..)?, &[0.0; 2])?;
    refused(load(&mut plain, &with, LoadOptions::new()), "\"w/average_weights\" is not expected")?;
    load(&mut plain, &with, LoadOptions::new().allow_extra())?;
    Ok(())
}

fn an_idle_tensors_average_is_that_of_pytorchs_averaged_model(device: &Device) -> Result<()> {
    let groups = Groups::new(Sgd::new().lr(0.01)).average_all(0.99);
    let mut optimizer = Optimizer::with_groups(device, &groups, Options::new())?;
    let lent = Buffer::zeros(device, 1)?;
    optimizer.add([Parameter::zeros("frozen", 1), Parameter::lent("expert", 1)])?;
    let grad = Buffer::filled(device, 1, -1.0f32)?;
    for step in 0..1100 {
        let mut grads = Gradients::new();
        if step < 100 {
            grads.insert("frozen", &grad);
        }
        if step % 10 == 0 {
            grads.insert_lent("expert", &lent, &grad);
        }
        optimizer.step(&grads)?;
    }
    // These are what `AveragedModel` gives.
    close("the frozen layer's average", &optimizer.read("frozen", AVERAGE, ..)?, &[1.0], 1e-4)?;
    refused(optimizer.read("expert", AVERAGE, ..), "call `write_average`")?;
    optimizer.write_average("expert", &lent)?;
    close("the expert's average", &lent.read::<f32>()?, &[1.0054], 1e-4)?;

    close("the view", &optimizer.state("frozen", AVERAGE)?.read::<f32>()?, &[1.0], 1e-4)?;
    optimizer.step(&Gradients::new())?;
    optimizer.write("frozen", AVERAGE, 0, &[5.0])?;
    same_bits("the written average", &optimizer.read("frozen", AVERAGE, ..)?, &[5.0])
}

fn a_decay_near_1_does_not_stall(device: &Device) -> Result<()> {
    const LEN: usize = 8192;
    const STEPS: i32 = 300;
    const DECAY: f64 = 0.99999;
    let groups = Groups::new(Sgd::new()).average_all(DECAY);
    let mut optimizer = Optimizer::with_groups(device, &groups, Options::new())?;
    // Each step moves the average by less than a tenth of its spacing.
    let weight = 1.5 + 1.0 / 1024.0;
    optimizer.add([Parameter::owned("w", &[weight; LEN])])?;
    optimizer.write("w", AVERAGE, 0, &[1.5; LEN])?;
    let grad = Buffer::zeros(device, LEN)?;
    (0..STEPS).try_for_each(|step| optimizer.step([(step % 2 == 0).then_some(&grad)]))?;
    let moves = optimizer.read("w", AVERAGE, ..)?.into_iter().map(|own| f64::from(own) - 1.5);
    let got = moves.sum::<f64>() / LEN as f64;
    let want = (1.0 - DECAY.powi(STEPS)) / 1024.0;
    expect((got / want - 1.0).abs() < 0.01, || format!("the mean move is {got:e}, not {want:e}"))
}

/// An optimizer whose two tensors have the weight 2 and the average 1.25.
fn after_two_steps(device: &Device, dtype: DType) -> Result<(Optimizer, [Buffer; 2])> {
    let both = Buffer::from_f32(device, dtype, &[0.0; 10])?;
    let weights = [both.slice(0..5)?, both.slice(5..10)?];
    let mut optimizer = averaging(device, Options::new())?;
    optimizer.add([Parameter::adopted("a", &weights[0]), Parameter::adopted("b", &weights[1])])?;
    let grad = Buffer::filled(device, 5, -2.0f32)?;
    (0..2).try_for_each(|_| optimizer.step([&grad, &grad]))?;
    Ok((optimizer, weights))
}

fn dropping_a_swapped_optimizer_puts_the_weights_back(device: &Device) -> Result<()> {
    let (mut optimizer, [weights, _]) = after_two_steps(device, DType::F32)?;
    optimizer.swap_in_average()?;
    same_bits("the average", &weights.read_f32()?, &[1.25; 5])?;
    drop(optimizer);
    same_bits("the weights", &weights.read_f32()?, &[2.0; 5])
}

fn weights_that_are_written_while_swapped_stay(device: &Device) -> Result<()> {
    for dtype in [DType::F32, DType::Bf16] {
        let (mut optimizer, [first, second]) = after_two_steps(device, dtype)?;
        optimizer.swap_in_average()?;
        // Some of the new weights happen to equal their averages.
        let loaded = [1.25, 1.25, 1.25, 1.25, 7.0];
        first.write_f32(&loaded)?;
        optimizer.swap_out_average()?;
        same_bits("the written tensor", &first.read_f32()?, &loaded)?;
        same_bits("the other tensor", &second.read_f32()?, &[2.0; 5])?;
    }
    Ok(())
}

fn the_averages_can_become_the_weights(device: &Device) -> Result<()> {
    for is_swapped in [false, true] {
        let (mut optimizer, [weights, other]) = after_two_steps(device, DType::Bf16)?;
        // An idle step takes the average from 1.25 to 1.4375.
        optimizer.step(&Gradients::new())?;
        if is_swapped {
            optimizer.swap_in_average()?;
        }
        optimizer.keep_average()?;
        same_bits("the average", &optimizer.read("a", AVERAGE, ..)?, &[1.4375; 5])?;
        other.write_f32(&[5.4375; 5])?;
        same_bits(
            "the written tensor's average",
            &optimizer.read("b", AVERAGE, ..)?,
            &[1.4375; 5],
        )?;
        let grad = Buffer::filled(device, 5, -2.0f32)?;
        optimizer.step([&grad, &grad])?;
        same_bits("the next average", &optimizer.read("a", AVERAGE, ..)?, &[1.6875; 5])?;
        drop(optimizer);
        same_bits("the weights after one more step", &weights.read_f32()?, &[2.4375; 5])?;
    }
    Ok(())
}
