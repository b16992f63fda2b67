//! The exponential average of the weights.

use anyhow::Result;
use cubestep::{
    Buffer, Checkpoint, DType, Device, Groups, LoadOptions, Optimizer, Options, Parameter,
    SaveOptions, Sgd,
};

use super::{Fence, Fenced};
use crate::compare::{close, equal, refused, same_bits};
use crate::data::uniform;
use crate::halves::rounded;
use crate::oracle::widen;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![
    the_average_follows_the_steps_that_are_taken_and_swaps_to_the_bit,
    a_checkpoint_never_loses_an_average_unasked,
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

        let (grad, mut want) = (Buffer::zeros(device, LEN)?, None::<Vec<f64>>);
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

        let (before, average) =
            (optimizer.to_bytes(&SaveOptions::new())?, optimizer.read("w", AVERAGE, ..)?);
        let (trained, copy) =
            (weights.read()?, Fenced::of(device, dtype, Fence::Finite, &start, 2)?);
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
    let (with, without) =
        (saved.to_bytes(&SaveOptions::new())?, plain.to_bytes(&SaveOptions::new())?);
    let load = |optimizer: &mut Optimizer, bytes: &[u8], options| {
        optimizer.restore(&mut Checkpoint::from_bytes(bytes)?, &options)
    };

    load(&mut loaded, &with, LoadOptions::new())?;
    same_bits("the loaded average", &loaded.read("w", AVERAGE, ..)?, &[3.0, 4.0])?;
    load(&mut loaded, &without, LoadOptions::new())?;
    same_bits("the average that starts again", &loaded.read("w", AVERAGE, ..)?, &[0.0; 2])?;
    refused(load(&mut plain, &with, LoadOptions::new()), "\"w/average_weights\" is not expected")?;
    load(&mut plain, &with, LoadOptions::new().allow_extra())?;
    Ok(())
}
