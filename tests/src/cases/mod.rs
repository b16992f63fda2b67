//! The cases, by topic. Each one's name is the promise that it checks.

mod adam;
mod bad_input;
mod buffers;
mod checkpoints;
mod choices;
mod clipping;
mod custom;
mod densify;
mod divide;
mod failures;
mod halves;
pub(crate) mod large;
mod model;
mod optimizer;
mod packed;
mod precision;
mod recording;
mod refusals;
mod rounding;
mod rules;
mod scene;
mod sharding;
mod sumsq;

use anyhow::Result;
use cubestep::{Buffer, Device};

use crate::compare::same_bits;
use crate::suite::Case;

/// Every case that any device can run.
pub(crate) fn all() -> impl Iterator<Item = &'static Case> {
    let topics = [
        buffers::CASES,
        adam::CASES,
        sumsq::CASES,
        divide::CASES,
        bad_input::CASES,
        failures::CASES,
        optimizer::CASES,
        clipping::CASES,
        recording::CASES,
        sharding::CASES,
        refusals::CASES,
        checkpoints::CASES,
        halves::CASES,
        precision::CASES,
        rounding::CASES,
        packed::CASES,
        densify::CASES,
        rules::CASES,
        custom::CASES,
    ];
    topics.into_iter().flatten()
}

/// The device with the smallest limits that cubestep accepts: buffers of 16,384 f32, and 7 bindings.
fn smallest(device: &Device) -> Result<Device> {
    Ok(device.restricted(1 << 16, 7)?)
}

/// A view into the middle of an allocation whose other elements are NaN, so that a stray read spoils
/// a result, and a stray write is seen.
struct Fenced {
    whole: Buffer,
    view: Buffer,
    offset: usize,
}

const FENCE: f32 = f32::from_bits(0x7fc0_beef);

impl Fenced {
    fn new(device: &Device, values: &[f32], offset: usize) -> Result<Self> {
        let whole =
            Buffer::from_slice(device, &[&vec![FENCE; offset], values, &[FENCE; 33]].concat())?;
        let view = whole.slice(offset..offset + values.len())?;
        Ok(Self { whole, view, offset })
    }

    /// The view's elements, if its neighbours have kept their bits.
    fn read(&self) -> Result<Vec<f32>> {
        let mut rest = self.whole.read::<f32>()?;
        let values = rest.drain(self.offset..self.offset + self.view.len()).collect();
        same_bits("the neighbours", &rest, &vec![FENCE; rest.len()])?;
        Ok(values)
    }
}
