//! The state of Muon, NAdam, Adafactor and averages, as release 0.1.1 wrote it.

use anyhow::Result;
use cubestep::{
    Adafactor, AdamW, Buffer, Checkpoint, Device, Groups, LoadOptions, Muon, NAdam, Optimizer,
    Options, Parameter,
};

use super::stored::{File, entry, stored};
use crate::compare::{close, equal, same_bits};
use crate::oracle::widen;
use crate::suite::{Case, list};

pub const CASES: &[Case] = list![each_rule_and_the_averages_open_whole_and_train_on];

const SAVED: [File; 2] = [stored!("rules-v1.safetensors"), stored!("rules-v2.safetensors")];
const NEXT: File = stored!("rules-v1-next.safetensors");

/// Each tensor's name, group and shape.
const TENSORS: [(&str, &str, &[usize]); 6] = [
    ("bias", "default", &[7]),
    ("idle", "default", &[3]),
    ("matrix", "muon", &[4, 6]),
    ("vector", "nadam", &[9]),
    ("filter", "adafactor", &[2, 3, 5]),
    ("gain", "adafactor", &[5]),
];

/// The gradient that tensor number `tensor` had in the fourth step.
fn fourth_gradient(tensor: usize, len: usize) -> Vec<f32> {
    (0..len).map(|i| ((i * 7 + (40 + tensor) * 13 + i * i) % 23) as f32 / 8.0 - 1.25).collect()
}

fn each_rule_and_the_averages_open_whole_and_train_on(device: &Device) -> Result<()> {
    let groups = Groups::new(AdamW::new())
        .group("muon", Muon::new())
        .group("nadam", NAdam::new())
        .group("adafactor", Adafactor::new())
        .average("default", 0.75)
        .average("muon", 0.5);
    for file in SAVED {
        let mut optimizer = Optimizer::with_groups(device, &groups, Options::new())?;
        optimizer.add(TENSORS.map(|(name, group, shape)| {
            Parameter::zeros(name, shape.iter().product()).shape(shape).group(group)
        }))?;
        let mut checkpoint = Checkpoint::from_bytes(file.1)?;
        optimizer.restore(&mut checkpoint, &LoadOptions::new())?;
        equal("Muon's rate", optimizer.lr("muon")?, 0.02)?;
        let tensors = checkpoint.tensors().iter();
        let arrays: Vec<_> = tensors
            .flat_map(|tensor| tensor.arrays.iter().map(|array| (&tensor.name, array)))
            .collect();
        equal("the number of arrays", arrays.len(), 20)?;
        for &(tensor, array) in &arrays {
            let key = format!("{tensor}/{array}");
            same_bits(&key, &optimizer.read(tensor, array, ..)?, &entry(&[file], &key)?)?;
        }

        let grads = TENSORS.iter().enumerate().map(|(index, (name, _, shape))| {
            let values = fourth_gradient(index, shape.iter().product());
            (*name != "idle").then(|| Buffer::from_slice(device, &values)).transpose()
        });
        optimizer.step(&grads.collect::<cubestep::Result<Vec<_>>>()?)?;
        for &(tensor, array) in &arrays {
            let key = format!("{tensor}/{array}");
            // That release left the average of a tensor that had no gradient unstarted. An average starts at the weights.
            let source = if key == "idle/average_weights" { "idle/weights" } else { &key };
            close(
                &key,
                &optimizer.read(tensor, array, ..)?,
                &widen(&entry(&[NEXT], source)?),
                1e-5,
            )?;
        }
    }
    Ok(())
}
