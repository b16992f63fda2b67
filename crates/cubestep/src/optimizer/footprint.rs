//! The device memory that an optimizer holds.

use super::Optimizer;
use crate::Buffer;

/// Bytes of device memory, from [`Optimizer::footprint`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// The weights that the optimizer owns.
    pub weights: u64,
    /// The f32 copies of 16-bit weights.
    pub master_weights: u64,
    /// The rules' arrays, such as Adam's moments.
    pub state: u64,
    /// Step counts, settings, and the last step's table and partial sums.
    pub other: u64,
}

impl Footprint {
    /// The sum of them all.
    pub fn total(&self) -> u64 {
        self.weights + self.master_weights + self.state + self.other
    }
}

fn bytes<'a>(buffers: impl IntoIterator<Item = &'a Buffer>) -> u64 {
    buffers.into_iter().map(|buffer| buffer.bytes().len() as u64).sum()
}

impl Optimizer {
    /// The bytes that the optimizer holds, padding included. A slab or a recording holds its own.
    pub fn footprint(&self) -> Footprint {
        let schedule =
            self.parts.schedule().into_iter().flat_map(|last| [&last.table, &last.partials]);
        let other = bytes(schedule.chain([&self.inputs, &self.outcome, &self.loss_scale]));
        self.banks.iter().fold(Footprint { other, ..Footprint::default() }, |sum, bank| {
            let (state, master) = bank.state_and_master();
            Footprint {
                weights: sum.weights + bytes([&bank.weights]),
                master_weights: sum.master_weights + bytes(master),
                state: sum.state + bytes(state),
                other: sum.other + bytes([&bank.steps, &bank.plans]),
            }
        })
    }
}
