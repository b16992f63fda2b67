//! The cases, by topic. Each one's name is the promise that it checks.

mod adam;
mod addresses;
mod average;
mod bad_input;
mod buffers;
mod checkpoints;
mod choices;
mod clipping;
mod custom;
mod densify;
mod divide;
mod durability;
mod extremes;
mod failures;
mod forecast;
mod formats;
mod gradients;
mod halves;
#[cfg(not(target_family = "wasm"))]
mod host_state;
#[cfg(target_pointer_width = "64")]
pub(crate) mod large;
mod misuse;
mod model;
mod muon;
mod optimizer;
mod packed;
mod pinned;
mod precision;
mod recipes;
mod recording;
mod refusals;
mod resources;
mod rounding;
mod rules;
mod saved_state;
mod scene;
mod settings;
mod sharding;
mod split;
mod stored;
mod stored_compact;
mod stored_rules;
mod sumsq;
mod surveyed;
mod trainer;
pub(crate) mod waiting;

use anyhow::Result;
use cubestep::{Buffer, DType, Device};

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
        addresses::CASES,
        sharding::CASES,
        refusals::CASES,
        checkpoints::CASES,
        durability::CASES,
        stored::CASES,
        stored_compact::CASES,
        stored_rules::CASES,
        saved_state::CASES,
        formats::CASES,
        extremes::CASES,
        gradients::CASES,
        settings::CASES,
        resources::CASES,
        halves::CASES,
        precision::CASES,
        rounding::CASES,
        split::CASES,
        #[cfg(not(target_family = "wasm"))]
        host_state::CASES,
        forecast::CASES,
        pinned::CASES,
        packed::CASES,
        densify::CASES,
        trainer::CASES,
        waiting::CASES,
        rules::CASES,
        muon::CASES,
        muon::products::CASES,
        muon::layouts::CASES,
        surveyed::CASES,
        average::CASES,
        recipes::CASES,
        misuse::CASES,
        custom::CASES,
    ];
    topics.into_iter().flatten()
}

/// The CPU has no graphs, whichever source it runs.
fn has_graphs(device: &Device) -> bool {
    let properties = device.client().properties();
    properties.hardware.num_cpu_cores.is_none()
        && properties.identity.name != crate::offline::METAL_ON_CPU
}

/// The device with the smallest limits that cubestep accepts: buffers of 16,384 f32, and 7 bindings.
fn smallest(device: &Device) -> Result<Device> {
    Ok(device.restricted(1 << 16, 7)?)
}

/// A view into the middle of an allocation, whose other elements are a fence that must keep its bits.
struct Fenced {
    whole: Buffer,
    view: Buffer,
    offset: usize,
    fence: Fence,
}

/// What lies round a view.
#[derive(Clone, Copy)]
enum Fence {
    /// Numbers that all differ, for an array that is written. A NaN would hide a stray lane, since
    /// arithmetic on it gives the same bits back.
    Finite,
    /// NaN, for an array that is only read, so that a stray read spoils a result.
    Nan,
}

impl Fence {
    /// The first `len` numbers of the fence. Each is exact in f16 and in bf16.
    fn numbers(self, len: usize) -> Vec<f32> {
        let number = |index: usize| match self {
            Self::Finite => f32::from_bits(16f32.to_bits() + ((index as u32) << 16)),
            Self::Nan => f32::NAN,
        };
        (0..len).map(number).collect()
    }
}

impl Fenced {
    /// The elements of the fence that come after the view.
    const AFTER: usize = 33;

    /// An array of f32 that will be written.
    fn new(device: &Device, values: &[f32], offset: usize) -> Result<Self> {
        Self::of(device, DType::F32, Fence::Finite, values, offset)
    }

    /// An array of f32 that will only be read.
    fn read_only(device: &Device, values: &[f32], offset: usize) -> Result<Self> {
        Self::of(device, DType::F32, Fence::Nan, values, offset)
    }

    fn of(
        device: &Device,
        dtype: DType,
        fence: Fence,
        values: &[f32],
        offset: usize,
    ) -> Result<Self> {
        let numbers = fence.numbers(offset + Self::AFTER);
        let (before, after) = numbers.split_at(offset);
        let whole = Buffer::from_f32(device, dtype, &[before, values, after].concat())?;
        let view = whole.slice(offset..offset + values.len())?;
        Ok(Self { whole, view, offset, fence })
    }

    /// The view's elements, if its neighbours have kept their bits.
    fn read(&self) -> Result<Vec<f32>> {
        let mut rest = self.whole.read_f32()?;
        let values = rest.drain(self.offset..self.offset + self.view.len()).collect();
        same_bits("the neighbours", &rest, &self.fence.numbers(self.offset + Self::AFTER))?;
        Ok(values)
    }
}
