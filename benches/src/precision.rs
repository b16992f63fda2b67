//! GPT-2's step with fewer bytes.

use crate::choice::{Choice, Moments};
use anyhow::Result;
use cubestep::Device;

use crate::model::gpt2;
use crate::subject::{self, Subject};
use crate::timing::{Row, Table};

/// The two choices that move the fewest bytes, plain and clipped.
pub fn narrow(device: &Device, table: &mut Table) -> Result<()> {
    for choice in [Moments::Bf16, Moments::Block8].map(subject::narrow) {
        table.push(time(device, "narrow", choice, false)?);
        table.push(time(device, "narrow", choice, true)?);
    }
    Ok(())
}

/// Each choice, or `only` some.
pub fn each(device: &Device, table: &mut Table, only: &[Choice]) -> Result<()> {
    for choice in Choice::all().filter(|choice| only.is_empty() || only.contains(choice)) {
        table.push(time(device, "precisions", choice, false)?);
    }
    Ok(())
}

fn time(device: &Device, workload: &str, choice: Choice, clipped: bool) -> Result<Row> {
    let mut subject = Subject::new(device, &gpt2(), choice, clipped)?;
    subject.check_step()?;
    let op = format!("{choice}_{}step", if clipped { "clip_" } else { "" });
    let row =
        Row::time(device, (workload, &op), subject.bytes, || subject.step(), || device.sync())?;
    subject.optimizer.sync()?;
    Ok(row)
}
